import os
import re
import shutil
import subprocess
import sys

import pytest

from kinds import LAYOUTS
from support import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]
SUMMARIES = {
    "memcheck": "SUMMARY: 0 errors",
    "racecheck": "SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH")
@pytest.mark.parametrize("tool", SUMMARIES)
@pytest.mark.parametrize("layout", [kind.layout for kind in LAYOUTS.values()])
def test_sweep_is_clean(layout, tool):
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
        layout,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert re.search(r"[1-9]\d* matmuls matched", result.stdout)
    assert SUMMARIES[tool] in result.stdout
