"""Rows derived from the matmul suite's timings."""

from collections.abc import Iterable, Sequence

from kernels_py._tools.bench.contenders import CUBLAS, OURS, OURS_AS_AMPERE, WITH_FP8
from kernels_py._tools.bench.peers import FP8_PEERS, PEERS
from kernels_py._tools.bench.tables import Table, ratio

READ_FLOOR = "read floor"
BEST_PEER = "best 4-bit peer"
COMPARED = (
    *((BEST_PEER, OURS), (OURS, CUBLAS), ("marlin", OURS_AS_AMPERE)),
    *((name, OURS + WITH_FP8) for name in (OURS, *FP8_PEERS)),
)


def _lowest(rows: Iterable[Sequence[float | None]]) -> list[float | None]:
    """In each column, of the cells that are no gaps."""
    return [min(filter(None, cells), default=None) for cells in zip(*rows, strict=True)]


def best_peer(table: Table) -> Table:
    """One row, or none if the table has no peer."""
    peers = [row for name, row in table.items() if name in PEERS]
    return {BEST_PEER: _lowest(peers)} if peers else {}


def floor(table: Table, read_us: float, weights: int, rows: Sequence[int]) -> Table:
    """One row: the time to read the weights or, if longer, that of the arithmetic at the run's best rate."""
    flops = [2 * m * weights for m in rows]
    rates = [count / us for times in table.values() for count, us in zip(flops, times, strict=True) if us]
    flops_per_us = max(rates)
    return {
        f"floor at {flops_per_us / 1e6:.0f} TFLOP/s": [max(read_us, count / flops_per_us) for count in flops]
    }


def comparisons(table: Table) -> Table:
    return {
        f"{name} / {base}": list(map(ratio, table[name], table[base]))
        for name, base in COMPARED
        if name in table and base in table
    }
