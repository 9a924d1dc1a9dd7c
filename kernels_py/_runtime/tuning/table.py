"""Where the tuning table is, and how it is read. docs/reference/tuning.md defines the file."""

import csv
import io
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from kernels_py._base import folders
from kernels_py._base.arguments import FLOAT_DTYPES, name_of, reject
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import Problem

VARIABLE = "AWQ_KERNELS_TUNING_TABLE"
FORMAT = 1
DELIMITERS = ",;\t"  # a spreadsheet picks one by its locale


class Target(NamedTuple):
    """What a measurement holds for."""

    gpu: str
    build: str

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        # Any will tell, and requiring a certain one could compile it.
        loaded = (each for each in extension_of_layout.values() if each.module is not None)
        build = next(loaded, extension_of_layout["gemm"]).require().build_info()
        # In one cell that starts with a word: a spreadsheet would take either part alone for a number.
        toolkit = build["platform"].lower() + build["toolkit"]
        return cls(torch.cuda.get_device_name(device), f"{toolkit}-{build['source_digest']}")


class Layer(NamedTuple):
    """A problem, less its device and M."""

    layout: str
    dtype: str
    scale_dtype: str
    bits: int
    experts: int
    group_size: int
    k: int
    n: int

    @classmethod
    def of(cls, p: Problem) -> "Layer":
        return cls(
            p.layout, name_of(p.dtype), name_of(p.scale_dtype), p.bits, p.experts, p.group_size, p.k, p.n
        )


class Row(NamedTuple):
    target: Target
    layer: Layer
    m: int
    plan: str
    # The times, and any column that a user added. Never parsed, so a spreadsheet may restyle them.
    notes: Mapping[str, str]


COLUMNS = ("format", *Target._fields, *Layer._fields, "m", "plan")


def location() -> Path:
    name = os.environ.get(VARIABLE)
    return folders.absolute(name) if name else folders.cache() / "tuning.csv"


def read(path: Path) -> list[Row]:
    """A file that is missing or empty has no rows."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except FileNotFoundError:
        return []
    except UnicodeDecodeError as error:
        raise _unreadable(path, error.object[: error.start].count(b"\n") + 1, "not UTF-8 text") from None
    delimiter = max(DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    rows, line = [], 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells) and header:
                rows.append(_parse_row(header, cells))
            elif any(cells):
                header = _parse_header(cells)
            line = reader.line_num + 1  # where the next starts: a stray quote takes in later lines
    except (ValueError, csv.Error) as error:
        raise _unreadable(path, line, str(error)) from None
    return rows


def _unreadable(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"the tuning table {path}, line {line}: {cause}")


def _parse_header(cells: Sequence[str]) -> list[str]:
    names = [cell.lower() if cell.lower() in COLUMNS else cell for cell in cells]
    # The other columns are asked of each row, once its format is known to have them.
    if "format" not in names:
        raise ValueError("expected a header with the columns " + ", ".join(COLUMNS))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are called {repeated[0]}")
    return names


def _parse_row(header: Sequence[str], cells: Sequence[str]) -> Row:
    named = {name: cell for name, cell in zip(header, cells, strict=False) if name}

    def text(column: str, choices: Collection[str] = ()) -> str:
        if column not in header:
            raise ValueError(f"the header has no column called {column}")
        cell = " ".join(named.get(column, "").split())  # a pasted space may be of the no-break kind
        if not cell or (choices and cell not in choices):
            reject(column, " or ".join(choices) or "a value", repr(cell))
        return cell

    def number(column: str, least: int = 1) -> int:
        # Three zeros would be thousands in some locales.
        whole = re.fullmatch(r"([0-9]+)([.,]00?)?", text(column))
        if not whole or int(whole[1]) < least:
            reject(column, f"a whole number from {least} up, in plain digits", repr(text(column)))
        return int(whole[1])

    if (version := number("format")) > FORMAT:
        raise ValueError(
            f"format {version} is newer than the format {FORMAT} that this autoawq-kernels reads; "
            f"upgrade it, or set {VARIABLE} to another file"
        )
    if stray := [cell for at, cell in enumerate(cells) if cell and not any(header[at : at + 1])]:
        raise ValueError(f"{stray[0]!r} is in a column that has no name")
    dtypes = [name_of(dtype) for dtype in FLOAT_DTYPES]
    layer = Layer(
        text("layout", extension_of_layout),
        text("dtype", dtypes),
        text("scale_dtype", dtypes),
        number("bits"),
        number("experts", least=0),
        number("group_size"),
        number("k"),
        number("n"),
    )
    notes = {name: cell for name, cell in named.items() if name not in COLUMNS}
    return Row(Target(text("gpu"), text("build")), layer, number("m"), text("plan"), notes)
