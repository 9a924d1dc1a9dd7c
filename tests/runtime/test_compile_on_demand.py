"""A copy of the installation whose binaries are for another GPU compiles one of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernels_py
from kernels_py._build.manifest import BUILT_FOR

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

SCRIPT = """
import torch, kernels_py
from kernels_py._runtime.native import extensions

assert not torch.cuda.is_initialized()
q, keys, values = torch.randn(2, 4, 64).half(), *torch.randn(2, 2, 4, 99, 64).half()
expected = (q[:, :, None].double() @ keys.double().mT / 8).softmax(-1) @ values.double()
got = kernels_py.decode_attention(q.cuda(), keys.cuda(), values.cuda())
torch.testing.assert_close(got.double().cpu(), expected[:, :, 0], rtol=0, atol=2e-3)
print(extensions["_awq_ft_ext"].module.__file__)
"""


def test_processes_that_start_together_share_one_compile(tmp_path):
    if not shutil.which("nvcc") and not shutil.which("hipcc"):
        pytest.skip("needs a toolkit")
    package = shutil.copytree(Path(kernels_py.__file__).parent, tmp_path / "a site" / "kernels_py")
    (package / BUILT_FOR).write_text(json.dumps(["gfx803"]))
    environ = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "a cache"), "AWQ_KERNELS_COMPILE": ""}

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT], cwd=package.parent, env=environ, text=True, **pipes
        )

    def finish(process):
        out, err = process.communicate(timeout=1200)
        assert process.returncode == 0, err
        assert out.startswith(str(tmp_path / "a cache"))
        return err

    told = "".join([finish(process) for process in [start() for _ in range(3)]])
    assert told.count("autoawq-kernels: compiling awq_ft_ext for") == 1
    assert told.count("autoawq-kernels: waiting for another process") == 2
    assert "autoawq-kernels" not in finish(start())
