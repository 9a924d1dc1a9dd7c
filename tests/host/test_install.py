"""The tests run the installed package. From the checkout's root, the source folders would hide it."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernels_py
from kernels_py._build.manifest import BUILT_FOR
from support import ROOT


def test_the_installed_python_is_this_checkouts():
    installed = Path(kernels_py.__file__).parent
    assert installed != ROOT / "kernels_py", "the checkout hides the installed package; use scripts/test"
    for source in (ROOT / "kernels_py").rglob("*.py"):
        assert (installed / source.relative_to(ROOT / "kernels_py")).read_text() == source.read_text(), source
    for source in (ROOT / "modules").glob("*.py"):
        assert Path(importlib.import_module(source.stem).__file__).read_text() == source.read_text(), source


@pytest.mark.parametrize("module", ["awq_ext", "awq_v2_ext", "exl_ext", "exlv2_ext", "awq_ft_ext"])
def test_each_module_imports_before_torch(tmp_path, module):
    script = f"""
import {module}
from kernels_py._runtime.native import extensions
assert all(extension.module or not extension.is_built for extension in extensions.values())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_without_kernels_the_cpu_works_and_cuda_raises(tmp_path, monkeypatch):
    # What a build without a toolkit installs. In the script's folder, it hides the whole one.
    compiled = shutil.ignore_patterns("*.so", "*.pyd", BUILT_FOR)
    shutil.copytree(Path(kernels_py.__file__).parent, tmp_path / "kernels_py", ignore=compiled)
    # Or a machine with a GPU could find kernels in its cache.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import pytest, torch, kernels_py
from unittest import mock

def as_cuda():
    return mock.patch("kernels_py._ops.define._is_for_a_gpu", lambda _: True)

dense = torch.nn.Linear(128, 8, bias=False)
torch.nn.init.constant_(dense.weight, -15 / 16)
x = torch.ones(1, 128).half()
for layout in "gemm", "gemv", "gemv_fast", "gptq", "exl2":
    linear = kernels_py.QuantLinear.from_linear(dense, layout=layout)
    assert linear(x).tolist() == [[pytest.approx(-120, rel=1 / 16 if layout == "exl2" else 0)] * 8]
    with as_cuda(), pytest.raises(RuntimeError, match="cannot run on a GPU: .* holds no compiled kernels"):
        linear(x)

cache, q = kernels_py.KVCache(fp8=True), x.view(1, 2, 64)
cache.append(q[:, :, None], q[:, :, None])
assert torch.equal(cache.attend(q), q)
for call in cache.restore, lambda: cache.attend(q):
    with as_cuda(), pytest.raises(RuntimeError, match="cannot run on a GPU: .* holds no compiled kernels"):
        call()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(kernels_py, "no_such_name")
