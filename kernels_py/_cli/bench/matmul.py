"""Each layout's matmul against fp16 cuBLAS, the read floor and the 4-bit peers that are installed."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from kernels_py._arguments import resolve_group_size
from kernels_py._bench import measure
from kernels_py._bench.contenders import BASELINE, PEERS, Contender, Layer, label, ours
from kernels_py._bench.samples import SAMPLES
from kernels_py._cli import availability, options
from kernels_py._cli.bench.tables import Column, Table, add_tables, print_table, ratios

LLAMA_3_8B_BLOCK = [(4096, 4096), (4096, 6144), (4096, 28672), (14336, 4096)]
ROWS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096]


def add_arguments(parser: options.Arguments) -> None:
    parser.add_argument(
        "--shapes",
        type=options.shape,
        nargs="+",
        default=LLAMA_3_8B_BLOCK,
        metavar="KxN",
        help="(default: the four layers of a Llama-3-8B block)",
    )
    parser.add_argument("--rows", type=options.positive, nargs="+", default=ROWS, metavar="M")
    parser.add_argument("--peers", choices=PEERS, nargs="*", help="(default: all that are installed)")
    options.add_layouts(parser)


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    layers = [(k, n, resolve_group_size(arguments.group_size, k)) for k, n in arguments.shapes]
    rivals, dtype = BASELINE | _peers(arguments.peers), options.DTYPES[arguments.dtype]
    return lambda _: _report(layers, arguments.rows, arguments.layouts, dtype, rivals)


def _report(
    layers: Sequence[tuple[int, int, int]],
    rows: Sequence[int],
    layouts: Sequence[str],
    dtype: torch.dtype,
    rivals: dict[str, Contender],
) -> None:
    tables = []
    for k, n, group_size in layers:
        layer = Layer(k, n, group_size, rows)
        tables.append(_report_layer(layer, _ours(layouts, dtype, layer) | rivals))
        if "gemm" in layouts:
            _report_dequantize_and_host(layer)
    total = add_tables(tables)
    if len(tables) > 1:
        print_table("sum of all shapes", _columns(rows), total)
    others = [label(layout, dtype) for layout in layouts if layout != "gemm"]
    if others and "gemm" in layouts:
        base = label("gemm", dtype)
        print_table(f"ratio to {base}", _columns(rows, digits=3), ratios(total, others, base))


def _columns(rows: Sequence[int], digits: int = 1) -> list[Column]:
    return [(f"M={m}", digits) for m in rows]


def _ours(layouts: Sequence[str], dtype: torch.dtype, layer: Layer) -> dict[str, Contender | None]:
    """None keeps the row of a layout that cannot run this layer."""
    contenders: dict[str, Contender | None] = {}
    for name in layouts:
        kind = SAMPLES[name]
        reason = kind.misfit(layer.k, layer.group_size) or availability.why_unavailable(
            kind.layout, layer.device
        )
        if reason:
            print(f"{name} was not run on {layer.k}x{layer.n}: {reason}", file=sys.stderr)
        contenders |= {row: None if reason else contender for row, contender in ours(name, dtype).items()}
    return contenders


def _peers(names: Sequence[str] | None) -> dict[str, Contender]:
    if names is None:
        return {name: peer for name, peer in PEERS.items() if peer.is_installed}
    if missing := [name for name in names if not PEERS[name].is_installed]:
        raise ValueError(f"--peers: {', '.join(missing)} is not installed")
    return {name: PEERS[name] for name in names}


@contextlib.contextmanager
def _reporting_a_peers_failure(name: str, layer: Layer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name not in PEERS:
            raise RuntimeError(f"{name} on {layer.k}x{layer.n}: {error}") from error
        print(f"{name} failed on {layer.k}x{layer.n}: {error!r}", file=sys.stderr)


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
    table = {"read floor": floor, **_time_matmuls(layer, contenders)}
    print_table(f"{layer.k}x{layer.n}, group {layer.group_size}", _columns(layer.rows), table)
    return table


def _report_dequantize_and_host(layer: Layer) -> None:
    dequantize, copy = measure.dequantize_and_copy_gb_per_s(layer)
    gemm, dense = measure.eager_host_us(layer)
    print(f"\nDequantize: {dequantize:.0f} GB/s, {dequantize / copy:.0%} of a copy's {copy:.0f}.")
    print(f"Eager host time: {gemm:.1f}, against torch.matmul's {dense:.1f}.", flush=True)
