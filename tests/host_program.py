"""Runs the parts of the native code that are plain C++."""

import shutil
import subprocess

import pytest

from support import ROOT

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def run_program(tmp_path, test, *sources, given=b""):
    native, program = ROOT / "awq_ext", tmp_path / "program"
    files = [ROOT / "tests" / "native" / test, *(native / source for source in sources)]
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-D_GLIBCXX_ASSERTIONS", f"-I{native}"]
    subprocess.run(["c++", *flags, *files, "-o", program], check=True)
    result = subprocess.run([program], input=given, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stdout
    return result.stdout
