"""vLLM's own models, loader and compiler with the plug-in, against dense twins and the writers' logits."""

import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import kernels_py
from checkpoints import (
    GROUP,
    edit_config,
    gptq,
    make_pair,
    random_layer,
    read_tensors,
    token_errors,
    write_tensors,
)
from other_formats import FP8_BY_BLOCKS, NVFP4_WITH_INPUT_SCALES
from other_formats import WEIGHT_ONLY_KINDS as OTHER_TYPES
from support import BF16, FP16, ROOT
from vllm_runs import (
    OURS,
    TOKENS,
    assert_is_twin,
    job,
    quantized_methods,
    run_models,
    write_adapter,
)

LINEAR = {"AwqKernelsLinearMethod"}
TWINS = {  # by make_pair's arguments
    **{
        f"{model}-{kind}": {"kind": kind, "model": model}
        for model in ("qwen2", "qwen3_moe")
        for kind in ("awq", "gptq", "gptq_symmetric", "act_order", "compressed", "compressed_symmetric")
    },
    "llama-gptq_v2": {"kind": "gptq_v2"},
    "llama-compressed_act_order": {"kind": "compressed_act_order"},
    "phi3-fused-in-the-file": {"kind": "act_order", "model": "phi3"},
    "llama-an-order-for-each-part": {"kind": "act_order", "shares_order": False},
    "mixtral-an-order-for-each-part": {"kind": "act_order", "model": "mixtral", "shares_order": False},
    "qwen2_moe-shared-expert": {"kind": "awq", "model": "qwen2_moe"},
    "llama-short-last-group": {"kind": "gptq", "intermediate_size": 272},
    **{f"qwen2-{name}": {"kind": kind, "model": "qwen2"} for name, kind in OTHER_TYPES.items()},
    "llama-act_order-8-for-each-part": {"kind": OTHER_TYPES["act_order-8"], "shares_order": False},
    "llama-fp8-by-blocks": {"kind": FP8_BY_BLOCKS, "head_dim": 64},
    "llama-nvfp4-with-input-scales": {"kind": NVFP4_WITH_INPUT_SCALES},
    "phi3-nvfp4-fused-in-the-file": {"kind": OTHER_TYPES["nvfp4"], "model": "phi3"},
    **{
        f"mixtral-{name}": {"kind": OTHER_TYPES[name], "model": "mixtral"}
        for name in ("gptq-3", "gptq-8", "act_order-8")
    },
    "llama-bf16": {"kind": "awq", "dtype": BF16},
    "mixtral-bf16": {"kind": "compressed", "model": "mixtral", "dtype": BF16},
}
COMPILED = {
    "llama-awq": 1,
    "gemma-gptq": 2,
    "qwen2-act_order": 0,
    "llama-nvfp4": 1,
}  # with the gate that is fused
WRITERS = Path(os.environ.get("AWQ_KERNELS_TEST_CHECKPOINTS", ROOT.parent / "shared" / "checkpoints"))
WRITTEN = [
    *("gm-4bit-actorder-fp16", "gm-4bit-asym", "gm-4bit-asym-zero0", "gm-4bit-asym-zero0-v2", "gm-4bit-sym"),
    *("gm-awq", "ar-awq-sym", "ar-gptq-sym", "old-ar-gptq-qwen3moe", "quark-awq-signed"),
    *("ct-w4a16-gptq", "ct-qwen3moe-asym", "old-ct-actorder-group", "gm-mixed-4-8"),
    *("gm-3bit", "gm-8bit", "ct-w8a16", "ct-mxfp4a16", "ct-nvfp4a16"),
]
needs_the_writers = pytest.mark.skipif(
    not WRITERS.is_dir(), reason="needs the quantizers' checkpoints in AWQ_KERNELS_TEST_CHECKPOINTS"
)


def with_group_size_by_rule(folder):
    """vLLM itself tries the pattern only on its own name for the joined layers."""
    pair = make_pair(folder, "gptq", group_size=lambda name: 64 if "self_attn" in name else GROUP)
    edit_config(pair.packed, quantization_config=gptq(dynamic={r"+:.*\.[qkvo]_proj": {"group_size": 64}}))
    return pair


