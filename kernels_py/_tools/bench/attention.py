"""Decode attention against cuDNN and the read floor, and the time to fill a cache."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import awq_ft_ext
import kernels_py
from kernels_py._tools.bench import measure
from kernels_py._tools.bench.tables import print_table, ratio
from kernels_py._tools.harness import formulas, options, timing


class Cell(NamedTuple):
    heads: int
    kv_heads: int
    batch: int
    context: int

    def __str__(self) -> str:
        return f"{self.heads}/{self.kv_heads}, {self.batch}, {self.context}"


CELLS = [
    Cell(32, kv_heads, batch, context)
    for kv_heads in (8, 32)
    for batch, context in ((1, 1024), (1, 8192), (1, 32768), (16, 2048), (64, 2048))
]
HEAD_SIZE = 128
# A batch wide enough that copying the cache at every token would take longer than the calls.
APPENDED = Cell(32, 8, 16, 400)
REST_SECONDS = 0.03  # attention draws less power than a large matmul
RIVAL = SDPBackend.CUDNN_ATTENTION
FP8 = torch.float8_e5m2

Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # on copies of the two caches
Prepared = tuple[Attend, torch.Tensor, torch.Tensor]


def _sdpa(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Prepared:
    def attend(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(RIVAL):
            out = torch.nn.functional.scaled_dot_product_attention(
                q[:, :, None], keys, values, enable_gqa=True
            )
        return out[:, :, 0]

    return attend, keys, values


def _single_query(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rotary: bool = False
) -> Prepared:
    """The last step of the context. With `rotary`, as a captured decoder runs it: lengths on the device."""
    batch, kv_heads, context, size = keys.shape
    turned, lengths = torch.cat([q, keys[:, :, -1]], 1), None
    if rotary:
        lengths = torch.full((batch,), context - 1, dtype=torch.int32, device=q.device)
        turned = formulas.rotate(turned, formulas.cos_sin(-lengths, size)).to(
            q.dtype
        )  # the call turns them back
    q, k, v = torch.cat([turned, values[:, :, -1]], 1).split([q.shape[1], kv_heads, kv_heads], 1)

    def attend(k_cache: torch.Tensor, v_cache: torch.Tensor) -> torch.Tensor:
        return awq_ft_ext.single_query_attention(
            q, k, v, k_cache, v_cache, lengths, None, context - 1, size if rotary else 0, formulas.ROTARY_BASE
        )

    return attend, keys.unflatten(-1, (-1, 8)).transpose(2, 3).contiguous(), values


def _decode(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Prepared:
    return functools.partial(kernels_py.decode_attention, q), keys, values


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    return functools.partial(_report, options.DTYPES[arguments.dtype])


def _report(dtype: torch.dtype, device: torch.device) -> None:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, HEAD_SIZE, dtype=dtype, device=device)

    single_query, decode = {}, {}
    for cell in CELLS:
        q = draw(cell.batch, cell.heads)
        keys, values = draw(2, cell.batch, cell.kv_heads, cell.context)
        single_query[str(cell)], decode[str(cell)] = _time_cell(cell, q, keys, values)
    title = "heads, batch, context"
    print(f"\nawq_ft_ext.single_query_attention at head size {HEAD_SIZE}; the last column with lengths too:")
    columns = [
        ("read floor", 1),
        ("cuDNN", 1),
        ("awq_ft_ext", 1),
        ("/ cuDNN", 3),
        ("/ floor", 2),
        ("rotary", 1),
    ]
    print_table(title, columns, single_query)
    print("\nkernels_py.decode_attention:")
    print_table(title, [("16-bit", 1), ("/ cuDNN", 3), ("FP8", 1), ("16-bit / FP8", 2)], decode)

    _, kv_heads, batch, few = APPENDED
    keys, values = draw(2, batch, kv_heads, 10 * few)
    print(f"\nKVCache.append from empty, a token at a time, in eager calls on {batch} x {kv_heads} heads:")
    table = {name: _time_appends(keys, values, name == "FP8") for name in ("16-bit", "FP8")}
    print_table("total time", [(f"{few} tokens", 0), (f"{10 * few} tokens", 0), ("ratio", 1)], table)


def _time_cell(
    cell: Cell, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> tuple[list[float | None], list[float | None]]:
    ends = slice(None, None, max(1, cell.batch - 1))

    def time(name: str, prepared: Prepared, expected: torch.Tensor) -> float:
        attend, *caches = prepared
        copies = timing.copies_past_l2(sum(cache.nbytes for cache in caches))
        calls = [functools.partial(attend, *(cache.clone() for cache in caches)) for _ in range(copies)]
        measure.require_close(calls[-1]()[ends], expected, f"from {name} at {cell}")
        return timing.device_us(calls, REST_SECONDS)

    expected = formulas.attention(q[ends], keys[ends], values[ends])
    floor = measure.read_floor_us(keys.nbytes + values.nbytes)
    try:
        rival = time("cuDNN", _sdpa(q, keys, values), expected)
    except RuntimeError as error:  # it does not serve every GPU
        rival = None
        print(f"cuDNN failed at {cell}: {error!r}", file=sys.stderr)
    ours = time("single_query_attention", _single_query(q, keys, values), expected)
    rotary = time("single_query_attention with rotary", _single_query(q, keys, values, rotary=True), expected)
    wide = time("decode_attention", _decode(q, keys, values), expected)

    keys, values = keys.to(FP8), values.to(FP8)
    expected = formulas.attention(q[ends], keys[ends], values[ends])
    narrow = time("decode_attention on FP8", _decode(q, keys, values), expected)
    return (
        [floor, rival, ours, ratio(ours, rival), ours / floor, rotary],
        [wide, ratio(wide, rival), narrow, wide / narrow],
    )


def _time_appends(keys: torch.Tensor, values: torch.Tensor, fp8: bool) -> list[float]:
    """A tenth of the tokens, all of them, and the ratio."""
    tokens = list(zip(keys.split(1, 2), values.split(1, 2), strict=True))

    def fill(count: int) -> kernels_py.KVCache:
        cache = kernels_py.KVCache(fp8=fp8)
        for token in tokens[:count]:
            cache.append(*token)
        return cache

    for got, given in zip(fill(len(tokens)).restore(), (keys, values), strict=True):
        if not torch.equal(got, given.to(FP8).to(given.dtype) if fp8 else given):
            raise RuntimeError(f"wrong result from KVCache(fp8={fp8})")
    few, many = (timing.wall_us(functools.partial(fill, count)) for count in (len(tokens) // 10, len(tokens)))
    return [few, many, many / few]
