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
    expect_tensor,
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


def rotated(heads: Tensor, head_size: int, angles: Tensor) -> Tensor:
    """`angles` is [T, 1, R], and the arithmetic has its dtype."""
    before = heads.reshape(len(angles), -1, head_size)
    cos, sin = angles.tensor_split(2, -1)
    a, b = before[..., : angles.shape[-1]].to(angles.dtype).tensor_split(2, -1)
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
            heads.copy_(rotated(heads, head_size, angles))


def _query_and_key(
    positions: Tensor, joined: Tensor, query_heads: int, key_heads: int, table: Tensor
) -> tuple[Tensor, Tensor]:
    expect_on_device_of("joined", joined, positions=positions, table=table)
    expect_dtype("joined", joined, FLOAT_DTYPES_AND_FP32)
    expect_dtype("table", table, [joined.dtype])
    if table.dim() != 2 or table.numel() == 0 or table.shape[1] % 2 != 0:
        reject("table", "shape [P, D] with D even", list(table.shape))
    for name, heads in ("query_heads", query_heads), ("key_heads", key_heads):
        if heads < 1:
            reject(name, "1 or more", heads)
        expect_size(name, heads, Limit.WIDTH)
    widths = query_heads * table.shape[1], key_heads * table.shape[1]
    if joined.dim() != 2 or joined.shape[1] < sum(widths):
        reject("joined", f"shape [T, {sum(widths)} or more]", list(joined.shape))
    expect_tensor("positions", positions, torch.int64, joined.shape[:1])
    expect_size("T", joined.shape[0], Limit.ROWS)
    expect_size("elements of a token", sum(widths), Limit.WIDTH)
    return joined.new_empty(joined.shape[0], widths[0]), joined.new_empty(joined.shape[0], widths[1])


@torch.no_grad()
def _fill_query_and_key(
    outputs: tuple[Tensor, Tensor],
    positions: Tensor,
    joined: Tensor,
    _query_heads: int,
    _key_heads: int,
    table: Tensor,
) -> tuple[Tensor, Tensor]:
    query, key = outputs
    query.copy_(joined[:, : query.shape[1]])
    key.copy_(joined.narrow(1, query.shape[1], key.shape[1]))
    _fill(None, positions, query, key, table.shape[1], table)
    return outputs


rotary_neox = define(
    "rotary_neox(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache) "
    "-> ()",
    extensions["_awq_ext"],
    _check,
    _fill,
)
# Rotated copies of each row's first heads, and of the next ones. A head has the table's width.
rotate_joined = define(
    "rotate_joined(Tensor positions, Tensor joined, int query_heads, int key_heads, Tensor table) "
    "-> (Tensor, Tensor)",
    extensions["_awq_ext"],
    _query_and_key,
    _fill_query_and_key,
)