def with_blank_zero_points(folder):
    pair = make_pair(folder, "gptq_symmetric")
    tensors = read_tensors(pair.packed)
    write_tensors(pair.packed, {key: t * 0 if key.endswith("qzeros") else t for key, t in tensors.items()})
    return pair


def with_packed_head(folder):
    pair = make_pair(folder, "act_order", vocab_size=128)  # vLLM cannot pad a packed head
    tensors, weights = random_layer("act_order", 128, 128, GROUP, FP16, torch.randperm(128))
    packed = {key: t for key, t in read_tensors(pair.packed).items() if key != "lm_head.weight"}
    write_tensors(pair.packed, packed | {f"lm_head.{name}": t for name, t in tensors.items()})
    write_tensors(pair.dense, read_tensors(pair.dense) | {"lm_head.weight": weights.T.float()})
    edit_config(pair.packed, quantization_config=gptq(desc_act=True, lm_head=True))
    return pair


EDITED = {each.__name__: each for each in (with_group_size_by_rule, with_blank_zero_points, with_packed_head)}


def with_expert_biases(folder):
    """Mixtral declares none, so the twin's experts get a forward method that has them."""
    pair = make_pair(folder, "gptq", "mixtral")
    tensors, dense, twin = read_tensors(pair.packed), read_tensors(pair.dense), pair.twin()
    stem = "model.layers.0.block_sparse_moe.experts"
    tensors |= {f"{stem}.{e}.w{w}.bias": torch.randn(128).half() for e in range(4) for w in (1, 2, 3)}
    write_tensors(pair.packed, tensors)

    def linear(x, expert, number):
        name = f"{stem}.{expert}.w{number}"
        return x @ dense[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def forward(x, chosen, shares):
        every = [linear(torch.nn.functional.silu(linear(x, e, 1)) * linear(x, e, 3), e, 2) for e in range(4)]
        return (torch.stack(every, 1).take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)

    twin.model.layers[0].mlp.experts.forward = forward
    return SimpleNamespace(packed=pair.packed, twin=lambda: twin)


def mislabelled(folder, kind, config):
    pair = make_pair(folder, kind)
    edit_config(pair.packed, quantization_config=config)
    return pair.packed


def without_g_idx(folder):
    pair = make_pair(folder, "act_order")
    write_tensors(
        pair.packed, {key: t for key, t in read_tensors(pair.packed).items() if "k_proj.g_idx" not in key}
    )
    return pair.packed


@pytest.fixture(scope="module")
def runs(where, tmp_path_factory):
    """One process runs them all, since vLLM takes far longer to import than these models take to load."""
    torch.manual_seed(0)
    work = tmp_path_factory.mktemp("vllm")
    pairs = {name: make_pair(work / name, **options) for name, options in TWINS.items()}
    pairs |= {name: make(work / name) for name, make in EDITED.items()}
    jobs = {
        name: job(pair.packed, dtype="bfloat16" if "bf16" in name else "float16")
        for name, pair in pairs.items()
    }
    for name in COMPILED:
        model, kind = name.split("-")
        pairs[f"compiled {name}"] = pair = make_pair(
            work / f"compiled-{name}", OTHER_TYPES.get(kind, kind), model, head_dim=32
        )
        jobs[f"compiled {name}"] = job(pair.packed, enforce_eager=False)
    awq, act_order = pairs["qwen2-awq"], pairs["qwen2-act_order"]
    pairs["other"] = make_pair(work / "other", "act_order", "qwen2")
    write_adapter(act_order, work / "adapter")
    five_bits = gptq(desc_act=True, dynamic={r"+:.*\.down_proj": {"bits": 5}})
    pairs["partly vLLM's"] = partly = make_pair(work / "partly", "gptq_symmetric")
    with_a_setting_that_vllm_ignores = gptq(sym=True, dynamic={r"+:.*\.down_proj": {"act_bits": 8}})
    edit_config(partly.packed, quantization_config=with_a_setting_that_vllm_ignores)
    pairs["biases"] = with_expert_biases(work / "biases")
    pairs["gelu"] = make_pair(work / "gelu", "awq", "mixtral", hidden_act="gelu")
    pairs["gelu_tanh"] = make_pair(work / "gelu_tanh", "awq", "mixtral", hidden_act="gelu_pytorch_tanh")
    jobs |= {
        "gelu_tanh": job(pairs["gelu_tanh"].packed, environment={"EXPERTS_ACTIVATION": "gelu_tanh"}),
        "biases": job(pairs["biases"].packed),
        "gelu": job(pairs["gelu"].packed, environment={"EXPERTS_ACTIVATION": "gelu"}),
        "adapter": job(act_order.packed, adapter=work / "adapter", enable_lora=True),
        "reload": job(act_order.packed, reload=pairs["other"].packed),
        "dummy": job(act_order.packed, load_format="dummy"),
        "dummy nvfp4": job(pairs["qwen2-nvfp4"].packed, load_format="dummy"),
        "dummy experts": job(pairs["qwen3_moe-gptq_symmetric"].packed, load_format="dummy"),
        "unasked, refused": job(act_order.packed, setting=""),
        "unasked": job(awq.packed, setting=""),
        "own backend": job(awq.packed, linear_backend="marlin"),
        "offloaded": job(awq.packed, cpu_offload_gb=1),
        "dense": job(awq.dense),
        "not symmetric": job(mislabelled(work / "not-symmetric", "gptq", gptq(sym=True))),
        "partly vLLM's": job(partly.packed),
        "no g_idx": job(without_g_idx(work / "no-g_idx")),
        "nobody's": job(mislabelled(work / "nobodys", "act_order", five_bits)),
        "experts with LoRA": job(pairs["qwen3_moe-gptq"].packed, enable_lora=True),
    }
    if WRITERS.is_dir():
        for name in WRITTEN:
            tokens = load_file(WRITERS / name / "expected.safetensors")["input_ids"][0]
            # vLLM would read the expected logits as weights.
            shutil.copytree(WRITERS / name, work / name, ignore=shutil.ignore_patterns("expected.*"))
            (work / name).chmod(0o755)
            jobs[name] = job(work / name, tokens=tokens)
    return SimpleNamespace(work=work, pairs=pairs, device=where[1], of=run_models(*where, work / "run", jobs))


@pytest.mark.parametrize("name", [*TWINS, *EDITED])
def test_a_model_is_its_dense_twin(runs, name):
    assert quantized_methods(runs.of[name]) == (OURS if re.search("moe|mixtral", name) else LINEAR)
    assert_is_twin(runs.of[name], runs.pairs[name].twin(), BF16 if "bf16" in name else FP16)


@needs_the_writers
@pytest.mark.parametrize("name", WRITTEN)
def test_a_quantizers_file_gives_its_logits_and_load_models(runs, name):
    assert quantized_methods(runs.of[name]) <= OURS
    expected = load_file(WRITERS / name / "expected.safetensors")
    with torch.no_grad():
        ours = kernels_py.load_model(WRITERS / name, device="cpu", dtype=FP16)(
            expected["input_ids"][:1]
        ).logits
    for wanted in expected["logits"][0], ours[0].float():
        assert token_errors(runs.of[name]["logits"], wanted).quantile(0.75 if "moe" in name else 1.0) <= 0.006


@pytest.mark.parametrize(
    "name", ["qwen2-awq", "qwen2-act_order", "qwen3_moe-gptq", "qwen3_moe-compressed", "qwen2-mxfp4"]
)
def test_the_weights_are_held_once(runs, name):
    stored = sum(tensor.nbytes for tensor in read_tensors(runs.pairs[name].packed).values())
    assert 0.9 * stored < runs.of[name]["bytes"] < 1.1 * stored


@pytest.mark.parametrize(("name", "gate"), COMPILED.items())
def test_a_compiled_model_fuses_what_it_can(runs, where, name, gate):
    result = runs.of[f"compiled {name}"]
    assert_is_twin(result, runs.pairs[f"compiled {name}"].twin())
    matmuls = result["matmuls"]
    assert [call["gate"] for call in matmuls if call["gate"]] == ([gate] * 2 if gate else [])
    if name.startswith("llama"):  # vLLM's own Gemma adds within a norm of another kind
        # Later releases take their Llama from transformers, whose angles come from no table.
        assert result["rotations"] == 2 * any(where[0].glob("vllm-0.26.*"))
        assert [(each["terms"], each["gives_sum"]) for each in result["norms"]] == [
            (2, False),
            (3, True),
            (2, False),
            (3, False),
        ]


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_experts_may_have_another_activation(runs, name):
    assert_is_twin(runs.of[name], runs.pairs[name].twin())


def test_undeclared_biases_of_experts_count_where_vllm_reads_them(runs, where):
    if any(where[0].glob("vllm-0.26.*")):
        assert "w13_bias" in runs.of["biases"]["error"]  # as without the plug-in
    else:
        assert_is_twin(runs.of["biases"], runs.pairs["biases"].twin())


def test_vllms_lora_adds_to_a_packed_layer(runs):
    import peft

    base = runs.pairs["qwen2-act_order"].twin()
    with torch.no_grad():
        assert token_errors(runs.of["adapter"]["logits"], base(TOKENS[None]).logits[0]).min() > 0.1
    assert_is_twin(runs.of["adapter"], peft.PeftModel.from_pretrained(base, runs.work / "adapter"))


def test_vllm_can_reload_other_weights(runs):
    assert_is_twin(runs.of["reload"], runs.pairs["other"].twin())


@pytest.mark.parametrize("name", ["dummy", "dummy nvfp4", "dummy experts"])
def test_dummy_weights_run(runs, name):
    assert quantized_methods(runs.of[name]) <= OURS
    assert runs.of[name]["logits"].isfinite().all()


def test_it_serves_what_vllm_refuses_unasked(runs):
    assert_is_twin(runs.of["unasked, refused"], runs.pairs["qwen2-act_order"].twin())


def test_it_leads_unasked_only_on_an_h100(runs):
    leads = runs.device == "cuda" and "H100" in torch.cuda.get_device_name()
    assert OURS.isdisjoint(runs.of["unasked"]["methods"]) != leads
    role = (
        "every layer that they can run, because they were measured"
        if leads
        else "only the layers that it refuses"
    )
    lines = [
        line
        for line in runs.of["log"].partition("job unasked")[2].splitlines()
        if "autoawq-kernels 0" in line
    ]
    assert role in lines[0]
    assert len(lines) == len({line.partition("]")[2] for line in lines})


@pytest.mark.parametrize(
    ("name", "flag"), [("own backend", "--linear-backend"), ("offloaded", "--cpu-offload-gb")]
)
def test_some_settings_leave_the_model_to_vllm(runs, name, flag):
    assert f"{flag} asks for its own" in runs.of["log"]
    assert OURS.isdisjoint(runs.of[name]["methods"])


def test_a_layer_that_it_cannot_run_goes_to_vllm(runs):
    assert {"AwqKernelsLinearMethod", "AutoGPTQLinearMethod"} <= runs.of["partly vLLM's"]["methods"]


def test_its_layers_and_vllms_run_in_one_model(runs):
    if runs.device == "cpu":
        pytest.skip("needs a CUDA GPU for vLLM's own kernels")
    assert_is_twin(runs.of["partly vLLM's"], runs.pairs["partly vLLM's"].twin())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("not symmetric", "_proj: the config calls it symmetric, but its zero points are not"),
        ("no g_idx", "the config calls for g_idx"),
        ("nobody's", "Nor can autoawq-kernels run model.layers.0.mlp.down_proj"),
        ("experts with LoRA", "its experts have is_lora_enabled"),
    ],
)
def test_it_raises_rather_than_give_a_wrong_number(runs, name, message):
    assert message in runs.of[name]["error"]


def test_the_compile_cache_knows_what_the_plug_in_did(runs):
    packed, dummy, dense = (runs.of[name] for name in ("qwen2-act_order", "dummy", "dense"))
    assert packed["key"] != packed["stock key"]
    assert packed["key"] != dummy["key"]  # whose rows are in order, so that it runs another op
    assert dense["key"] == dense["stock key"]
