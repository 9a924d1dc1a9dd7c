"""Adds low-rank adapters' products to the result of a matmul that may join up to three layers.

The layers' columns lie side by side, and the first has those that `width1` and `width2` leave. Two equal
parts may be interleaved instead. With a gate, the first one's activation multiplies the second.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_matrix_size,
    expect_on_device_of,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._formats.fusion import Fusion
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions

PARTS = 3


class Adapter(NamedTuple):
    """It adds scale * x @ a.T @ b.T. Both are in x's type or in float32."""

    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


def _parts(n: int, arguments: tuple[Any, ...]) -> list[tuple[Adapter, int]]:
    width1, width2 = arguments[3 * PARTS : 3 * PARTS + 2]
    widths = n - width1 - width2, width1, width2
    return [(Adapter(*arguments[3 * i : 3 * i + 3]), width) for i, width in enumerate(widths)]


def _output(y: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    *_, width1, width2, is_interleaved, residual, gate = arguments
    expect_on_device_of("x", x, y=y)
    expect_dtype("x", x, FLOAT_DTYPES)
    for name, tensor, shape in ("x", x, "[M, K]"), ("y", y, "[M, N]"):
        if tensor.dim() != 2:
            reject(name, f"shape {shape}", list(tensor.shape))
    (m, k), n = x.shape, y.shape[1]
    expect_size("M", m, Limit.ROWS)
    expect_matrix_size(k, n)
    expect_tensor("y", y, x.dtype, [m, n])
    if width1 < 0 or width2 < 0 or width1 + width2 > n:
        reject("width1 and width2", f"parts of N = {n}", [width1, width2])
    if (is_interleaved or gate) and (2 * width1 != n or width2 != 0):
        reject("width1 and width2", f"half and none of N = {n}", [width1, width2])
    out_width, dtype = Fusion(None, residual, gate).check(x, n), None
    for i, ((a, b, _scale), width) in enumerate(_parts(n, arguments)):
        if (a is None) != (b is None):
            reject(f"b{i}", f"a tensor just if a{i} is one", None if b is None else "a tensor")
        if a is None or b is None:
            continue
        expect_on_device_of("x", x, **{f"a{i}": a, f"b{i}": b})
        expect_dtype(f"a{i}", a, [x.dtype, torch.float32])
        if a.dim() != 2:
            reject(f"a{i}", "shape [R, K]", list(a.shape))
        expect_size("R", rank := a.shape[0], Limit.DEPTH)
        dtype = dtype or a.dtype
        expect_tensor(f"a{i}", a, dtype, [rank, k])
        expect_tensor(f"b{i}", b, dtype, [width, rank])
    return x.new_empty(m, out_width)


@torch.no_grad()
def _fill(out: Tensor, y: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    *_, is_interleaved, residual, gate = arguments
    sums, parts = y.float(), _parts(y.shape[1], arguments)
    columns = (sums[:, 0::2], sums[:, 1::2]) if is_interleaved else sums.split([n for _, n in parts], 1)
    with torch.autocast(x.device.type, enabled=False):
        for part, ((a, b, scale), _width) in zip(columns, parts, strict=False):
            if a is not None and b is not None:
                part.add_(x.float() @ a.float().T @ b.float().T, alpha=scale)
    if gate and not is_interleaved:
        sums = torch.stack(columns[:2], 2).flatten(1)
    return out.copy_(Fusion(None, residual, gate).apply(sums))


def add_lora_by_blas(*arguments: Any) -> Tensor:
    """The same in torch's own kernels, on any device."""
    return _fill(_output(*arguments), *arguments)


def is_blas_faster(rows: int, rank: int) -> bool:
    """The op's time grows with both. torch's many passes over y take about as long as a rank of 24 does."""
    return rows * (rank - 24) > 4096


add_lora = define(
    "add_lora(Tensor y, Tensor x, Tensor? a0, Tensor? b0, float scale0, Tensor? a1, Tensor? b1, "
    "float scale1, Tensor? a2, Tensor? b2, float scale2, int width1, int width2, bool is_interleaved, "
    "Tensor? residual, int gate) -> Tensor",
    extensions["_awq_ft_ext"],
    _output,
    _fill,
)
