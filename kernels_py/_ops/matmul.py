"""The ops that multiply by one packed matrix."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_same_device,
    expect_scales_for,
    expect_shape,
    expect_size,
    expect_width,
    reject,
)
from kernels_py._build import manifest
from kernels_py._formats import activations, exl2, gptq, reference
from kernels_py._formats import awq_gemm as gemm
from kernels_py._formats.fusion import SCHEMA as FUSION
from kernels_py._formats.fusion import Fusion
from kernels_py._formats.layout import Int4Layout
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._ops import cpu_matmul
from kernels_py._ops.define import define
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.tuning import advisor


def split_options(
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: int = 0,
    mode: int = activations.SIXTEEN_BITS,
) -> tuple[Fusion, int]:
    """An op's optional arguments, of which the dispatcher passes only some."""
    return Fusion(bias, residual, gate), mode


def gemm_matrix(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> cpu_matmul.Matrix:
    return _int4_matrix(INT4_LAYOUTS["gemm"], qweight, scales, qzeros, qweight.shape[0] // scales.shape[0])


def _int4_matrix(
    layout: Int4Layout, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int
) -> cpu_matmul.Matrix:
    (k, n), packed = layout.features(qweight), (qweight, scales, qzeros)
    size = layout.group_size_in_a_call(k, scales, group_size)
    return cpu_matmul.Matrix(layout.name, packed, k, n, size, layout.slabs(*packed, size))


def _multiplying_by(matrix: Callable[..., cpu_matmul.Matrix], operands: int) -> Callable[..., Tensor]:
    def fill(y: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return cpu_matmul.matmul(y, x, matrix(*rest[:operands]), None, *split_options(*rest[operands:]))

    return fill


def _check_x(x: Tensor, qweight: Tensor, scales: Tensor) -> None:
    expect_same_device("x", x, "qweight", qweight)
    expect_dtype("x", x, FLOAT_DTYPES)
    expect_scales_for(x, "scales", scales.dtype)


def _check_rows(x: Tensor, k: int) -> None:
    expect_width(x, k)
    expect_size("M", x.shape[0], Limit.ROWS)


def _check_out(out: Tensor, x: Tensor, n: int, fusion: Fusion) -> None:
    if x.dim() != 2:
        reject("x", "shape [M, K]", list(x.shape))
    expect_same_device("out", out, "x", x)
    expect_dtype("out", out, [x.dtype])
    expect_size("M", x.shape[0], Limit.ROWS)
    expect_shape("out", out, [x.shape[0], fusion.check(x, n)])


def _gemm_output(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, *options: Any) -> Tensor:
    fusion, mode = split_options(*options)
    gemm.check(qweight, scales, qzeros, allow_experts=False)
    _check_x(x, qweight, scales)
    _check_rows(x, qweight.shape[0])
    width = fusion.check(x, scales.shape[1])
    activations.check(mode)
    return x.new_empty(x.shape[0], width)


def _dequantize_output(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    gemm.check(qweight, scales, qzeros, allow_experts=True)
    return scales.new_empty(*qweight.shape[:-1], scales.shape[-1])


def _dequantize(dense: Tensor, *packed: Tensor) -> Tensor:
    return reference.dequantize(dense, gemm.slabs(*packed))


def _define_standard(layout: Int4Layout, group_size_type: str = "int") -> Callable[..., Tensor]:
    def output(
        x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int, *fusion: Any
    ) -> Tensor:
        k, n = layout.check(qweight, scales, qzeros, group_size)
        _check_x(x, qweight, scales)
        _check_rows(x, k)
        return x.new_empty(x.shape[0], Fusion(*fusion).check(x, n))

    operands = f"Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, {group_size_type} group_size"
    schema = f"{layout.op}({operands}, {FUSION}) -> Tensor"
    fill = _multiplying_by(functools.partial(_int4_matrix, layout), 4)
    return define(schema, extension_of_layout[layout.name], output, fill)


def _check_gptq(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    group_size: int,
    sources: Tensor | None,
    out: Tensor,
    *options: Any,
) -> None:
    fusion, mode = split_options(*options)
    gptq.check(qweight, scales, qzeros, group_size)
    _check_x(x, qweight, scales)
    if sources is None:
        _check_rows(x, 8 * qweight.shape[0])
    else:
        expect_same_device("sources", sources, "qweight", qweight)
        expect_dtype("sources", sources, [torch.int32])
        expect_shape("sources", sources, [8 * qweight.shape[0]])
    _check_out(out, x, qweight.shape[1], fusion)
    activations.check(mode)


def _fill_gptq(
    _: None,
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    group_size: int,
    sources: Tensor | None,
    out: Tensor,
    *options: Any,
) -> None:
    matrix = _int4_matrix(INT4_LAYOUTS["gptq"], qweight, scales, qzeros, group_size)
    cpu_matmul.matmul(out, x, matrix, sources, *split_options(*options))


def _check_exl2(
    x: Tensor,
    q_weight: Tensor,
    q_scale: Tensor,
    chunks: Tensor,
    sources: Tensor,
    bits: int,
    group_size: int,
    _shared_weights: int,
    out: Tensor,
    *fusion: Any,
) -> None:
    exl2.check(q_weight, q_scale, chunks, sources, bits, group_size)
    expect_same_device("x", x, "q_weight", q_weight)
    expect_dtype("x", x, FLOAT_DTYPES)
    _check_out(out, x, q_weight.shape[1], Fusion(*fusion))


def _fill_exl2(
    _: None, x: Tensor, q_weight: Tensor, q_scale: Tensor, chunks: Tensor, sources: Tensor, *rest: Any
) -> None:
    _bits, _group_size, _shared_weights, out, *fusion = rest
    packed = q_weight, q_scale, chunks
    matrix = cpu_matmul.Matrix(
        "exl2", packed, len(sources), q_weight.shape[1], exl2.CHUNK_ROWS, exl2.slabs(*packed)
    )
    cpu_matmul.matmul(out, x, matrix, sources, Fusion(*fusion))


awq_gemm = define(
    "awq_gemm(Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, "
    f"{FUSION}, {activations.SCHEMA}) -> Tensor",
    extension_of_layout["gemm"],
    _gemm_output,
    _multiplying_by(gemm_matrix, 3),
)
awq_dequantize = define(
    "awq_dequantize(Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor",
    extension_of_layout["gemm"],
    _dequantize_output,
    _dequantize,
)
# By layout, those that take (x, qweight, scales, qzeros, group_size).
STANDARD = {
    name: _define_standard(layout)
    for name, layout in INT4_LAYOUTS.items()
    if not manifest.LAYOUTS[name].has_own_binding
}
awq_gemv = STANDARD["gemv"]
awq_gemv_fast = STANDARD["gemv_fast"] = _define_standard(INT4_LAYOUTS["gemv_fast"], "int?")
gptq_gemm = define(
    "gptq_gemm(Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, int group_size, Tensor? sources, "
    f"Tensor(a!) out, {FUSION}, {activations.SCHEMA}) -> ()",
    extension_of_layout["gptq"],
    _check_gptq,
    _fill_gptq,
)
exl2_gemm = define(
    "exl2_gemm(Tensor x, Tensor q_weight, Tensor q_scale, Tensor chunks, Tensor sources, int bits, "
    f"int group_size, int shared_weights, Tensor(a!) out, {FUSION}) -> ()",
    extension_of_layout["exl2"],
    _check_exl2,
    _fill_exl2,
)

advisor.install()
