"""A block's matmuls in a model's order, against fp16 cuBLAS, the floor and the installed 4-bit peers."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from kernels_py._base.arguments import resolve_group_size
from kernels_py._tools.bench import chart, measure, summary
from kernels_py._tools.bench.contenders import (
    BASE_LAYOUT,
    BASELINE,
    OURS_AS_AMPERE,
    Contender,
    Layer,
    label,
    ours,
    ours_as_ampere,
    ours_with_fp8,
)
from kernels_py._tools.bench.peers import ALL_PEERS, PEERS
from kernels_py._tools.bench.tables import Column, Table, print_table, ratios
from kernels_py._tools.harness import availability, options
from kernels_py._tools.harness.samples import SAMPLES

LLAMA_3_8B_BLOCK = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
ROWS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096]


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    layers = [(k, n, resolve_group_size(arguments.group_size, k)) for k, n in arguments.shapes]
    with_fp8 = arguments.activations is not None
    others, dtype = BASELINE | _peers(arguments.peers, with_fp8), options.DTYPES[arguments.dtype]
    if (arguments.as_ampere or arguments.chart) and BASE_LAYOUT not in arguments.layouts:
        raise ValueError("--as-ampere and --chart show the gemm layout, which --layouts leaves out")
    if arguments.as_ampere:
        if arguments.main_loop == "wgmma":
            raise ValueError("--as-ampere switches off the wgmma that --main-loop forces")
        others = {OURS_AS_AMPERE: ours_as_ampere(arguments.main_loop)} | others
    if arguments.chart:
        chart.require_writable(arguments.chart)
    return functools.partial(
        _report, layers, arguments.rows, arguments.layouts, dtype, with_fp8, others, arguments.chart
    )


def _report(
    layers: Sequence[tuple[int, int, int]],
    rows: Sequence[int],
    layouts: Sequence[str],
    dtype: torch.dtype,
    with_fp8: bool,
    others: dict[str, Contender],
    chart_path: Path | None,
    device: torch.device,
) -> None:
    block = [Layer(k, n, group_size, rows, device) for k, n, group_size in layers]
    read_floor = measure.read_floor_us(*(sum(tensor.nbytes for tensor in layer.packed) for layer in block))
    times = _time_matmuls(block, _ours(layouts, dtype, with_fp8, block) | others)
    floor = summary.floor(times, read_floor, sum(k * n for k, n, _ in layers), rows)
    times = {**times, **summary.best_peer(times)}
    print(f"\n{chart.describe(layers)}.")
    print_table(
        "block time", _columns(rows), {summary.READ_FLOOR: [read_floor] * len(rows), **floor, **times}
    )
    if BASE_LAYOUT not in layouts:
        return
    print_table("ratios of time", _columns(rows, digits=3), summary.comparisons(times))
    if other_layouts := [label(layout, dtype) for layout in layouts if layout != BASE_LAYOUT]:
        base = label(BASE_LAYOUT, dtype)
        print_table(f"ratio to {base}", _columns(rows, digits=3), ratios(times, other_layouts, base))
    _report_dequantize_and_host(block)
    if chart_path:
        chart.write(chart_path, torch.cuda.get_device_name(device), layers, rows, times, floor)


def _columns(rows: Sequence[int], digits: int = 1) -> list[Column]:
    return [(f"M={m}", digits) for m in rows]


def _ours(
    layouts: Sequence[str], dtype: torch.dtype, with_fp8: bool, block: Sequence[Layer]
) -> dict[str, Contender | None]:
    """None keeps the row of a layout that cannot run this block."""
    contenders: dict[str, Contender | None] = {}
    for name in layouts:
        kind, can_run = SAMPLES[name], True
        for layer in block:
            misfit = kind.misfit(layer.k, layer.n, layer.group_size)
            if reason := misfit or availability.why_unavailable(kind.layout.name, layer.device):
                print(f"{name} was not run on {layer}: {reason}", file=sys.stderr)
                can_run = False
        rows = ours(name, dtype) | (ours_with_fp8(name, dtype) if with_fp8 else {})
        contenders |= {row: contender if can_run else None for row, contender in rows.items()}
    return contenders


def _peers(names: Sequence[str] | None, with_fp8: bool) -> dict[str, Contender]:
    if names is None:
        peers = ALL_PEERS if with_fp8 else PEERS
        return {name: peer.contender for name, peer in peers.items() if not peer.why_missing()}
    for name in names:
        if reason := ALL_PEERS[name].why_missing():
            raise ValueError(f"--peers: {name} is not installed: {reason}")
    return {name: ALL_PEERS[name].contender for name in names}


@contextlib.contextmanager
def _reporting_a_peers_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name not in ALL_PEERS:
            raise RuntimeError(f"{name}: {error}") from error
        # Only the cause says why a library would not load.
        cause = f" from {error.__cause__!r}" if error.__cause__ else ""
        print(f"{name} failed: {error!r}{cause}", file=sys.stderr)


def _time_matmuls(block: Sequence[Layer], contenders: Mapping[str, Contender | None]) -> Table:
    timers, rows = {}, block[0].rows
    for name, contender in contenders.items():
        if contender is not None:
            with _reporting_a_peers_failure(name):
                timers[name] = measure.block_timer(contender, block)
    table: dict[str, list[float | None]] = {name: [None] * len(rows) for name in contenders}
    # All take their turn at one M before the next: a large M slows the clock for whatever follows it.
    for column, m in enumerate(rows):
        for name, timer in timers.items():
            with _reporting_a_peers_failure(name):
                table[name][column] = timer(m)
    return table


def _report_dequantize_and_host(block: Sequence[Layer]) -> None:
    columns = [("dequantize, GB/s", 0), ("copy, GB/s", 0), ("eager host time", 1), ("torch.matmul's", 1)]
    table = {
        str(layer): [*measure.dequantize_and_copy_gb_per_s(layer), *measure.eager_host_us(layer)]
        for layer in block
    }
    print_table("layer", columns, table)
