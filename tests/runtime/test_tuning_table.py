import csv
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernels_py._build.manifest import LAYOUTS
from kernels_py._runtime.tuning import table
from kernels_py._runtime.tuning.table import Layer, Row, Target
from kernels_py._tools.tune.saving import save
from support import ROOT

SAMPLE = ROOT / "tests/data/tuning-format-1.csv"  # never regenerate it: users' files look like this
TEXT = SAMPLE.read_text()
EXAMPLE = Target("Example GPU", "cuda13.0-1234567890e12345")
ROWS = [
    Row(
        EXAMPLE,
        Layer("gemm", "float16", "float16", bits=4, experts=0, group_size=128, k=4096, n=6144),
        16,
        "wgmma, tiles of 16 x 256, K split 4 ways through clusters of 4",
        {"default_us": "9.10", "tuned_us": "8.25"},
    ),
    Row(
        EXAMPLE,
        Layer("exl2", "bfloat16", "float16", bits=5, experts=0, group_size=32, k=4224, n=4096),
        1,
        "wgmma, tiles of 8 x 256",
        {"default_us": "12.01", "tuned_us": "12.01"},
    ),
    Row(
        Target("Another GPU 24GB", "cuda12.8-0012345678901234"),
        Layer("gemm", "bfloat16", "bfloat16", bits=4, experts=8, group_size=64, k=14336, n=4096),
        256,
        "mma, tiles of 64 x 128",
        {"default_us": "1250.50", "tuned_us": "1100.00"},
    ),
]


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path / "tuning.csv"))


def resave(path, change=lambda cells: cells, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(map(change, csv.reader(TEXT.splitlines())))


def test_a_file_of_format_1_opens():
    assert table.read(SAMPLE) == ROWS


def test_what_is_written_is_format_1(tmp_path):
    path = tmp_path / "new folder" / "tuning.csv"
    for row in ROWS:
        save(path, row)
    assert path.read_text() == TEXT


@pytest.mark.parametrize(
    "how",
    [
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"lineterminator": "\r"},
        {"lineterminator": "\n\n,,,\n"},
        {"quoting": csv.QUOTE_ALL},
        {"delimiter": ";"},
        {"delimiter": "\t"},
        {"change": lambda cells: [*cells, "", ""]},
        {"change": lambda cells: ["", *cells[::-1]]},
        {"change": lambda cells: [cell.replace(" ", "\N{NO-BREAK SPACE}") for cell in cells]},
        {"change": lambda cells: [f" {cell} " for cell in cells]},
        {"change": lambda cells: [cell + ".00" * cell.isdigit() for cell in cells]},
        {"change": lambda cells: [cell.upper() if cell in table.COLUMNS else cell for cell in cells]},
    ],
)
def test_a_spreadsheets_copy_reads_the_same(path, how):
    resave(path, **how)
    assert table.read(path) == ROWS


def test_restyled_times_and_added_columns_survive_a_rewrite(path):
    restyled = {"9.10": "09. Okt", "8.25": "8,25"}
    resave(path, lambda cells: [*(restyled.get(c, c) for c in cells), f"naïve {cells[11]}"], delimiter=";")
    save(path, ROWS[0]._replace(m=2))
    first, *_, added = table.read(path)
    assert first == ROWS[0]._replace(
        notes={"default_us": "09. Okt", "tuned_us": "8,25", "naïve m": "naïve 16"}
    )
    assert added.notes == {**ROWS[0].notes, "naïve m": ""}


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (",4224,", ",4.224,", 3, "k: expected a whole number from 1 up, in plain digits, got '4.224'"),
        (",4224,", ",4.000,", 3, "k: expected a whole number"),
        (",16,", ",0,", 2, "m: expected a whole number from 1 up"),
        (",exl2,", ",exl3,", 3, f"layout: expected {' or '.join(LAYOUTS)}, got 'exl3'"),
        (",exl2,bfloat16,", ",exl2,", 3, "scale_dtype: expected float16 or bfloat16, got '5'"),
        ("Another GPU 24GB", "", 4, "gpu: expected a value"),
        (",8.25", ",8,25", 2, "'25' is in a column that has no name"),
        (' 128",1250.50,1100.00\n', "", 4, "unexpected end of data"),
        (',256,"mma, tiles of 64 x 128",1250.50,1100.00\n', ",25", 4, "plan: expected a value"),
        ('of 4",', "of 4,", 2, "expected after"),
        ("Another", "\udcff", 4, "not UTF-8 text"),
        (",plan,", ",solution,", 2, "the header has no column called plan"),
        (",k,", ",n,", 1, "two columns are called n"),
        (TEXT.splitlines()[0], "", 2, "expected a header with the columns format, gpu"),
        (
            TEXT,
            "format,other\n2,x\n",
            2,
            "format 2 is newer than the format 1 that this autoawq-kernels reads",
        ),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_its_line_and_left_alone(path, old, new, line, cause):
    damaged = TEXT.replace(old, new).encode(errors="surrogateescape")
    path.write_bytes(damaged)
    for use in table.read, lambda path: save(path, ROWS[0]):
        with pytest.raises(ValueError, match=f"{re.escape(str(path))}, line {line}: .*{re.escape(cause)}"):
            use(path)
    assert path.read_bytes() == damaged


def test_a_missing_or_empty_file_has_no_rows(tmp_path):
    assert table.read(tmp_path / "tuning.csv") == []
    (tmp_path / "tuning.csv").touch()
    assert table.read(tmp_path / "tuning.csv") == []


def test_saving_replaces_only_the_same_problem_on_the_same_target(path):
    elsewhere, again = ROWS[0]._replace(target=EXAMPLE._replace(build="other")), ROWS[0]._replace(plan="simt")
    save(path, elsewhere)
    save(path, again)
    assert table.read(path) == [*ROWS[1:], elsewhere, again]


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(path, ROWS[0]._replace(m=2))
    assert path.read_text() == TEXT
    assert not list(path.parent.glob("*.new"))


def test_tuners_that_save_at_once_lose_nothing(tmp_path):
    path, sizes = tmp_path / "tuning.csv", range(1, 17)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda m: save(path, ROWS[0]._replace(m=m)), sizes))
    assert sorted(row.m for row in table.read(path)) == list(sizes)


def test_saving_keeps_a_link_and_the_files_mode(path):
    link = path.with_name("link.csv")
    link.symlink_to(path)
    path.chmod(0o640)
    save(link, ROWS[0]._replace(m=2))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(table.read(path))) == (True, 0o640, 4)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is not a regular file"):
        save(tmp_path / "pipe", ROWS[0])


def test_the_variable_comes_before_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.setenv("AWQ_KERNELS_TUNING_TABLE", "mine.csv")
    assert table.location() == tmp_path / "mine.csv"
    monkeypatch.delenv("AWQ_KERNELS_TUNING_TABLE")
    assert table.location() == Path("/cache/autoawq-kernels/tuning.csv")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert table.location() == Path("/home/someone/.cache/autoawq-kernels/tuning.csv")
