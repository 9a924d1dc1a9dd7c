"""ExLlama's functions on dense tensors, in torch's own ops.

Each computes its whole result in float32 before it writes any, so an output may overlap an input.
"""

import math
from collections.abc import Sequence

import torch

from kernels_py._base.arguments import FLOAT_DTYPES, expect_dtype, expect_same_device, expect_shape, reject
from kernels_py.compat._in_place import writes

PARAMETER_DTYPES = (*FLOAT_DTYPES, torch.float32)
MAX_BLAS_STRIDE = 1 << 17  # cuBLAS reads out of bounds where a few rows span 2^31 elements


def expect_activations(x: torch.Tensor) -> None:
    expect_same_device("x", x, "x", x)
    expect_dtype("x", x, FLOAT_DTYPES)


def expect_rows(x: torch.Tensor) -> None:
    expect_activations(x)
    if x.dim() != 2:
        reject("x", "shape [M, K]", list(x.shape))


def expect_like_x(name: str, tensor: torch.Tensor, x: torch.Tensor, shape: tuple[int, ...]) -> None:
    expect_same_device(name, tensor, "x", x)
    expect_dtype(name, tensor, [x.dtype])
    expect_shape(name, tensor, shape)


def count_columns(name: str, w: torch.Tensor, x: torch.Tensor) -> int:
    """Checks that `x @ w` is defined."""
    expect_rows(x)
    expect_same_device(name, w, "x", x)
    expect_dtype(name, w, [x.dtype])
    if w.dim() != 2 or w.shape[0] != x.shape[1]:
        reject(name, f"a matrix of {x.shape[1]} rows", f"shape {list(w.shape)}")
    return w.shape[1]


def expect_head_dim(head_dim: int) -> None:
    if head_dim < 2 or head_dim % 2 != 0:
        reject("head_dim", "a positive even number", head_dim)


def expect_tables(
    sin: torch.Tensor,
    cos: torch.Tensor,
    x: torch.Tensor,
    dtypes: Sequence[torch.dtype],
    past_len: int,
    tokens: int,
    head_dim: int,
) -> None:
    for name, table in ("sin", sin), ("cos", cos):
        expect_same_device(name, table, "x", x)
        expect_dtype(name, table, dtypes)
    if sin.dim() != 4 or sin.shape[:2] != (1, 1) or sin.shape[3] != head_dim:
        reject("sin", f"shape [1, 1, max_len, {head_dim}]", list(sin.shape))
    expect_shape("cos", cos, sin.shape)
    if past_len < 0 or past_len + tokens > sin.shape[2]:
        reject("past_len", f"room for {tokens} tokens in tables of {sin.shape[2]} rows", past_len)


def _allows_fp16_accumulation() -> bool:
    return bool(torch.backends.cuda.matmul.allow_fp16_accumulation)


# It cannot be traced. This is torch.compiler.assume_constant_result, without importing the compiler.
vars(_allows_fp16_accumulation)["_dynamo_marked_constant"] = True


def _has_float32_results(x: torch.Tensor) -> bool:
    if x.dtype == torch.float16:
        return not _allows_fp16_accumulation()
    return torch.cuda.get_device_capability(x.device)[0] >= 8


def float32_matmul(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """With a 16-bit result, cuBLAS would be free to round its partial sums too."""
    x, w = (t.contiguous() if max(t.stride()) > MAX_BLAS_STRIDE else t for t in (x, w))
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and _has_float32_results(x):
            return torch.mm(x, w, out_dtype=torch.float32)
        return x.float() @ w.float()


@writes("out")
def half_matmul(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor, /) -> None:
    """Adds x [M, K] @ w [K, N] to `out`."""
    n = count_columns("w", w, x)
    expect_like_x("out", out, x, (x.shape[0], n))
    out.add_(float32_matmul(x, w))


@writes("out")
def half_matmul_cublas(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor, /) -> None:
    """Writes x [M, K] @ w [K, N] to `out`."""
    n = count_columns("w", w, x)
    expect_like_x("out", out, x, (x.shape[0], n))
    out.copy_(float32_matmul(x, w))


@writes("out")
def rms_norm(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor, epsilon: float, /) -> None:
    """Writes x * rsqrt(mean(x^2) + epsilon) * w to `out`, with the mean over the last axis.

    w is [C] for x [..., C], and may be float16, bfloat16 or float32.
    """
    expect_activations(x)
    if x.dim() == 0:
        reject("x", "shape [..., C]", [])
    expect_same_device("w", w, "x", x)
    expect_dtype("w", w, PARAMETER_DTYPES)
    expect_shape("w", w, x.shape[-1:])
    expect_like_x("out", out, x, x.shape)
    if not epsilon >= 0:
        reject("epsilon", "0 or more", epsilon)
    wide = x.float()
    out.copy_(wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * w)


@writes("x")
def rope_(
    x: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor, past_len: int, num_heads: int, head_dim: int, /
) -> None:
    """Rotates x, read as [B, T, num_heads, head_dim], in place.

    Each head of D elements becomes x * cos + cat(-x[D/2:], x[:D/2]) * sin. The tables are
    [1, 1, max_len, head_dim] in float16, bfloat16 or float32, and token t takes row past_len + t.
    """
    expect_activations(x)
    if num_heads < 1:
        reject("num_heads", "1 or more", num_heads)
    expect_head_dim(head_dim)
    tokens, rest = divmod(math.prod(x.shape[1:]), num_heads * head_dim)
    if rest != 0:
        reject("x", f"a shape that can be read as [B, T, {num_heads}, {head_dim}]", list(x.shape))
    expect_tables(sin, cos, x, PARAMETER_DTYPES, past_len, tokens, head_dim)

    heads = x.float().reshape(x.shape[0], tokens, num_heads, head_dim)
    first, second = heads.chunk(2, -1)
    rows = slice(past_len, past_len + tokens)
    rotated = heads * cos[0, 0, rows, None] + torch.cat([-second, first], -1) * sin[0, 0, rows, None]
    x.copy_(rotated.reshape(x.shape))


@writes("x_new")
def column_remap(x: torch.Tensor, x_new: torch.Tensor, x_map: torch.Tensor, /) -> None:
    """Writes x[:, x_map] to `x_new`, for an int32 `x_map`.

    An index outside x raises on the CPU. On a GPU or under torch.compile, where finding it would take a sync,
    its column is NaN.
    """
    expect_rows(x)
    k = x.shape[1]
    if k == 0:
        reject("x", "at least one column", list(x.shape))
    expect_same_device("x_map", x_map, "x", x)
    expect_dtype("x_map", x_map, [torch.int32])
    if x_map.dim() != 1:
        reject("x_map", "one axis", f"shape {list(x_map.shape)}")
    expect_like_x("x_new", x_new, x, (x.shape[0], x_map.shape[0]))
    columns = x_map.clamp(0, k - 1)
    outside = columns != x_map
    if x.is_cpu and not torch.compiler.is_compiling() and outside.any():
        reject("x_map", f"values from 0 to {k - 1}", int(x_map[outside][0]))
    x_new.copy_(x.index_select(1, columns).masked_fill_(outside, math.nan))
