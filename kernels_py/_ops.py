"""The dispatcher ops: their schemas, their fake and plain PyTorch sides, and the CUDA side's absence.

The schemas live here and not in C++, so that a build without kernels has them too.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernels_py import _reference
from kernels_py._arguments import FLOAT_DTYPES, expect_dtype, expect_same_device, name_of, reject
from kernels_py._awq_gemm import check_packed
from kernels_py._native import extension

Op = Callable[..., torch.Tensor]

_library = torch.library.Library("awq_kernels", "DEF")


def _define(schema: str, check_and_allocate: Op, fill: Op) -> Op:
    name = schema.partition("(")[0]

    def plain(*arguments: Any) -> torch.Tensor:
        return fill(check_and_allocate(*arguments), *arguments)

    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, plain, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require a gradient
    if extension.module is None:  # or CUDA tensors would silently take the slow path
        _library.impl(name, lambda *_: extension.require(), "CUDA")
    torch.library.register_fake(f"awq_kernels::{name}", check_and_allocate, lib=_library)
    op: Op = getattr(torch.ops.awq_kernels, name).default
    return op


def _gemm_output(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> torch.Tensor:
    check_packed(qweight, scales, qzeros, allow_experts=False)
    expect_same_device("x", x, "qweight", qweight)
    expect_dtype("x", x, FLOAT_DTYPES)
    if x.dtype == torch.float16 and scales.dtype != x.dtype:
        reject("scales", "float16 when x is float16", name_of(scales.dtype))
    if x.dim() != 2 or x.shape[1] != qweight.shape[0]:
        reject("x", f"shape [M, {qweight.shape[0]}]", list(x.shape))
    return x.new_empty(x.shape[0], scales.shape[1])


def _dequantize_output(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> torch.Tensor:
    check_packed(qweight, scales, qzeros, allow_experts=True)
    return scales.new_empty(*qweight.shape[:-1], scales.shape[-1])


awq_gemm = _define(
    "awq_gemm(Tensor x, Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor",
    _gemm_output,
    _reference.awq_gemm,
)
awq_dequantize = _define(
    "awq_dequantize(Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor",
    _dequantize_output,
    _reference.awq_dequantize,
)
