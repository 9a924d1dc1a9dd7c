import subprocess
import sys

from interfaces.samples import DATA


def test_reading_a_checkpoints_headers_imports_no_native_code_and_no_transformers(tmp_path):
    script = """
import sys
from kernels_py._checkpoints.checkpoint import open_checkpoint

checkpoint = open_checkpoint(sys.argv[1])
assert checkpoint.scheme and checkpoint.shards.entries
print(*sys.modules)
"""
    folder = min(DATA.rglob("config.json")).parent
    modules = subprocess.check_output([sys.executable, "-c", script, folder], cwd=tmp_path, text=True).split()
    ours = {name.split(".")[1] for name in modules if name.startswith("kernels_py.")}
    assert ours == {"_base", "_build", "_checkpoints", "_formats"}
    assert "transformers" not in modules
