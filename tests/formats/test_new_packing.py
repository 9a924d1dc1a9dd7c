import os
import subprocess
import sys

from support import ROOT


def test_a_new_packing_takes_one_module_and_one_row(tmp_path):
    # The script runs pytest too, which must not take itself for one of this run's workers.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, ROOT / "tests" / "formats" / "toy_packing_run.py", tmp_path]
    result = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
