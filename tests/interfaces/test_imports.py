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


def test_the_command_needs_no_extra_until_it_loads_a_model(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys("transformers regex safetensors huggingface_hub numpy matplotlib".split()))
from kernels_py._cli import main
print([main(command.split()) for command in ("info --device cpu", "generate", "convert a b")])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.endswith("[0, 1, 1]\n"), result.stderr
    assert result.stderr.count("needs transformers: pip install") == 2
