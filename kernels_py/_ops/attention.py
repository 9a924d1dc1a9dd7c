"""Attention of a few new tokens a sample, over either cache layout."""

import math

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_same_device,
    expect_shape,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._formats import fp8
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions

HEAD_SIZES = range(4, 257, 4)
_KEY_CHUNK_BYTES = 16  # the last axis of a FasterTransformer key cache


def check_query(
    q: Tensor, lengths: Tensor | None, alibi_slopes: Tensor | None, softcap: float, sinks: Tensor | None
) -> None:
    expect_dtype("q", q, FLOAT_DTYPES_AND_FP32)
    if q.dim() not in (3, 4):
        reject("q", "shape [B, H, D], or with an axis of tokens", list(q.shape))
    heads, size = q.shape[-2:]
    if size % HEAD_SIZES.step != 0 or not HEAD_SIZES[0] <= size <= HEAD_SIZES[-1]:
        reject("q", "a head size that is a multiple of 4 from 4 to 256", size)
    check_optional("lengths", lengths, torch.int32, q.shape[0], q)
    check_optional("alibi_slopes", alibi_slopes, torch.float32, heads, q)
    check_optional("sinks", sinks, torch.float32, heads, q)
    if not 0 <= softcap < 1e30:
        reject("softcap", "a positive number below 1e30", f"{softcap:g}")
    expect_size("B * H", math.prod(q.shape[:-1]), Limit.WIDTH)


def check_optional(name: str, tensor: Tensor | None, dtype: torch.dtype, length: int, q: Tensor) -> None:
    if tensor is not None:
        expect_same_device(name, tensor, "q", q)
        expect_tensor(name, tensor, dtype, [length])


def check_caches(q: Tensor, keys: Tensor, values: Tensor) -> None:
    expect_dtype("keys", keys, [q.dtype, torch.uint8])
    expect_dtype("values", values, [keys.dtype])
    _cache_extent("keys", keys, q)
    expect_shape("values", values, keys.shape)


def _cache_extent(name: str, cache: Tensor, q: Tensor) -> tuple[int, int]:
    """The heads and the positions of a [B, Hkv, T, D] tensor that suits q."""
    batch, (heads, size) = q.shape[0], q.shape[-2:]
    if cache.dim() != 4 or cache.shape[0] != batch or cache.shape[3] != size:
        reject(name, f"shape [{batch}, Hkv, T, {size}]", list(cache.shape))
    if cache.shape[1] == 0 or heads % cache.shape[1] != 0:
        reject(name, f"a number of heads that divides H = {heads}", cache.shape[1])
    expect_size("T", cache.shape[2], Limit.WIDTH)
    return cache.shape[1], cache.shape[2]


