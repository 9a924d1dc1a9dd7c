"""vLLM follows a checkpoint that declares FP8 activations, and keeps 16 bits where they cannot run."""

from types import SimpleNamespace

import pytest
import torch

from checkpoints import compressed, edit_config, make_pair, some_tokens
from fp8_calls import WHERE_FASTER, force_fp8, has_fp8, skip_without_fp8
from kernels_py import load_model
from other_formats import WEIGHT_ONLY_KINDS
from serving.test_engine import run_engines
from support import BF16, relative_error
from vllm_runs import ON_A_GPU, OURS, assert_is_twin, each_vllm, job, quantized_methods, run_models

LINEAR = {"AwqKernelsLinearMethod"}
BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True}
AS_HOPPER = {"PRETEND_HOPPER": "1"}  # on a CPU
OTHERS = {
    "int8": {"type": "int"},
    "static": {"strategy": "tensor", "dynamic": False},
    "by group": {"strategy": "group", "group_size": 128},
}


def declaring(config, **changes):
    inputs = {"input_activations": BY_TOKEN | changes}
    return config | {"config_groups": {name: each | inputs for name, each in config["config_groups"].items()}}


def w4a8(folder, model="llama", inputs=None, **options):
    """As llm-compressor's W4AFP8 scheme has it."""
    pair = make_pair(folder, "compressed_symmetric", model, group_size=lambda _: 128, dtype=BF16, **options)
    config = compressed(symmetric=True, group_size=128)
    edit_config(pair.packed, quantization_config=declaring(config, **inputs or {}))
    return pair


@pytest.fixture(scope="module")
def runs(where, tmp_path_factory):
    torch.manual_seed(0)
    work, fp8 = tmp_path_factory.mktemp("vllm-fp8"), WEIGHT_ONLY_KINDS["fp8-by-channel"]
    pairs = {
        "w4a8": w4a8(work / "w4a8"),
        "experts": w4a8(work / "experts", "mixtral"),
        "w8a8": make_pair(work / "w8a8", fp8._replace(config=declaring(fp8.config)), dtype=BF16),
        "act-order": make_pair(work / "act-order", "compressed_act_order", dtype=BF16),
        **{name: w4a8(work / name, inputs=changes) for name, changes in OTHERS.items()},
    }
    edit_config(pairs["act-order"].packed, quantization_config=declaring(compressed(actorder="group")))

    def of(name, environment=AS_HOPPER, **options):
        return job(pairs[name].packed, dtype="bfloat16", environment=environment, **options)

    jobs = {
        "compiled": of("w4a8", enforce_eager=False),
        **{name: of(name) for name in pairs},
        "as it is": of("w4a8", None),
        "unasked": of("w4a8", None, setting=""),
        "w8a8 unasked": of("w8a8", setting=""),
    }
    results = run_models(*where, work / "run", jobs)
    return SimpleNamespace(pairs=pairs, of=results, device=where[1])


def modes_of(result):
    return {call["activations"] for call in result["matmuls"]}


@pytest.mark.parametrize("name", ["w4a8", "w8a8", "act-order"])
def test_a_declared_layer_gets_the_mode(runs, name):
    assert quantized_methods(runs.of[name]) == LINEAR
    assert modes_of(runs.of[name]) == {WHERE_FASTER * has_fp8(runs.device)}
    assert_is_twin(runs.of[name], runs.pairs[name].twin(), BF16)  # with so few rows


def test_fused_matmuls_keep_the_mode(runs):
    result = runs.of["compiled"]
    assert_is_twin(result, runs.pairs["w4a8"].twin(), BF16)
    assert modes_of(result) == {WHERE_FASTER * has_fp8(runs.device)}
    assert (sum(call["gate"] for call in result["matmuls"]), len(result["norms"])) == (2, 4)


def test_it_keeps_16_bits_without_hopper_and_the_compile_cache_knows(runs):
    if runs.device != "cpu":
        pytest.skip("needs a device that can pretend")
    for name in "as it is", "unasked":  # vLLM refuses it here
        assert modes_of(runs.of[name]) == {0}
        assert_is_twin(runs.of[name], runs.pairs["w4a8"].twin(), BF16)
    assert runs.of["as it is"]["digest"] == runs.of["unasked"]["digest"] != runs.of["w4a8"]["digest"]


def test_experts_keep_vllms_fp8_where_it_has_that(runs):
    if runs.device == "cpu":
        assert quantized_methods(runs.of["experts"]) == OURS
        assert_is_twin(runs.of["experts"], runs.pairs["experts"].twin(), BF16)
    elif torch.cuda.get_device_capability() == (9, 0):
        assert OURS & runs.of["experts"]["methods"] == LINEAR


@pytest.mark.parametrize("name", ["w8a8 unasked", *OTHERS])
def test_other_activations_stay_with_vllm(runs, name):
    result = runs.of[name]
    assert OURS.isdisjoint(result["methods"])
    if name == "static":  # which vLLM refuses too
        assert "it has quantized activations" in result["error"]


@pytest.mark.parametrize("engine", each_vllm(ON_A_GPU, marks=[pytest.mark.gpu]))
def test_the_engine_runs_a_long_prompt_in_fp8(engine, tmp_path):
    skip_without_fp8("cuda")
    # So large that each of the four layers gains from FP8.
    shape = {"hidden_size": 4096, "intermediate_size": 4096, "num_attention_heads": 32}
    pair = w4a8(tmp_path, num_hidden_layers=1, **shape)
    options = {"max_num_batched_tokens": 2048, "max_model_len": 2048, "dtype": "bfloat16"}
    prompt = some_tokens(batch=1, length=2000)
    [result] = run_engines(engine[0], tmp_path, {"ours": job(pair.packed, tokens=prompt, **options)}).values()
    assert quantized_methods(result) == LINEAR
    tokens, forced = result["tokens"].cuda(), load_model(pair.packed, device="cuda", activations="fp8")
    assert force_fp8(forced) == 4

    @torch.no_grad()
    def logprobs(model):
        return (
            model(tokens).logits[:, :-1].float().log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0].cpu()
        )

    exact = logprobs(pair.twin("cuda"))
    ours, of_fp8 = (relative_error(each, exact) for each in (result["logprobs"], logprobs(forced)))
    print(f"errors of log-probabilities: {ours:.4f}, and {of_fp8:.4f} with FP8 forced in load_model")
    # Two draws of the same noise, of which bfloat16 alone gives a tenth.
    assert of_fp8 / 2 < ours < 1.5 * of_fp8
