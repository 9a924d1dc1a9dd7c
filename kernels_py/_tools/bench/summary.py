"""Rows derived from the matmul suite's timings, which come as one table for each shape."""

from collections.abc import Iterable, Sequence

from kernels_py._tools.bench.contenders import CUBLAS, OURS, OURS_AS_AMPERE
from kernels_py._tools.bench.peers import PEERS
from kernels_py._tools.bench.tables import Table, add_tables, ratio

READ_FLOOR = "read floor"
BEST_PEER = "best 4-bit peer"
COMPARED = ((BEST_PEER, OURS), (OURS, CUBLAS), ("marlin", OURS_AS_AMPERE))


def _lowest(rows: Iterable[Sequence[float | None]]) -> list[float | None]:
    """In each column, of the cells that are no gaps."""
    return [min(filter(None, cells), default=None) for cells in zip(*rows, strict=True)]


def best_peer(table: Table) -> Table:
    """One row, or none if the table has no peer."""
    peers = [row for name, row in table.items() if name in PEERS]
    return {BEST_PEER: _lowest(peers)} if peers else {}


def floor(tables: Sequence[Table], shapes: Sequence[tuple[int, int]], rows: Sequence[int]) -> Table:
    """One row: the sum over shapes of the read floor or, if longer, the arithmetic at the run's best rate."""
    flops = [[2 * m * k * n for m in rows] for k, n in shapes]
    flops_per_us = max(
        count / us
        for table, counts in zip(tables, flops, strict=True)
        for name, times in table.items()
        for count, us in zip(counts, times, strict=True)
        if us and name != READ_FLOOR
    )
    name = f"floor at {flops_per_us / 1e6:.0f} TFLOP/s"

    def of_shape(table: Table, counts: Sequence[int]) -> Table:
        cells = zip(table[READ_FLOOR], counts, strict=True)
        return {name: [read_us and max(read_us, count / flops_per_us) for read_us, count in cells]}

    return add_tables(list(map(of_shape, tables, flops)))


def comparisons(tables: Sequence[Table]) -> Table:
    """Ratios of the summed times, and of the shape where the best peer does best against us."""
    total = add_tables(tables)
    compared = {
        f"{name} / {base}": list(map(ratio, total[name], total[base]))
        for name, base in COMPARED
        if name in total and base in total
    }
    if BEST_PEER in total and len(tables) > 1:
        by_shape = (list(map(ratio, table[BEST_PEER], table[OURS])) for table in tables)
        compared[f"{BEST_PEER} / {OURS}, worst shape"] = _lowest(by_shape)
    return compared
