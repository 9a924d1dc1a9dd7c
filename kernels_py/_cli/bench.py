"""Time the matmul against fp16 cuBLAS, the read floor and the 4-bit peers that are installed."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernels_py._arguments import resolve_group_size
from kernels_py._bench import measure
from kernels_py._bench.contenders import BASELINE, OURS, PEERS, Contender, Layer
from kernels_py._cli import options
from kernels_py._native import extension
from kernels_py._plans import force_main_loop

LLAMA_3_8B_BLOCK = [(4096, 4096), (4096, 6144), (4096, 28672), (14336, 4096)]
ROWS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096]

Table = Mapping[str, Sequence[float | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    options.add_group_size(parser, 128)
    options.add_device(parser)
    options.add_main_loop(parser)


def run(arguments: argparse.Namespace) -> int:
    layers = [(k, n, resolve_group_size(arguments.group_size, k)) for k, n in arguments.shapes]
    contenders = OURS | BASELINE | _peers(arguments.peers)
    device = options.choose_device(arguments.device)
    if device.type != "cuda":
        raise ValueError("the benchmark needs a CUDA GPU; `awq-kernels info` says what torch sees")
    toolkit = extension.require().build_info()["toolkit"]
    print(f"Microseconds per call on {options.describe_device(device)}")
    print(f"with torch {torch.__version__} and kernels compiled by CUDA {toolkit}.")

    tables = []
    with torch.cuda.device(device), force_main_loop(arguments.main_loop):
        for k, n, group_size in layers:
            tables.append(_report_layer(Layer(k, n, group_size, arguments.rows), contenders))
    if len(tables) > 1:
        print("\n" + format_table("sum of all shapes", arguments.rows, add_tables(tables)))
    return 0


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
            raise
        print(f"{name} failed on {layer.k}x{layer.n}: {error!r}", file=sys.stderr)


def _time_matmuls(layer: Layer, contenders: Mapping[str, Contender]) -> Table:
    timers = {}
    for name, contender in contenders.items():
        with _reporting_a_peers_failure(name, layer):
            timers[name] = measure.matmul_timer(contender, layer)
    table: dict[str, list[float | None]] = {name: [None] * len(layer.rows) for name in contenders}
    # All take their turn at one M before the next: a large M slows the clock for whatever follows it.
    for column, m in enumerate(layer.rows):
        for name, timer in timers.items():
            with _reporting_a_peers_failure(name, layer):
                table[name][column] = timer(m)
    return table


def _report_layer(layer: Layer, contenders: Mapping[str, Contender]) -> Table:
    floor = [measure.read_floor_us(layer)] * len(layer.rows)
    table = {"read floor": floor, **_time_matmuls(layer, contenders)}
    print("\n" + format_table(f"{layer.k}x{layer.n}, group {layer.group_size}", layer.rows, table))
    dequantize, copy = measure.dequantize_and_copy_gb_per_s(layer)
    ours, dense = measure.eager_host_us(layer)
    print(f"\nDequantize: {dequantize:.0f} GB/s, {dequantize / copy:.0%} of a copy's {copy:.0f}.")
    print(f"Eager host time: {ours:.1f}, against torch.matmul's {dense:.1f}.", flush=True)
    return table


def add_tables(tables: Sequence[Table]) -> Table:
    """Cell by cell; a cell that any table lacks stays empty."""

    def add(cells: Sequence[float | None]) -> float | None:
        return None if None in cells else sum(filter(None, cells))

    return {
        name: [add(cells) for cells in zip(*(t[name] for t in tables), strict=True)] for name in tables[0]
    }


def format_table(title: str, rows: Sequence[int], table: Table) -> str:
    """Markdown that also lines up in a terminal."""
    width = max(map(len, [title, *table]))
    lines = [(title, [f"M={m}" for m in rows]), ("-" * width, ["------:"] * len(rows))]
    lines += [(name, ["-" if us is None else f"{us:.1f}" for us in times]) for name, times in table.items()]
    return "\n".join(f"| {name:<{width}} | {' | '.join(f'{c:>7}' for c in cells)} |" for name, cells in lines)
