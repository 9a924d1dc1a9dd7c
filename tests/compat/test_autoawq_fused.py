"""AutoAWQ 0.2.6's fused models, unmodified, over these modules. autoawq_fused_run.py does the running."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from support import FP16, ROOT, UNIT_ROUNDOFF

PACKAGES = os.environ.get("AWQ_KERNELS_TEST_AUTOAWQ")
pytestmark = pytest.mark.skipif(
    not PACKAGES, reason="AWQ_KERNELS_TEST_AUTOAWQ names no folder with autoawq 0.2.6 and transformers 4.46.3"
)

STEPS = 24  # the prompt, and then one for each new token but the last
MOE_CALLS = {"topk_softmax": 1, "moe_alig_block_size": 1, "grouped_gemm_forward": 2, "silu_and_mul": 1}
CALLS_OF_A_STEP = {
    "llama": {"layernorm_forward_cuda": 4, "gemm_forward_cuda": 10},
    "mixtral": {"layernorm_forward_cuda": 3, "gemm_forward_cuda": 2, **MOE_CALLS},
}
LAYERS = {"llama": 2, "mixtral": 1}
NEAR_TIE = 0.02  # the router's logits are of size 1, and float16 moves them by about 0.001
each_model = pytest.mark.parametrize("model", LAYERS)


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    @functools.cache
    def run(device):
        folder = tmp_path_factory.mktemp("autoawq")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([os.path.abspath(PACKAGES), str(ROOT / "tests"), *sys.path]),
            "HF_HOME": str(folder),  # an old transformers would migrate the user's cache
            "HF_HUB_OFFLINE": "1",
            "USE_TORCH": "1",
            "USE_FLAX": "0",
        }
        command = [sys.executable, ROOT / "tests" / "compat" / "autoawq_fused_run.py", device, folder]
        return folder, subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    return run


@pytest.fixture
def results(run_once, device):
    folder, process = run_once("cuda:0" if device.type == "cuda" else "cpu")
    assert process.returncode == 0, process.stderr[-3000:]
    results = torch.load(folder / "results.pt")
    assert results["versions"] == ("0.2.6", "4.46.3")
    return results


def worst_error(run, got, expected):
    """The largest relative error of a token, among those whose choice of experts rounding cannot change."""
    errors = (run[got].double() - run[expected].double()).norm(dim=-1) / run[expected].double().norm(dim=-1)
    if "router" in run:
        _, second, third = run["router"].topk(3).values.unbind(-1)
        is_clear = second - third > NEAR_TIE
        assert is_clear.float().mean() > 0.75
        errors = errors[is_clear]
    return float(errors.max())


def allowed_error(run):
    """Rounding grows through a model by no simple rule, so transformers' own float16 is the measure."""
    return 2 * worst_error(run, "dense fp16", "dense")


@each_model
def test_generation_reaches_these_modules(results, device, model):
    """AutoAWQ has fallbacks that would also be right."""
    expected = {name: STEPS * count for name, count in CALLS_OF_A_STEP[model].items()}
    expected["single_query_attention"] = (STEPS - 1) * LAYERS[model]
    assert results[model]["calls"] == {(name, device.type): count for name, count in expected.items()}


@each_model
@pytest.mark.parametrize(
    ("got", "expected"), [("fused", "unfused"), ("fused", "dense"), ("unfused", "dense")]
)
def test_logits_agree_at_every_generated_token(results, model, got, expected):
    run = results[model]
    assert run[got].shape == (2, STEPS, 256)
    assert worst_error(run, got, expected) <= allowed_error(run) < 0.01


@pytest.mark.parametrize("fault", ["is_neox", "rope_theta"])
def test_a_wrong_rotary_embedding_would_not_agree(results, fault):
    run = results["llama"]
    assert worst_error(run["faults"][fault], "fused", "dense") > 5 * allowed_error(run)


@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_the_fused_moe_block_agrees_with_a_dense_one(results, device, tokens):
    run = results["mixtral"]["blocks"][tokens]
    assert run["calls"] == {(name, device.type): count for name, count in MOE_CALLS.items()}
    assert (run["fused"].shape, run["fused"].dtype) == (run["dense"].shape, FP16)
    # The router's logits, two layers' weights, the gate, the value, their product, each slot and the sum.
    assert worst_error(run, "fused", "dense") <= 8 * UNIT_ROUNDOFF[FP16]
