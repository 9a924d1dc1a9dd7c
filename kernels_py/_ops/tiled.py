"""The ops on the tiled layouts. Their `number` is a layout's place in NUMBERS."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_matrix_size,
    expect_on_device_of,
    expect_same_device,
    expect_shape,
    expect_size,
    expect_tensor,
    expect_width,
    reject,
)
from kernels_py._build import manifest
from kernels_py._formats import activations, reference
from kernels_py._formats.fusion import SCHEMA as FUSION
from kernels_py._formats.registry import TILED_LAYOUTS
from kernels_py._formats.tiled_codes import STAGE
from kernels_py._ops import cpu_matmul, grouped
from kernels_py._ops.define import define
from kernels_py._ops.matmul import split_options
from kernels_py._runtime.native import extensions

NUMBERS = list(TILED_LAYOUTS)
_WEIGHTS = "Tensor qweight, Tensor scales, Tensor column_scales, int number, int k, int group_size"


def _check_weights(
    qweight: Tensor,
    scales: Tensor,
    column_scales: Tensor,
    number: int,
    k: int,
    group_size: int,
    is_stacked: bool = False,
) -> int:
    """Gives N."""
    if not 0 <= number < len(NUMBERS):
        reject("number", f"0 to {len(NUMBERS) - 1}", number)
    layout = TILED_LAYOUTS[NUMBERS[number]]
    expect_on_device_of("qweight", qweight, scales=scales, column_scales=column_scales)
    expect_dtype("column_scales", column_scales, [torch.float32])
    shape = list(column_scales.shape)
    if len(shape) != 1 + is_stacked or shape[-1] % 8 != 0 or (is_stacked and shape[0] == 0):
        wanted = "[E, N] with E > 0 and" if is_stacked else "[N] with"
        reject("column_scales", f"shape {wanted} N a multiple of 8", shape)
    *experts, n = shape
    if k <= 0:
        reject("k", "a positive number", k)
    expect_matrix_size(k, n)
    if group_size != layout.block if layout.block else group_size <= 0:
        reject("group_size", str(layout.block or "a positive number"), group_size)
    of_codes, of_scales = layout.shapes(k, n, group_size)
    expect_tensor("qweight", qweight, torch.int32, [*experts, *of_codes])
    expect_tensor("scales", scales, torch.int32, [*experts, *of_scales])
    expect_size("E * K", math.prod([*experts, of_codes[0], STAGE]), Limit.ROWS)
    return n


def _check_activations(x: Tensor, qweight: Tensor) -> None:
    expect_same_device("x", x, "qweight", qweight)
    expect_dtype("x", x, FLOAT_DTYPES)


def _matrix(
    qweight: Tensor, scales: Tensor, column_scales: Tensor, number: int, k: int, group_size: int
) -> cpu_matmul.Matrix:
    layout, packed = TILED_LAYOUTS[NUMBERS[number]], (qweight, scales, column_scales)
    slabs = layout.slabs(*packed, k, min(group_size, k))
    return cpu_matmul.Matrix(layout.name, packed, k, column_scales.shape[0], group_size, slabs)


def _gemm_output(x: Tensor, *arguments: Any) -> Tensor:
    weights, (sources, *options) = arguments[:6], arguments[6:]
    fusion, mode = split_options(*options)
    n, qweight, k = _check_weights(*weights), weights[0], weights[4]
    _check_activations(x, qweight)
    expect_width(x, k)
    expect_size("M", x.shape[0], Limit.ROWS)
    if sources is not None:
        expect_same_device("sources", sources, "qweight", qweight)
        expect_dtype("sources", sources, [torch.int32])
        expect_shape("sources", sources, [k])
        if k % 8 != 0:
            reject("sources", "None, unless K is a multiple of 8", "a tensor")
    width = fusion.check(x, n)
    activations.check(mode, manifest.LAYOUTS[NUMBERS[weights[3]]].has_fp8_activations)
    return x.new_empty(x.shape[0], width)


def _fill_gemm(y: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return cpu_matmul.matmul(y, x, _matrix(*arguments[:6]), arguments[6], *split_options(*arguments[7:]))


def _dense_output(*arguments: Any) -> Tensor:
    *weights, is_bfloat16 = arguments
    dtype, n = torch.bfloat16 if is_bfloat16 else torch.float16, _check_weights(*weights)
    dense: Tensor = weights[0].new_empty(weights[4], n, dtype=dtype)
    return dense


def _fill_dense(dense: Tensor, *arguments: Any) -> Tensor:
    return reference.dequantize(dense, _matrix(*arguments[:6]).slabs)


def _grouped_output(x: Tensor, *arguments: Any) -> Tensor:
    weights, slots = arguments[:6], grouped.Slots(*arguments[6:])
    slots.expect_on_device_of(x, weights[0])
    n = _check_weights(*weights, True)  # type: ignore[call-arg]
    _check_activations(x, weights[0])
    return slots.output(x, weights[4], n)


def _fill_grouped(y: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    stacks, sizes, slots = arguments[:3], arguments[3:6], grouped.Slots(*arguments[6:])
    return slots.fill(
        y, x, len(stacks[0]), lambda expert: _matrix(*(each[expert] for each in stacks), *sizes)
    )


_extension = extensions["_tiled_ext"]
tiled_gemm = define(
    f"tiled_gemm(Tensor x, {_WEIGHTS}, Tensor? sources, {FUSION}, {activations.SCHEMA}) -> Tensor",
    _extension,
    _gemm_output,
    _fill_gemm,
)
tiled_dequantize = define(
    f"tiled_dequantize({_WEIGHTS}, bool is_bfloat16) -> Tensor", _extension, _dense_output, _fill_dense
)
tiled_grouped_gemm = define(
    f"tiled_grouped_gemm(Tensor x, {_WEIGHTS}, {grouped.SCHEMA}) -> Tensor",
    _extension,
    _grouped_output,
    _fill_grouped,
)