def _single_query_output(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    alibi_slopes: Tensor | None,
    timestep: int,
    rotary_dim: int,
    rotary_base: float,
    neox: bool,
) -> Tensor:
    others = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    expect_on_device_of("q", q, **others)
    if q.dim() != 3:
        reject("q", "shape [B, H, D]", list(q.shape))
    check_query(q, lengths, alibi_slopes, 0, None)
    for name, tensor in others.items():
        expect_dtype(name, tensor, [q.dtype])
    batch, _, size = q.shape
    chunk = _KEY_CHUNK_BYTES // q.element_size()
    if size % chunk != 0:
        reject("q", f"a head size that is a multiple of {chunk}", size)
    kv_heads, capacity = _cache_extent("v_cache", v_cache, q)
    if capacity == 0:
        reject("v_cache", "room for at least one token", 0)
    expect_shape("k_cache", k_cache, [batch, kv_heads, size // chunk, capacity, chunk])
    expect_shape("k", k, [batch, kv_heads, size])
    expect_shape("v", v, [batch, kv_heads, size])
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        if batch > 0 and cache.stride(-1) != 1:
            reject(name, "a last axis of stride 1", cache.stride(-1))
    if lengths is None and not 0 <= timestep < 2**31:
        reject("timestep", "0 to 2^31 - 1", timestep)
    if rotary_dim % 2 != 0 or not 0 <= rotary_dim <= size:
        reject("rotary_embedding_dim", f"an even number from 0 to {size}", rotary_dim)
    if rotary_dim > 0 and not 0 < rotary_base < math.inf:
        reject("rotary_base", "a finite positive number", f"{rotary_base:g}")
    return q.new_empty(q.shape)


def _decode_output(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    alibi_slopes: Tensor | None,
    scale: float | None,
    mask: Tensor | None,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    expect_on_device_of("q", q, keys=keys, values=values)
    check_query(q, lengths, alibi_slopes, softcap, sinks)
    check_caches(q, keys, values)
    if mask is not None:
        expect_same_device("mask", mask, "q", q)
        expect_tensor("mask", mask, torch.bool, [keys.shape[0], keys.shape[2]])
    return q.new_empty(q.shape)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    ages: Tensor,
    is_ignored: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """In float32, for q [B, Tq, H, D]. `ages` and `is_ignored` are [B, Tq, T]; a token's own age is 0."""
    if keys.dtype == torch.uint8:
        keys, values = fp8.decode(keys), fp8.decode(values)
    batch, tokens, heads, size = q.shape
    by_kv_head = keys.shape[1], heads // keys.shape[1]
    grouped = q.float().transpose(1, 2).contiguous().view(batch, by_kv_head[0], by_kv_head[1] * tokens, size)
    is_unseen = is_ignored.all(1)[:, None, :, None]
    ages, is_ignored = ages[:, None, None], is_ignored[:, None, None]
    with torch.autocast(q.device.type, enabled=False):  # it would round the scores to 16 bits
        scores = grouped @ keys.float().contiguous().mT * (size**-0.5 if scale is None else scale)
        scores = scores.view(batch, *by_kv_head, tokens, keys.shape[2])
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes.reshape(*by_kv_head, 1, 1) * ages
        scores = scores.masked_fill(is_ignored, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.reshape(*by_kv_head, 1, 1).expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)[..., : keys.shape[2]].masked_fill(is_ignored, 0).flatten(2, 3)
        # A weight of 0 would not cancel a NaN.
        sums = weights @ values.float().masked_fill(is_unseen, 0).contiguous()
    return sums.view(batch, heads, tokens, size).transpose(1, 2)


def _rotated(x: Tensor, steps: Tensor, rotary_dim: int, base: float, neox: bool) -> Tensor:
    """A float32 copy of x [B, heads, D]. In float32, the angle at step 32,767 could be off by 0.002."""
    wide = x.to(torch.float32, copy=True)
    if rotary_dim > 0:
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=x.device) / rotary_dim
        angles = steps[:, None, None] * base**-exponents
        cos, sin = angles.cos().float(), angles.sin().float()
        part = wide[..., :rotary_dim]
        a, b = part.chunk(2, -1) if neox else (part[..., 0::2], part[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return wide


def _store(cache: Tensor, new: Tensor, steps: Tensor) -> None:
    """Into a ring [B, L, ...]. A sample with a negative step gets back what it held."""
    place = torch.arange(len(steps), device=steps.device), steps % cache.shape[1]
    held = cache[place]
    is_idle = (steps < 0).view(-1, *[1] * (held.dim() - 1))
    cache[place] = torch.where(is_idle, held, new.to(cache.dtype).reshape(held.shape))


@torch.no_grad()
def _fill_single_query(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    alibi_slopes: Tensor | None,
    timestep: int,
    rotary_dim: int,
    rotary_base: float,
    neox: bool,
) -> Tensor:
    if out.numel() == 0:  # as on a GPU, where it is the query heads that store the token
        return out
    capacity = v_cache.shape[2]
    if lengths is None:
        steps, reach = torch.full((len(q),), timestep, device=q.device), min(timestep + 1, capacity)
    else:
        steps, reach = lengths.long(), capacity
    q, k = (_rotated(x, steps, rotary_dim, rotary_base, neox) for x in (q, k))
    _store(k_cache.movedim(3, 1), k, steps)
    _store(v_cache.movedim(2, 1), v, steps)
    keys, values = k_cache[:, :, :, :reach].transpose(2, 3).flatten(3), v_cache[:, :, :reach]
    ages = (steps[:, None] - torch.arange(reach, device=q.device)) % capacity
    is_ignored = ages > steps[:, None]
    return out.copy_(attend(q[:, None], keys, values, ages[:, None], is_ignored[:, None], alibi_slopes)[:, 0])


@torch.no_grad()
def _fill_decode(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    alibi_slopes: Tensor | None,
    scale: float | None,
    mask: Tensor | None,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    length, queries = keys.shape[2], q if q.dim() == 4 else q[:, None]
    counts = torch.full((len(q),), length, device=q.device) if lengths is None else lengths.long()
    own = counts.clamp(0, length)[:, None] + torch.arange(-queries.shape[1], 0, device=q.device)
    ages = own[:, :, None] - torch.arange(length, device=q.device)
    is_ignored = ages < 0 if mask is None else (ages < 0) | ~mask[:, None]
    result = attend(queries, keys, values, ages, is_ignored, alibi_slopes, scale, softcap, sinks)
    return out.copy_(result.reshape(q.shape))


single_query_attention = define(
    "single_query_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    "Tensor? lengths, Tensor? alibi_slopes, SymInt timestep, int rotary_dim, float rotary_base, bool neox) "
    "-> Tensor",
    extensions["_awq_ft_ext"],
    _single_query_output,
    _fill_single_query,
)
decode_attention = define(
    "decode_attention(Tensor q, Tensor keys, Tensor values, Tensor? lengths, Tensor? alibi_slopes, "
    "float? scale, Tensor? mask, float softcap=0., Tensor? sinks=None) -> Tensor",
    extensions["_awq_ft_ext"],
    _decode_output,
    _fill_decode,
)
