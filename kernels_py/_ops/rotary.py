"""Rotary position embedding in the NeoX style, from a table."""

import math

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_size,
    reject,
    take_or_nan,
)
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions


def _check_heads(name: str, heads: Tensor, tokens: int, head_size: int) -> None:
    leads_with_tokens = any(math.prod(heads.shape[:axes]) == tokens for axes in range(heads.dim()))
    if not leads_with_tokens or heads.shape[-1] % head_size != 0:
        expected = f"leading axes of {tokens} tokens, then whole heads of size {head_size}"
        reject(name, expected, f"shape {list(heads.shape)}")


def _check(positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor) -> None:
    expect_on_device_of("query", query, positions=positions, key=key, cos_sin_cache=cos_sin_cache)
    expect_dtype("positions", positions, [torch.int64])
    expect_dtype("query", query, FLOAT_DTYPES_AND_FP32)
    expect_dtype("key", key, [query.dtype])
    expect_dtype("cos_sin_cache", cos_sin_cache, [query.dtype])
    if head_size < 1:
        reject("head_size", "1 or more", head_size)
    if cos_sin_cache.dim() != 2 or cos_sin_cache.shape[1] % 2 != 0 or cos_sin_cache.shape[1] > head_size:
        expected = f"shape [P, R] with R even and at most {head_size}"
        reject("cos_sin_cache", expected, list(cos_sin_cache.shape))
    tokens = positions.numel()
    expect_size("T", tokens, Limit.ROWS)
    if cos_sin_cache.shape[0] == 0 and tokens > 0:
        reject("cos_sin_cache", "a row for each position", "no rows")
    _check_heads("query", query, tokens, head_size)
    _check_heads("key", key, tokens, head_size)
    if isinstance(tokens, int) and tokens > 0:
        expect_size("elements of a token", (query.numel() + key.numel()) // tokens, Limit.WIDTH)


def _rotated(heads: Tensor, head_size: int, angles: Tensor) -> Tensor:
    """`angles` is [T, 1, R]."""
    before = heads.reshape(len(angles), -1, head_size)
    cos, sin = angles.tensor_split(2, -1)
    a, b = before[..., : angles.shape[-1]].float().tensor_split(2, -1)
    after = before.clone()
    after[..., : angles.shape[-1]] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return after.reshape(heads.shape)


@torch.no_grad()
def _fill(
    _: None, positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor
) -> None:
    if cos_sin_cache.numel() == 0:
        return
    angles = take_or_nan("positions", cos_sin_cache, positions.reshape(-1, 1)).float()
    for heads in query, key:
        if heads.numel() > 0:
            heads.copy_(_rotated(heads, head_size, angles))


rotary_neox = define(
    "rotary_neox(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache) "
    "-> ()",
    extensions["_awq_ext"],
    _check,
    _fill,
)
