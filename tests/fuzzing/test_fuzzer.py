"""A short run of tests/fuzz.py, and its reports."""

import shlex
import subprocess
import sys

import pytest

import fuzz
from fuzzing.failing import Failing
from support import ROOT


@pytest.mark.parametrize("is_invalid", [False, True], ids=["valid", "invalid"])
@pytest.mark.parametrize("first", [0, 100, 200])
def test_a_short_run(device, is_invalid, first):
    run = fuzz.Run(device.type, is_invalid)
    for seed in range(first, first + 100):
        try:
            run.check(seed)
        except BaseException:
            run.report(seed)
            raise


def test_a_wrong_value_a_crash_and_a_hang_each_print_a_line_that_replays_its_seed(capfd):
    assert fuzz.fuzz(Failing("cpu", True), range(10), jobs=2).total() < 10
    lines = [line.removeprefix("FAILED: ") for line in capfd.readouterr().out.splitlines()]
    assert sorted(lines) == [
        f"python tests/fuzz.py --device cpu --first {n} --count 1 --invalid" for n in (3, 6, 7)
    ]
    command = [sys.executable, *shlex.split(min(lines))[1:]]
    replay = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=True)
    assert replay.stdout == f"{fuzz.Run('cpu', True).check(3)}: 1\n1 of 1 passed\n"
