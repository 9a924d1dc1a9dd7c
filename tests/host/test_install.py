"""The tests run the installed package. From the checkout's root, the source folders would hide it."""

import inspect
import subprocess
import sys
from pathlib import Path

import awq_ext
import kernels_py
from support import ROOT


def test_the_installed_python_is_this_checkouts():
    installed = Path(kernels_py.__file__).parent
    assert installed != ROOT / "kernels_py", "the checkout hides the installed package; use scripts/test"
    for source in (ROOT / "kernels_py").rglob("*.py"):
        assert (installed / source.relative_to(ROOT / "kernels_py")).read_text() == source.read_text(), source
    assert Path(awq_ext.__file__).read_text() == (ROOT / "modules" / "awq_ext.py").read_text()


def test_awq_ext_imports_before_torch(tmp_path):
    script = (
        "import awq_ext; from kernels_py._native import extension as e; assert e.module or not e.is_built"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_without_kernels_the_cpu_works_and_cuda_raises(tmp_path):
    script = """
import sys
sys.modules["kernels_py._awq_ext"] = None
import pytest, torch, awq_ext, kernels_py
packed = kernels_py.pack(torch.full((32, 8), 3), torch.ones(1, 8).half(), torch.ones(1, 8).int())
x = torch.ones(1, 32).half()
assert awq_ext.gemm_forward_cuda(x, *packed, 8).tolist() == [[64] * 8]
as_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
with pytest.raises(RuntimeError, match="cannot run on a GPU: .* holds no compiled kernels"):
    torch.ops.awq_kernels.awq_gemm.default.redispatch(as_cuda, x, *packed)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_old_packages_signatures():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        assert all(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in parameters)
        return " ".join(p.name for p in parameters)

    assert {name: positional(getattr(awq_ext, name)) for name in awq_ext.__all__} == {
        "gemm_forward_cuda": "x qweight scales qzeros split_k_iters",
        "dequantize_weights_cuda": "qweight scales qzeros split_k_iters thx thy dbg",
    }


def test_public_names():
    assert kernels_py.__all__ == ["QuantLinear", "force_main_loop", "pack", "quantize", "unpack"]
    assert all(callable(getattr(kernels_py, name)) for name in kernels_py.__all__)
    assert not hasattr(kernels_py, "no_such_name")
