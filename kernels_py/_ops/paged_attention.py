"""A serving engine's decoding step: storing new tokens in a paged cache, and attending over it.

The cache is [pages, Hkv, page size, 2 * D], with each key before its value. Slot s is position s % page size
of page s // page size, and a token whose slot lies outside the cache is not stored.

Row b of `table` lists a sample's pages in order. Its one query, in q [B, H, D], sees the last `window` of its
`lengths[b]` positions. Lengths and page numbers are clamped to what exists, and no positions give zeros.
"""

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_same_device,
    expect_shape,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._ops.attention import attend, check_query
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions

HEAD_SIZES = range(8, 257, 8)


def _check_heads_and_cache(name: str, heads: Tensor, cache: Tensor) -> None:
    expect_same_device("cache", cache, name, heads)
    expect_dtype(name, heads, FLOAT_DTYPES)
    if heads.dim() != 3 or int(heads.shape[2]) not in HEAD_SIZES:
        reject(name, "shape [B, H, D], with D a multiple of 8 from 8 to 256", list(heads.shape))
    expect_size("B * H", heads.shape[0] * heads.shape[1], Limit.WIDTH)
    expect_dtype("cache", cache, [heads.dtype])
    width = 2 * heads.shape[2]
    if (
        cache.dim() != 4
        or cache.numel() == 0
        or int(cache.shape[2]).bit_count() != 1
        or cache.shape[3] != width
    ):
        reject("cache", f"shape [pages, Hkv, a power of 2, {width}]", list(cache.shape))
    expect_size("pages", cache.shape[0], Limit.ROWS)
    expect_size("page size", cache.shape[2], Limit.WIDTH)


def _check_store(k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
    expect_on_device_of("k", k, v=v, slots=slots)
    _check_heads_and_cache("k", k, cache)
    expect_shape("k", k, [k.shape[0], cache.shape[1], k.shape[2]])
    expect_tensor("v", v, k.dtype, k.shape)
    expect_tensor("slots", slots, torch.int64, [k.shape[0]])


@torch.no_grad()
def _store(_: None, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
    pages, _heads, size, _width = cache.shape
    is_stored = (slots >= 0) & (slots < pages * size)
    own = slots[is_stored]
    new = k[is_stored], v[is_stored]  # copies, since either may lie in the cache
    for half, rows in zip(cache.transpose(1, 2).chunk(2, 3), new, strict=True):
        half[own // size, own % size] = rows


def _check_attention(
    q: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    window: int,
    scale: float,
    softcap: float,
    out: Tensor,
) -> None:
    expect_on_device_of("q", q, table=table, lengths=lengths, out=out)
    _check_heads_and_cache("q", q, cache)
    check_query(q, lengths, None, softcap, None)
    if q.shape[1] % cache.shape[1] != 0:
        reject("cache", f"a number of heads that divides H = {q.shape[1]}", cache.shape[1])
    expect_dtype("table", table, [torch.int32])
    if table.dim() != 2 or table.shape[0] != q.shape[0]:
        reject("table", f"shape [{q.shape[0]}, P]", list(table.shape))
    expect_size("P * page size", table.shape[1] * cache.shape[2], Limit.ROWS)
    if window < 1:
        reject("window", "1 or more", window)
    expect_tensor("out", out, q.dtype, q.shape)


@torch.no_grad()
def _attend(
    _: None,
    q: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    window: int,
    scale: float,
    softcap: float,
    out: Tensor,
) -> None:
    if q.numel() == 0:
        return
    keys, values = cache[table.clamp(0, len(cache) - 1)].transpose(1, 2).flatten(2, 3).chunk(2, 3)
    room = keys.shape[2]
    ages = (lengths.clamp(0, room)[:, None] - 1 - torch.arange(room, device=q.device))[:, None]
    is_ignored = (ages < 0) | (ages >= window)
    out.copy_(attend(q[:, None], keys, values, ages, is_ignored, None, scale, softcap)[:, 0])


store_paged = define(
    "store_paged(Tensor k, Tensor v, Tensor(a!) cache, Tensor slots) -> ()",
    extensions["_awq_ft_ext"],
    _check_store,
    _store,
)
paged_attention = define(
    "paged_attention(Tensor q, Tensor cache, Tensor table, Tensor lengths, int window, float scale, "
    "float softcap, Tensor(a!) out) -> ()",
    extensions["_awq_ft_ext"],
    _check_attention,
    _attend,
)
