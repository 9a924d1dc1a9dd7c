"""An MoE's routing, its two grouped GEMMs and its whole experts module, against the floor and Humming."""

import argparse
import copy
import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import awq_ext
from kernels_py._base.arguments import resolve_group_size
from kernels_py._tools.bench import measure
from kernels_py._tools.bench.experts_peer import HummingExperts
from kernels_py._tools.bench.peers import PEERS
from kernels_py._tools.bench.tables import print_table, ratio
from kernels_py._tools.harness import formulas, options, timing
from kernels_py._tools.harness.moe import BLOCK_SIZE, Choice, Experts, Routing, grouped_gemm, rotation_of
from kernels_py._tools.harness.samples import Weights


class Block(NamedTuple):
    """The first layer shares a token's row among its experts. The second has a row per slot, and weights."""

    experts: int
    top: int
    layers: Sequence[tuple[int, int]]
    has_16_bit_shares: bool = False  # from its router in transformers, so that the module must widen them


BLOCKS = (  # Mixtral-8x7B's and Qwen3-30B-A3B's
    Block(8, 2, [(4096, 28672), (14336, 4096)]),
    Block(128, 8, [(2048, 1536), (768, 2048)], has_16_bit_shares=True),
)
TOKENS = (1, 16, 256, 2048)
SKEW = 2  # in the last row, an expert's odds fall as its rank to this power
PEER = "humming"
MATMUL_COLUMNS = (
    ("active experts", 0),
    ("MB", 1),
    ("read floor", 1),
    ("grouped", 1),
    ("/ floor", 2),
    ("TFLOP/s", 0),
)
MODULE_COLUMNS = (("most slots", 0), ("two matmuls", 1), ("module", 1))
ROUTING_COLUMNS = (("topk_softmax", 2), ("moe_alig_block_size", 2))


class _Cell(NamedTuple):
    """One row's routing."""

    shares: Tensor
    ids: Tensor


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    group_sizes = {
        k: resolve_group_size(arguments.group_size, k) for block in BLOCKS for k, _ in block.layers
    }
    reason = PEERS[PEER].why_missing()
    if reason and PEER in (arguments.peers or ()):
        raise ValueError(f"--peers: {PEER} is not installed: {reason}")
    has_peer = not reason and (arguments.peers is None or PEER in arguments.peers)
    return functools.partial(_report, group_sizes, options.DTYPES[arguments.dtype], has_peer)


