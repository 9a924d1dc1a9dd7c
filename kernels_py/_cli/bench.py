"""Time each layout's matmul against fp16 cuBLAS, the read floor and the 4-bit peers that are installed."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernels_py._arguments import resolve_group_size
from kernels_py._bench import measure
from kernels_py._bench.contenders import BASELINE, PEERS, Contender, Layer, label, ours
from kernels_py._bench.samples import SAMPLES
from kernels_py._cli import availability, options
from kernels_py._native import extension_of_layout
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
    options.add_layouts(parser)
    parser.add_argument(
        "--dtype",
        choices=options.DTYPES,
        default="float16",
        help="of x for the layouts other than gemm, which runs in both (default: %(default)s)",
    )
    options.add_group_size(parser, 128)
    options.add_device(parser)
    options.add_main_loop(parser)


def run(arguments: argparse.Namespace) -> int:
    layers = [(k, n, resolve_group_size(arguments.group_size, k)) for k, n in arguments.shapes]
    rivals, dtype = BASELINE | _peers(arguments.peers), options.DTYPES[arguments.dtype]
    device = options.choose_device(arguments.device)
    if device.type != "cuda":
        raise ValueError("the benchmark needs a CUDA GPU; `awq-kernels info` says what torch sees")
    toolkit = extension_of_layout["gemm"].require().build_info()["toolkit"]
    print(f"Microseconds per call on {options.describe_device(device)}")
    print(f"with torch {torch.__version__} and kernels compiled by CUDA {toolkit}.")

    tables = []
    with torch.cuda.device(device), force_main_loop(arguments.main_loop):
        for k, n, group_size in layers:
            layer = Layer(k, n, group_size, arguments.rows)
            tables.append(_report_layer(layer, _ours(arguments.layouts, dtype, layer) | rivals))
            if "gemm" in arguments.layouts:
                _report_dequantize_and_host(layer)
    total = add_tables(tables)
    if len(tables) > 1:
        print("\n" + format_table("sum of all shapes", arguments.rows, total))
    others = [label(layout, dtype) for layout in arguments.layouts if layout != "gemm"]
    if others and "gemm" in arguments.layouts:
        base = label("gemm", dtype)
        print("\n" + format_table(f"ratio to {base}", arguments.rows, ratios(total, others, base), digits=3))
    return 0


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
    floor = [measure.read_floor_us(layer)] * len(layer.rows)
    table = {"read floor": floor, **_time_matmuls(layer, contenders)}
    print(
        "\n" + format_table(f"{layer.k}x{layer.n}, group {layer.group_size}", layer.rows, table), flush=True
    )
    return table


def _report_dequantize_and_host(layer: Layer) -> None:
    dequantize, copy = measure.dequantize_and_copy_gb_per_s(layer)
    gemm, dense = measure.eager_host_us(layer)
    print(f"\nDequantize: {dequantize:.0f} GB/s, {dequantize / copy:.0%} of a copy's {copy:.0f}.")
    print(f"Eager host time: {gemm:.1f}, against torch.matmul's {dense:.1f}.", flush=True)


def add_tables(tables: Sequence[Table]) -> Table:
    """Cell by cell; a cell that any table lacks stays empty."""

    def add(cells: Sequence[float | None]) -> float | None:
        return None if None in cells else sum(filter(None, cells))

    return {
        name: [add(cells) for cells in zip(*(t[name] for t in tables), strict=True)] for name in tables[0]
    }


def ratios(table: Table, names: Sequence[str], base: str) -> Table:
    def divide(time: float | None, base_time: float | None) -> float | None:
        return time / base_time if time and base_time else None

    return {name: list(map(divide, table[name], table[base])) for name in names}


def format_table(title: str, rows: Sequence[int], table: Table, digits: int = 1) -> str:
    """Markdown that also lines up in a terminal."""
    width = max(map(len, [title, *table]))
    lines = [(title, [f"M={m}" for m in rows]), ("-" * width, ["------:"] * len(rows))]
    lines += [(name, ["-" if v is None else f"{v:.{digits}f}" for v in row]) for name, row in table.items()]
    return "\n".join(f"| {name:<{width}} | {' | '.join(f'{c:>7}' for c in cells)} |" for name, cells in lines)
