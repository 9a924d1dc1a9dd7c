import re
import shutil
import subprocess

import pytest

from support import ROOT


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_cluster_size_whose_query_fails_does_not_exist(tmp_path):
    test, native, program = ROOT / "tests/native/device_test.cu", ROOT / "awq_ext", tmp_path / "program"
    wraps = [f"-Xlinker=--wrap={name}" for name in re.findall(r"__wrap_(\w+)", test.read_text())]
    sources = [test, native / "core/device.cu"]
    subprocess.run(
        ["nvcc", "-std=c++17", "-arch=sm_90", f"-I{native}", *wraps, *sources, "-o", program], check=True
    )
    assert subprocess.run([program], capture_output=True, text=True).stdout == "7 7 0 0 0 0 0 0 error 0\n"