def _logits(block: Block, device: torch.device) -> dict[int, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return {t: torch.randn(t, block.experts, generator=generator, device=device) for t in TOKENS}


def _cells(block: Block, device: torch.device) -> dict[str, _Cell]:
    logits = {f"T={t}": each for t, each in _logits(block, device).items()}
    ranks = torch.arange(1, block.experts + 1, device=device)
    logits[f"T={TOKENS[-1]}, skewed"] = logits[f"T={TOKENS[-1]}"] - SKEW * ranks.log()
    choices = {name: formulas.top_k(each, block.top) for name, each in logits.items()}
    return {name: _Cell(shares.float(), ids) for name, (shares, ids) in choices.items()}


def _rows(cell: _Cell, k: int, is_second: bool, dtype: torch.dtype) -> Tensor:
    tokens, top = cell.ids.shape
    return torch.randn(tokens, top if is_second else 1, k, dtype=dtype, device=cell.ids.device)


def _report(group_sizes: dict[int, int], dtype: torch.dtype, has_peer: bool, device: torch.device) -> None:
    for block in BLOCKS:
        cells, layers = _cells(block, device), []
        matmuls: dict[str, list[float | None]] = {}
        ours: dict[str, list[float | None]] = {name: [] for name in cells}
        theirs: dict[str, list[float | None]] = {name: [] for name in cells}
        for (k, n), is_second in zip(block.layers, (False, True), strict=True):
            weights = Weights(k, n, group_sizes[k], device)
            layers.append(Experts(block.experts, weights))
            inputs = {name: _rows(cell, k, is_second, dtype) for name, cell in cells.items()}
            peer_times = _time_peer(block, weights, dtype, cells, inputs) if has_peer else {}
            for name, cell in cells.items():
                active, nbytes, floor, us = _time_matmul(layers[-1], inputs[name], cell, is_second)
                ours[name].append(us)
                theirs[name].append(peer := peer_times.get(name))
                row = [active, nbytes / 1e6, floor, us, us / floor, 2 * cell.ids.numel() * k * n / us / 1e6]
                matmuls[f"{k}x{n}, {name}"] = [*row, *[peer, ratio(us, peer)] * has_peer]
        title, peer_columns = f"top {block.top} of {block.experts}", [(PEER, 1), (f"/ {PEER}", 2)]
        print_table(title, [*MATMUL_COLUMNS, *peer_columns * has_peer], matmuls)
        modules, whole = _time_modules(block, layers, dtype, cells), {}
        for name, cell in cells.items():
            both, peer, module = _total(ours[name]), _total(theirs[name]), modules.get(name)
            compared = [peer, ratio(both, peer), ratio(module, peer)] * has_peer
            whole[f"experts, {name}"] = [int(cell.ids.flatten().bincount().max()), both, module, *compared]
        peer_columns = [(f"{PEER}'s two", 1), (f"matmuls / {PEER}", 2), (f"module / {PEER}", 2)]
        print_table(title, [*MODULE_COLUMNS, *peer_columns * has_peer], whole)
        routings = {f"T={t}": _time_routing(each, block.top) for t, each in _logits(block, device).items()}
        print_table(title, ROUTING_COLUMNS, routings)


def _total(times: Sequence[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times))


def _sample(ids: Tensor) -> slice:
    return slice(None, None, max(1, len(ids) // measure.CHECKED_ROWS))


def _active_bytes(tensors: Sequence[Tensor], ids: Tensor) -> int:
    return len(ids.unique()) * sum(tensor[0].nbytes for tensor in tensors)


def _turns(copier: Callable[[], Any], count: int, ids: Tensor, nbytes: int) -> list[tuple[Any, Tensor]]:
    return list(itertools.islice(rotation_of(copier, count, ids), timing.copies_past_l2(nbytes)))


def _time_matmul(experts: Experts, x: Tensor, cell: _Cell, weighted: bool) -> tuple[int, int, float, float]:
    """The active experts, their bytes, the time to read those, and ours."""
    (shares, ids), nbytes = cell, _active_bytes(experts.tensors, cell.ids)
    turns = _turns(lambda: [tensor.clone() for tensor in experts.tensors], experts.count, ids, nbytes)
    calls = [
        functools.partial(
            grouped_gemm, x, tensors, shares, Routing.expected(renamed, experts.count), weighted
        )
        for tensors, renamed in turns
    ]
    (k, n), sample = experts.dense.shape, _sample(ids)
    expected = experts.expected(x[sample], turns[-1][1][sample]) * (
        shares[sample, :, None] if weighted else 1
    )
    measure.require_close(calls[-1]()[sample], expected, f"from the grouped GEMM on {k}x{n}, T={len(x)}")
    return len(ids.unique()), nbytes, measure.read_floor_us(nbytes), timing.device_us(calls)


def _time_peer(
    block: Block,
    weights: Weights,
    dtype: torch.dtype,
    cells: Mapping[str, _Cell],
    inputs: Mapping[str, Tensor],
) -> dict[str, float]:
    """As many rows as it manages."""
    times, layer = {}, f"{weights.k}x{weights.n}"
    try:
        peer = HummingExperts(block.experts, weights, dtype, [block.top * t for t in TOKENS])
        for name, (_, ids) in cells.items():
            x, sample = inputs[name], _sample(ids)
            turns = _turns(peer.copy, block.experts, ids, len(ids.unique()) * peer.bytes_of_an_expert)
            calls = [peer.bind(twin, x, renamed) for twin, renamed in turns]
            got = calls[-1]().view(*ids.shape, -1)[sample]
            measure.require_close(got, peer.expected(x[sample], turns[-1][1][sample]), f"at {name}")
            times[name] = timing.device_us(calls)
    except Exception as error:
        print(f"{PEER} failed on {layer}: {error!r}", file=sys.stderr)
    return times


@torch.no_grad()
def _time_modules(
    block: Block, layers: Sequence[Experts], dtype: torch.dtype, cells: Mapping[str, _Cell]
) -> dict[str, float]:
    """From each token's experts and their shares, to the weighted sum."""
    if importlib.util.find_spec("transformers") is None:
        print("the experts module was not timed: it needs transformers", file=sys.stderr)
        return {}
    from kernels_py._tools.bench.experts_module import experts_module

    (first, second), times = layers, {}
    module = experts_module(first, second, dtype)
    for name, cell in cells.items():
        x, sample = _rows(cell, len(first.dense), False, dtype), _sample(cell.ids)
        shares = cell.shares.to(dtype) if block.has_16_bit_shares else cell.shares
        nbytes = _active_bytes([*first.tensors, *second.tensors], cell.ids)
        turns = _turns(lambda: _with_other_weights(module), block.experts, cell.ids, nbytes)
        calls = [functools.partial(twin, x[:, 0], renamed, shares) for twin, renamed in turns]
        ids = turns[-1][1][sample]
        slots = second.expected(formulas.silu_and_mul(first.expected(x[sample], ids)), ids)
        expected = (slots * shares[sample, :, None]).sum(1)
        measure.require_close(calls[-1]()[sample], expected, f"from the experts module at {name}")
        times[name] = timing.device_us(calls)
    return times


def _with_other_weights(module: Any) -> Any:
    """At other addresses. To copy each projection's description too would take long."""
    return copy.deepcopy(module, {id(codec): codec for codec in module.codecs.values()})


def _time_routing(logits: Tensor, top: int) -> list[float]:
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
