"""Attention over each kind of cache, KVCache's copies, and the choice of a token."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch

import awq_ft_ext
import kernels_py
from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, name_of
from kernels_py._ops.paged_attention import paged_attention, store_paged
from kernels_py._ops.ring_attention import ring_attention
from kernels_py._ops.sample import sample
from kernels_py._tools.check.cases import FLOAT32_ROUNDOFF, Case, rounded, roundoff
from kernels_py._tools.harness import formulas

# The head size and the context. Each tensor-core kernel has one, and the portable kernel the last.
SHAPES = ((64, 37), (128, 300), (256, 20), (40, 300))
BATCH, HEADS, KV_HEADS = 2, 6, 2


def cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    for dtype, (size, context) in itertools.product(FLOAT_DTYPES_AND_FP32, SHAPES):
        q = torch.randn(BATCH, HEADS, size, generator=generator).to(dtype)
        keys, values = torch.randn(2, BATCH, KV_HEADS, context, size, generator=generator).to(dtype)
        details = f"{name_of(dtype)}, head size {size}, context {context}"
        for rotary_dim in 0, size:
            yield _single_query(details, q, keys, values, rotary_dim, device)
        for fp8 in False, True:
            yield from _cached(details, q, keys, values, fp8, device)
        if dtype != torch.float32:
            yield _ring(details, q, keys, values, device)
            yield _paged(details, q, keys, values, device)
    yield from _sampling(device)


def _attended(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype, is_rotated: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """A score that is off by d moves a weight by 2 d of itself. The weights are rounded to `dtype` too."""
    context, size = keys.shape[2:]
    terms = q.double().abs().unflatten(1, (KV_HEADS, -1)) @ keys.double().abs().mT / math.sqrt(size)
    score_error = terms.max() * ((size + 8) * FLOAT32_ROUNDOFF + (2 * roundoff(dtype) if is_rotated else 0))
    weight_error = 2 * score_error + 2 * roundoff(dtype) + 2 * context * FLOAT32_ROUNDOFF
    error = weight_error * formulas.attention(q, keys, values.double().abs())
    return rounded(formulas.attention(q, keys, values), dtype, error)


def _single_query(
    details: str,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rotary_dim: int,
    device: torch.device,
) -> Case:
    """The last key and value are the new token's."""
    step = keys.shape[2] - 1

    def call() -> torch.Tensor:
        k_cache, v_cache = (each.index_fill(2, torch.tensor(step), math.nan) for each in (keys, values))
        k_cache = k_cache.unflatten(-1, (-1, 16 // q.element_size())).transpose(2, 3).contiguous()
        query, k, v, k_cache, v_cache = (
            each.to(device) for each in (q, keys[:, :, -1], values[:, :, -1], k_cache, v_cache)
        )
        return awq_ft_ext.single_query_attention(
            query, k, v, k_cache, v_cache, None, None, step, rotary_dim, formulas.ROTARY_BASE
        )

    turns, stored = formulas.cos_sin(torch.tensor(step), rotary_dim), keys.double()
    stored[:, :, -1] = formulas.rotate(keys[:, :, -1], turns)
    expected = _attended(formulas.rotate(q, turns), stored, values, q.dtype, rotary_dim > 0)
    return Case("attention, single_query_attention", f"{details}, rotary size {rotary_dim}", call, *expected)


def _ring(
    details: str, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, device: torch.device
) -> Case:
    context, size = keys.shape[2:]

    def call() -> torch.Tensor:
        new = (each[:, None].to(device) for each in (q, keys[:, :, -1], values[:, :, -1]))
        rings = (
            each.index_fill(2, torch.tensor(context - 1), math.nan).to(device) for each in (keys, values)
        )
        span = torch.tensor([[0] * BATCH, [context - 1] * BATCH], device=device)
        attended: torch.Tensor = ring_attention(
            *new, *rings, *span, context, size**-0.5, 0, None, None, None, False, None, None, 0, False
        )
        return attended[:, 0]

    return Case("generate, attention", details, call, *_attended(q, keys, values, q.dtype))


def _paged(
    details: str, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, device: torch.device
) -> Case:
    """Each position is a page."""
    context, size = keys.shape[2:]

    def call() -> torch.Tensor:
        k, v = (each.transpose(1, 2).flatten(0, 1).to(device) for each in (keys, values))
        slots = torch.arange(len(k), device=device).flip(0)
        cache, out = k.new_full((len(k), KV_HEADS, 1, 2 * size), math.nan), k.new_empty(q.shape)
        store_paged(k, v, cache, slots)
        table, lengths = slots.view(BATCH, context).int(), slots.new_full([BATCH], context).int()
        paged_attention(q.to(device), cache, table, lengths, context, size**-0.5, 0, out)
        return out

    return Case("vLLM, attention", details, call, *_attended(q, keys, values, q.dtype))


def _sampling(device: torch.device) -> Iterator[Case]:
    """Each setting leaves only the best token."""
    logits = torch.stack([torch.arange(5000.0).roll(shift) for shift in (7, 4321)]) / 100

    def call(*settings: float) -> torch.Tensor:
        tokens: torch.Tensor
        seeds, tokens, statuses = torch.zeros(3, len(logits), dtype=torch.int64, device=device)
        sample(logits.to(device), torch.tensor(settings, device=device), seeds, seeds[:0], tokens, statuses)
        return tokens

    for settings in (0.0, 0, 1, 0), (1.0, 1, 1, 0), (1.0, 0, 0.001, 0), (1.0, 0, 1, 0.999):
        yield Case(
            "generate, sampling", f"settings {settings}", functools.partial(call, *settings), logits.argmax(1)
        )


def _cached(
    details: str, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, fp8: bool, device: torch.device
) -> Iterator[Case]:
    cache, kind = kernels_py.KVCache(fp8=fp8), " (FP8)" if fp8 else ""
    for part in slice(3), slice(3, -1), slice(-1, None):
        cache.append(keys[:, :, part].to(device), values[:, :, part].to(device))
    if fp8:
        keys, values = (each.to(torch.float8_e5m2).to(q.dtype) for each in (keys, values))
    yield Case(
        f"attention, KVCache{kind}", details, lambda: torch.cat(cache.restore()), torch.cat([keys, values])
    )
    yield Case(
        f"attention, decode_attention{kind}",
        details,
        lambda: kernels_py.decode_attention(q.to(device), cache.keys, cache.values),
        *_attended(q, keys, values, q.dtype),
    )
