import shutil
import subprocess

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def lines_printed_by(tmp_path, test, *sources):
    native, program = ROOT / "awq_ext", tmp_path / "program"
    files = [ROOT / "tests" / "native" / test, *(native / source for source in sources)]
    flags = ["-std=c++17", "-Wall", "-Werror", "-D_GLIBCXX_ASSERTIONS", f"-I{native}"]
    subprocess.run(["c++", *flags, *files, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout
    return result.stdout.splitlines()


def test_attention_plans_respect_every_cards_limits(tmp_path):
    lines = lines_printed_by(tmp_path, "attention_plan_test.cpp", "attention/plan.cpp")
    assert lines == [f"{7 * 6 * 5 * 6 * 3 * 2 * 2} problems planned"]


def test_matmul_plans_respect_every_cards_limits(tmp_path):
    planned, refusal = lines_printed_by(tmp_path, "plan_test.cpp", "matmul/plan.cpp", "matmul/cost.cpp")
    assert planned == "15680 problems planned"
    assert refusal.startswith(
        "awq_v2_ext needs a GPU of compute capability 8.0 or later, and this one has 7.5."
    )
