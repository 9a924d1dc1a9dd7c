"""Adds to the tuning table. A reader sees the old file or the new one, and tuners take turns."""

import csv
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from kernels_py._runtime.tuning import table
from kernels_py._runtime.tuning.table import Row


def save(path: Path, row: Row) -> None:
    """Replaces any row for the same GPU, build and problem, and keeps the rest."""
    path = path.resolve()  # or a link would be replaced, and not the file behind it
    if path.exists() and not path.is_file():
        raise ValueError(f"the tuning table {path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        others = [
            old
            for old in table.read(path)
            if (old.target, old.layer, old.m) != (row.target, row.layer, row.m)
        ]
        draft = Path(f"{path}.new")
        try:
            _write(draft, [*others, row])
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _write(path: Path, rows: Sequence[Row]) -> None:
    notes = list(dict.fromkeys(name for row in rows for name in row.notes))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*table.COLUMNS, *notes])
        writer.writerows(
            [table.FORMAT, *row.target, *row.layer, row.m, row.plan, *map(row.notes.get, notes)]
            for row in rows
        )
        file.flush()
        os.fsync(file.fileno())
