"""Registers an op with the dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from kernels_py._native import Extension

Result = TypeVar("Result")

_library = torch.library.Library("awq_kernels", "DEF")


def define(
    schema: str, extension: Extension, check_and_allocate: Callable[..., Result], fill: Callable[..., Result]
) -> Callable[..., Result]:
    name = schema.partition("(")[0]

    def plain(*arguments: Any) -> Result:
        return fill(check_and_allocate(*arguments), *arguments)

    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, plain, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require a gradient
    if extension.module is None:  # or CUDA tensors would silently take the slow path
        _library.impl(name, lambda *_: extension.require(), "CUDA")
    torch.library.register_fake(f"awq_kernels::{name}", check_and_allocate, lib=_library)
    op: Callable[..., Result] = getattr(torch.ops.awq_kernels, name).default
    return op
