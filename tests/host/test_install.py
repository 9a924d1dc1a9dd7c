"""The tests run the installed package. From the checkout's root, the source folders would hide it."""

import importlib
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import awq_ft_ext
import kernels_py
from kernels_py._build.manifest import BUILT_FOR
from support import ROOT, signature_of

SIGNATURES = {
    "awq_ext": {
        "gemm_forward_cuda": "x qweight scales qzeros split_k_iters",
        "dequantize_weights_cuda": "qweight scales qzeros split_k_iters thx thy dbg",
        "gemv_forward_cuda": "x qweight scales qzeros group_size",
        "gemmv2_forward_cuda": "x qweight scales qzeros group_size split_k_iters",
        "layernorm_forward_cuda": "x weight out eps",
        "rotary_embedding_neox": "positions query key head_size cos_sin_cache",
        "silu_and_mul": "out x",
        "topk_softmax": "topk_weights topk_ids token_expert_indices gating_output",
        "moe_alig_block_size": "topk_ids num_experts block_size sorted_token_ids expert_ids "
        "num_tokens_post_pad",
        "grouped_gemm_forward": "x qweight scales qzeros topk_weights sorted_token_ids expert_ids "
        "num_tokens_post_padded mul_weights split_k_iters",
    },
    "awq_v2_ext": {
        "gemv_forward_cuda_decode": "x qweight scales qzeros m n k group_size",
        "gemm_forward_cuda_prefill": "x qweight scales qzeros",
    },
    "exl_ext": {
        "make_q4": "qweight qzeros scales g_idx device",
        "q4_matmul": "x handle out",
        "set_tuning_params": "matmul_recons_thd matmul_fused_remap matmul_no_half2",
        "prepare_buffers": "device temp_state temp_dq",
        "cleanup_buffers_cuda": "",
        "cleanup": "",
    },
    "exlv2_ext": {
        "make_q_matrix": "q_weight q_perm q_invperm q_scale q_scale_max q_groups "
        "gptq_qzeros gptq_scales gptq_g_idx temp_dq",
        "gemm_half_q_half": "a handle c force_cuda",
    },
}


def test_the_installed_python_is_this_checkouts():
    installed = Path(kernels_py.__file__).parent
    assert installed != ROOT / "kernels_py", "the checkout hides the installed package; use scripts/test"
    for source in (ROOT / "kernels_py").rglob("*.py"):
        assert (installed / source.relative_to(ROOT / "kernels_py")).read_text() == source.read_text(), source
    for source in (ROOT / "modules").glob("*.py"):
        assert Path(importlib.import_module(source.stem).__file__).read_text() == source.read_text(), source


@pytest.mark.parametrize("module", [*SIGNATURES, "awq_ft_ext"])
def test_each_module_imports_before_torch(tmp_path, module):
    script = f"""
import {module}
from kernels_py._native import extensions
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


@pytest.mark.parametrize("module_name", SIGNATURES)
def test_the_old_packages_signatures(module_name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        assert all(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in parameters)
        return " ".join(p.name for p in parameters)

    module = importlib.import_module(module_name)
    assert {name: positional(getattr(module, name)) for name in module.__all__} == SIGNATURES[module_name]


def test_the_signatures_of_attention():
    assert awq_ft_ext.__all__ == ["single_query_attention"]
    assert signature_of(awq_ft_ext.single_query_attention) == (
        "(q, k, v, k_cache, v_cache, length_per_sample_, alibi_slopes_, timestep, "
        "rotary_embedding_dim=0, rotary_base=10000.0, neox_rotary_style=True)"
    )
    options, cache = "*, lengths=None, alibi_slopes=None, scale=None", kernels_py.KVCache()
    assert signature_of(kernels_py.decode_attention) == f"(q, keys, values, {options})"
    assert signature_of(kernels_py.KVCache) == "(*, fp8=False, capacity=0)"
    methods = [signature_of(method) for method in (cache.append, cache.restore, cache.attend)]
    assert methods == ["(keys, values)", "(dtype=None)", f"(q, {options})"]
    members = " ".join(name for name in dir(cache) if not name.startswith("_"))
    assert members == "append attend capacity keys length restore values"


def test_the_signatures_of_solutions():
    assert signature_of(kernels_py.find_solutions) == "(function, /, *args, **kwargs)"
    assert signature_of(kernels_py.force_solution) == "(index)"


def test_the_signatures_of_models():
    assert signature_of(kernels_py.load_model) == (
        "(name_or_folder, *, device=None, dtype=None, device_map=None, tensor_parallel=False, "
        "revision=None, trust_remote_code=False)"
    )
    assert signature_of(kernels_py.patch_transformers) == "()"
    assert signature_of(kernels_py.cuda_graphs) == "(model)"
    assert signature_of(kernels_py.FP8Cache) == "(config, max_cache_len=None)"
    assert signature_of(kernels_py.ColumnParallelLinear) == "(layer, group=None, *, gather_output=False)"
    assert signature_of(kernels_py.RowParallelLinear) == "(layer, group=None)"


def test_public_names():
    assert " ".join(kernels_py.__all__) == (
        "ColumnParallelLinear FP8Cache KVCache QuantLinear RowParallelLinear convert cuda_graphs "
        "decode_attention find_solutions force_main_loop force_solution load_model pack pack_exl2 "
        "patch_transformers quantize unpack"
    )
    assert all(callable(getattr(kernels_py, name)) for name in kernels_py.__all__)
    assert not hasattr(kernels_py, "no_such_name")
