"""Each layout's matmul against fp16 cuBLAS, the read floor and the 4-bit peers that are installed."""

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
)
from kernels_py._tools.bench.peers import PEERS
from kernels_py._tools.bench.tables import Column, Table, add_tables, print_table, ratios
from kernels_py._tools.harness import availability, options
from kernels_py._tools.harness.samples import SAMPLES

LLAMA_3_8B_BLOCK = [(4096, 4096), (4096, 6144), (4096, 28672), (14336, 4096)]
ROWS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096]


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    layers = [(k, n, resolve_group_size(arguments.group_size, k)) for k, n in arguments.shapes]
    others, dtype = BASELINE | _peers(arguments.peers), options.DTYPES[arguments.dtype]
    if (arguments.as_ampere or arguments.chart) and BASE_LAYOUT not in arguments.layouts:
        raise ValueError("--as-ampere and --chart show the gemm layout, which --layouts leaves out")
    if arguments.as_ampere:
        if arguments.main_loop == "wgmma":
            raise ValueError("--as-ampere switches off the wgmma that --main-loop forces")
        others = {OURS_AS_AMPERE: ours_as_ampere(arguments.main_loop)} | others
    if arguments.chart:
        chart.require_writable(arguments.chart)
    return functools.partial(
        _report, layers, arguments.rows, arguments.layouts, dtype, others, arguments.chart
    )


def _report(
    layers: Sequence[tuple[int, int, int]],
    rows: Sequence[int],
    layouts: Sequence[str],
    dtype: torch.dtype,
    others: dict[str, Contender],
    chart_path: Path | None,
    device: torch.device,
) -> None:
    tables = []
    for k, n, group_size in layers:
        layer = Layer(k, n, group_size, rows, device)
        tables.append(_report_layer(layer, _ours(layouts, dtype, layer) | others))
        if BASE_LAYOUT in layouts:
            _report_dequantize_and_host(layer)
    total, shapes = add_tables(tables), [(k, n) for k, n, _ in layers]
    floor = summary.floor(tables, shapes, rows)
    if len(tables) > 1:
        print_table("sum of all shapes", _columns(rows), {**floor, **total})
    if BASE_LAYOUT not in layouts:
        return
    print_table("ratios of time", _columns(rows, digits=3), summary.comparisons(tables))
    if other_layouts := [label(layout, dtype) for layout in layouts if layout != BASE_LAYOUT]:
        base = label(BASE_LAYOUT, dtype)
        print_table(f"ratio to {base}", _columns(rows, digits=3), ratios(total, other_layouts, base))
    if chart_path:
        chart.write(chart_path, torch.cuda.get_device_name(device), layers, rows, total, floor)


def _columns(rows: Sequence[int], digits: int = 1) -> list[Column]:
    return [(f"M={m}", digits) for m in rows]


def _ours(layouts: Sequence[str], dtype: torch.dtype, layer: Layer) -> dict[str, Contender | None]:
    """None keeps the row of a layout that cannot run this layer."""
    contenders: dict[str, Contender | None] = {}
    for name in layouts:
        kind = SAMPLES[name]
        reason = kind.misfit(layer.k, layer.n, layer.group_size) or availability.why_unavailable(
            kind.layout.name, layer.device
        )
        if reason:
            print(f"{name} was not run on {layer.k}x{layer.n}: {reason}", file=sys.stderr)
        contenders |= {row: None if reason else contender for row, contender in ours(name, dtype).items()}
    return contenders


def _peers(names: Sequence[str] | None) -> dict[str, Contender]:
    if names is None:
        return {name: peer.contender for name, peer in PEERS.items() if not peer.why_missing()}
    for name in names:
        if reason := PEERS[name].why_missing():
            raise ValueError(f"--peers: {name} is not installed: {reason}")
    return {name: PEERS[name].contender for name in names}


@contextlib.contextmanager
def _reporting_a_peers_failure(name: str, layer: Layer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name not in PEERS:
            raise RuntimeError(f"{name} on {layer.k}x{layer.n}: {error}") from error
        # Only the cause says why a library would not load.
        cause = f" from {error.__cause__!r}" if error.__cause__ else ""
        print(f"{name} failed on {layer.k}x{layer.n}: {error!r}{cause}", file=sys.stderr)


def _time_matmuls(layer: Layer, contenders: Mapping[str, Contender | None]) -> Table:
    timers = {}
    for name, contender in contenders.items():
        if contender is not None:
            with _reporting_a_peers_failure(name, layer):
                timers[name] = measure.matmul_timer(contender, layer)
    table: dict[str, list[float | None]] = {name: [None] * len(layer.rows) for name in contenders}
    # All take their turn at one M before the next: a large M slows the clock for whatever follows it.
    for column, m in enumerate(layer.rows):
        for name, timer in timers.items():
            with _reporting_a_peers_failure(name, layer):
                table[name][column] = timer(m)
    return table


def _report_layer(layer: Layer, contenders: Mapping[str, Contender | None]) -> Table:
    floor = [measure.read_floor_us(sum(tensor.nbytes for tensor in layer.packed))] * len(layer.rows)
    times = _time_matmuls(layer, contenders)
    table = {summary.READ_FLOOR: floor, **times, **summary.best_peer(times)}
    print_table(f"{layer.k}x{layer.n}, group {layer.group_size}", _columns(layer.rows), table)
    return table


def _report_dequantize_and_host(layer: Layer) -> None:
    dequantize, copy = measure.dequantize_and_copy_gb_per_s(layer)
    gemm, dense = measure.eager_host_us(layer)
    print(f"\nDequantize: {dequantize:.0f} GB/s, {dequantize / copy:.0%} of a copy's {copy:.0f}.")
    print(f"Eager host time: {gemm:.1f}, against torch.matmul's {dense:.1f}.", flush=True)
