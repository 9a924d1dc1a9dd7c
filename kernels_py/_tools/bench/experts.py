"""The grouped GEMM against the read floor of the active experts, and the routing before it."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import awq_ext
from kernels_py._base.arguments import resolve_group_size
from kernels_py._tools.bench import measure
from kernels_py._tools.bench.tables import print_table
from kernels_py._tools.harness import formulas, options, timing
from kernels_py._tools.harness.moe import BLOCK_SIZE, Choice, Experts, Routing, grouped_gemm, rotation
from kernels_py._tools.harness.samples import Weights


class Block(NamedTuple):
    """The first layer shares a token's row among its experts. The second has a row per slot, and weights."""

    experts: int
    top: int
    layers: Sequence[tuple[int, int]]


BLOCKS = (Block(8, 2, [(4096, 28672), (14336, 4096)]), Block(128, 8, [(2048, 1536), (768, 2048)]))
TOKENS = (1, 16, 256, 2048)
MATMUL_COLUMNS = (
    ("active experts", 0),
    ("MB", 1),
    ("read floor", 1),
    ("grouped", 1),
    ("/ floor", 2),
    ("TFLOP/s", 0),
)
ROUTING_COLUMNS = (("topk_softmax", 2), ("moe_alig_block_size", 2))


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    group_sizes = {
        k: resolve_group_size(arguments.group_size, k) for block in BLOCKS for k, _ in block.layers
    }
    return functools.partial(_report, group_sizes, options.DTYPES[arguments.dtype])


def _report(group_sizes: dict[int, int], dtype: torch.dtype, device: torch.device) -> None:
    for block in BLOCKS:
        generator = torch.Generator(device).manual_seed(0)
        logits = {t: torch.randn(t, block.experts, generator=generator, device=device) for t in TOKENS}
        matmuls = {}
        for (k, n), is_second in zip(block.layers, (False, True), strict=True):
            experts = Experts(block.experts, Weights(k, n, group_sizes[k], device))
            for tokens in TOKENS:
                x = torch.randn(tokens, block.top if is_second else 1, k, dtype=dtype, device=device)
                weights, ids = formulas.top_k(logits[tokens], block.top)
                matmuls[f"{k}x{n}, T={tokens}"] = _time_matmul(experts, x, weights.float(), ids, is_second)
        title = f"top {block.top} of {block.experts}"
        print_table(title, MATMUL_COLUMNS, matmuls)
        print_table(title, ROUTING_COLUMNS, {f"T={t}": _time_routing(logits[t], block.top) for t in TOKENS})


def _time_matmul(
    experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, weighted: bool
) -> list[float]:
    active = len(ids.unique())
    nbytes = active * sum(tensor[0].nbytes for tensor in experts.tensors)
    turns = list(itertools.islice(rotation(experts, ids), timing.copies_past_l2(nbytes)))
    calls = [
        functools.partial(
            grouped_gemm, x, tensors, weights, Routing.expected(renamed, experts.count), weighted
        )
        for tensors, renamed in turns
    ]
    k, n = experts.dense.shape
    sample = slice(None, None, max(1, len(x) // measure.CHECKED_ROWS))
    expected = experts.expected(x[sample], turns[-1][1][sample]) * (
        weights[sample, :, None] if weighted else 1
    )
    measure.require_close(calls[-1]()[sample], expected, f"from the grouped GEMM on {k}x{n}, T={len(x)}")
    floor, ours = measure.read_floor_us(nbytes), timing.device_us(calls)
    return [active, nbytes / 1e6, floor, ours, ours / floor, 2 * ids.numel() * k * n / ours / 1e6]


def _time_routing(logits: torch.Tensor, top: int) -> list[float]:
    tokens, experts = logits.shape
    choice = Choice.blank(logits, top)
    routing = Routing.blank(choice.ids, experts)
    calls = [
        functools.partial(awq_ext.topk_softmax, *choice, logits),
        functools.partial(awq_ext.moe_alig_block_size, choice.ids, experts, BLOCK_SIZE, *routing),
    ]
    for call in calls:
        call()
    weights, ids = formulas.top_k(logits, top)
    what = f"from routing T={tokens} to {experts} experts"
    measure.require_close(choice.weights, weights, what)
    if not all(map(torch.equal, (choice.ids, *routing), (ids.int(), *Routing.expected(ids, experts)))):
        raise RuntimeError(f"wrong result {what}")
    return [timing.device_us([call]) for call in calls]
