"""Registers an op with the dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from kernels_py._base.arguments import expect_writable
from kernels_py._base.gradients import record_writes
from kernels_py._runtime.native import Extension

Result = TypeVar("Result")

_library = torch.library.Library("awq_kernels", "DEF")
_OUT_OF_MEMORY = "CUDA out of memory."  # as awq_ext/bindings/torch_api.cpp begins its message


def _is_for_a_gpu(arguments: tuple[Any, ...]) -> bool:
    return any(isinstance(argument, torch.Tensor) and argument.is_cuda for argument in arguments)


def define(
    schema: str, extension: Extension, check_and_allocate: Callable[..., Result], fill: Callable[..., Result]
) -> Callable[..., Result]:
    name, was_absent = schema.partition("(")[0], extension.module is None
    parameters = torch._C.parse_schema(schema).arguments
    outputs = {place: each.name for place, each in enumerate(parameters) if each.alias_info}

    def plain(*arguments: Any) -> Result:
        if was_absent and _is_for_a_gpu(arguments):
            extension.require()  # it raises, or compiles and registers the CUDA side
            return op(*arguments)
        result = check_and_allocate(*arguments)
        expect_writable({output: arguments[place] for place, output in outputs.items()})
        return fill(result, *arguments)

    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, plain, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require a gradient
    torch.library.register_fake(f"awq_kernels::{name}", check_and_allocate, lib=_library)
    op: Callable[..., Result] = getattr(torch.ops.awq_kernels, name).default

    def call(*arguments: Any) -> Result:
        """Does what native code cannot do through torch's stable ABI."""
        try:
            result = op(*arguments)
        except RuntimeError as error:
            if type(error) is RuntimeError and str(error).startswith(_OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(*error.args) from None
            raise
        if outputs:
            record_writes(name, [arguments[place] for place in outputs])
        return result

    return call
