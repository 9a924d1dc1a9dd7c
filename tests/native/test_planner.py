import shutil
import subprocess

import pytest

from support import ROOT


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_plans_respect_every_cards_limits(tmp_path):
    matmul, program = ROOT / "awq_ext" / "matmul", tmp_path / "plan_test"
    sources = [ROOT / "tests" / "native" / "plan_test.cpp", matmul / "plan.cpp", matmul / "cost.cpp"]
    flags = ["-std=c++17", "-Wall", "-Werror", "-D_GLIBCXX_ASSERTIONS", f"-I{matmul.parent}"]
    subprocess.run(["c++", *flags, *sources, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout
    planned, refusal = result.stdout.splitlines()
    assert planned == "10976 problems planned"
    assert refusal.startswith(
        "awq_v2_ext needs a GPU of compute capability 8.0 or later, and this one has 7.5."
    )
