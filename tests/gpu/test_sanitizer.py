import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH")
@pytest.mark.parametrize(
    ("tool", "clean"),
    [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "0 hazards displayed (0 errors, 0 warnings)")],
)
def test_sweep_is_clean(tool, clean):
    sweep = ROOT / "tests" / "gpu" / "sanitizer_sweep.py"
    # Without the caching allocator, each tensor's end is an allocation's end.
    environment = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
    }
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--print-limit=5",
        sys.executable,
        sweep,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "matmuls matched" in result.stdout
    assert f" {clean}" in result.stdout
