"""Bad checkpoints are refused with their cause, from the config and the headers alone."""

import pytest
import torch

from checkpoints import (
    KINDS,
    assert_is_twin,
    awq,
    compressed,
    edit_config,
    gptq,
    make_pair,
    read_tensors,
    write_tensors,
)
from kernels_py import load_model

K_PROJ = "model.layers.1.self_attn.k_proj"


CONFIGS = [
    ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
    ("awq", {"bits": 4}, "quant_method None is not supported"),
    ("awq", "awq", "expected a JSON object in the quantization config, got 'awq'"),
    ("awq", None, "holds packed tensors (qweight), but no quantization config"),
    ("awq", awq("marlin"), "AWQ version 'marlin' is not supported"),
    ("awq", awq("gemm") | {"bits": 3}, "3-bit weights are not supported"),
    ("awq", awq("gemm") | {"group_size": None}, "a whole number for group_size"),
    ("awq", awq("gemm") | {"group_size": 0}, "-1 or a positive group_size"),
    (
        "awq",
        awq("gemm") | {"group_size": 64},
        "but the config (awq with K = 256, N = 128 and groups of 64) calls",
    ),
    ("awq", awq("gemm") | {"group_size": 48}, "down_proj: group_size: expected -1 or a divisor of K = 256"),
    ("awq", awq("gemv"), "but the config (awq_gemv with"),
    ("awq", gptq(), "but the config (gptq with"),
    ("awq", KINDS["exl2"], "the config calls for q_groups and"),
    ("gptq", awq("gemm"), "it has a tensor g_idx, which the config's awq format lacks"),
    ("gptq", gptq(bits=5), "5-bit weights are not supported"),
    ("gptq", gptq(bits=8), "(gptq_8bit with K = 256, N = 128 and groups of 32) calls for int32 [64, 128]"),
    ("awq", awq("gemm") | {"bits": 8}, "8-bit weights are not supported; this packing may have 4"),
    ("gptq", gptq(format="marlin"), "GPTQ format 'marlin' is not supported"),
    ("gptq", gptq(is_marlin_format=True), "GPTQ format 'marlin' is not supported"),
    ("gptq", gptq(format="gptq", checkpoint_format="gptq_v2"), "states two formats: gptq and gptq_v2"),
    ("gptq", gptq(rotation="hadamard"), "rotation setting is not supported"),
    ("gptq", gptq(dynamic={".*k_proj": {"bits": 6}}), "6-bit weights, set for '.*k_proj', are not supported"),
    (
        "gptq",
        gptq(dynamic={"-:.*k_proj": {}}),
        "k_proj: it is packed, but the quantization config leaves it out",
    ),
    ("gptq", gptq(dynamic={"(": {}}), "the invalid pattern '('"),
    (
        "compressed",
        compressed(num_bits=6),
        "6-bit int weights as pack-quantized, set in group_0, are not supported",
    ),
    ("compressed", compressed(type="float"), "4-bit float weights as pack-quantized"),
    ("compressed", compressed(symmetric=True), "it has a tensor weight_zero_point"),
    (
        "compressed",
        compressed(actorder="group"),
        "the config calls for weight_g_idx, which the checkpoint lacks",
    ),
    ("compressed", compressed() | {"format": "float-quantized"}, "4-bit int weights as float-quantized"),
    ("compressed", compressed() | {"transform_config": {"config_groups": {}}}, "with a transform_config"),
    ("compressed_symmetric", compressed(), "the config calls for weight_zero_point"),
]


@pytest.mark.parametrize(("kind", "config", "message"), CONFIGS, ids=[case[2][:40] for case in CONFIGS])
def test_quantization_configs(tmp_path, refusal, kind, config, message):
    folder = make_pair(tmp_path, kind).packed
    edit_config(folder, quantization_config=config)
    refusal(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"num_hidden_layers": 1},
            "has a layer model.layers.1.mlp.down_proj, but the config's model has none",
        ),
        ({"num_hidden_layers": 3}, "calls for model.layers.2.self_attn.q_proj.weight and 8 other tensors"),
        ({"num_key_value_heads": 4}, "k_proj: qweight is int32 [128, 8], but the config"),
        ({"vocab_size": 100}, "has the shape [96, 128], but the config calls for [100, 128]"),
        ({"attention_bias": True}, "k_proj: the config calls for bias, which the checkpoint lacks"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"hidden_act": "novel"}, "config.json names 'novel', which transformers does not know"),
        ({"model_type": "novel"}, "novel"),
    ],
    ids=str,
)
def test_model_configs(tmp_path, refusal, changes, message):
    folder = make_pair(tmp_path).packed
    edit_config(folder, **changes)
    refusal(folder, message)


@pytest.mark.parametrize(
    ("kind", "model", "removed", "message"),
    [
        ("awq", "llama", f"{K_PROJ}.qzeros", f"{K_PROJ}: the config calls for qzeros"),
        ("awq", "llama", f"{K_PROJ}.", f"calls for {K_PROJ}.weight, which the checkpoint lacks"),
        ("awq", "llama", "lm_head", "calls for lm_head.weight, which"),
        ("awq", "llama", "model.norm", "calls for model.norm.weight, which"),
        ("act_order", "llama", f"{K_PROJ}.g_idx", f"{K_PROJ}: the config calls for g_idx"),
        (
            "awq",
            "mixtral",
            "experts.2.w3",
            "experts: the config calls for 12 layers, but there are 11",
        ),
    ],
)
def test_missing_tensors(tmp_path, refusal, kind, model, removed, message):
    folder = make_pair(tmp_path, kind, model).packed
    write_tensors(folder, {key: t for key, t in read_tensors(folder).items() if removed not in key})
    refusal(folder, message)


@pytest.mark.parametrize("has_index", [True, False])
def test_missing_and_truncated_shards(tmp_path, refusal, has_index):
    folder = make_pair(tmp_path, shards=3).packed
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    shard = folder / "model-00002-of-00003.safetensors"
    for content in shard.read_bytes()[:-1], b"version https://git-lfs.github.com/spec/v1\n", b"":
        shard.write_bytes(content)
        refusal(folder, f"{shard} is truncated or damaged")
    shard.unlink()
    refusal(folder, f"the shard {shard} is missing")


def test_folders(tmp_path, refusal):
    pair = make_pair(tmp_path)
    refusal(pair.dense, 'activations="fp8" needs packed layers', activations="fp8")
    edit_config(pair.dense, quantization_config=awq("gemm"))
    refusal(pair.dense, "the config says awq, but no layer has a packed qweight")
    refusal(tmp_path / "absent", "absent is not a folder")
    refusal(tmp_path, "has no config.json")
    torch.save(read_tensors(pair.packed), pair.packed / "pytorch_model.bin")
    (pair.packed / "model.safetensors").unlink()
    refusal(pair.packed, "holds no safetensors file, and no other kind is read")
    (pair.packed / "config.json").write_text('{"model_type": ')
    refusal(pair.packed, "config.json is not valid JSON")


def test_arguments(tmp_path, refusal):
    folder = make_pair(tmp_path).packed
    refusal(folder, "dtype: expected torch.float16 or torch.bfloat16, got torch.float32", dtype=torch.float32)
    refusal(folder, "device: expected one of the", device="cuda:99")
    refusal(folder, "device_map: expected None, with a device", device_map="auto")
    with pytest.raises(RuntimeError, match="start the program with torchrun"):
        load_model(folder, tensor_parallel=True)


@pytest.mark.parametrize(
    ("kind", "key", "value", "message"),
    [
        ("gptq", "g_idx", torch.arange(128).int(), "g_idx: expected values from 0 to 3"),
        ("gptq", "bias", torch.ones(64).half(), "it has a bias, but the config gives it none"),
        ("compressed", "weight_shape", torch.tensor([128, 64]), r"weight_shape holds \[128, 64\]"),
        ("compressed", "weight_scale", torch.full((64, 4), 1e6).bfloat16(), "its scales do not fit float16"),
        ("exl2", "q_invperm", torch.zeros(128).int(), "q_invperm: expected a permutation"),
    ],
)
def test_faults_that_only_the_contents_show_name_their_layer(tmp_path, kind, key, value, message):
    folder = make_pair(tmp_path, kind).packed
    write_tensors(folder, read_tensors(folder) | {f"{K_PROJ}.{key}": value})
    with pytest.raises(ValueError, match=f"{K_PROJ}: {message}"):
        load_model(folder, device="cpu")


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    pair, marker = make_pair(tmp_path), tmp_path / "ran"
    (pair.packed / "novel.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class NovelConfig(transformers.LlamaConfig):\n    model_type = 'novel'\n"
        "class Novel(transformers.LlamaForCausalLM):\n    config_class = NovelConfig\n"
    )
    edit_config(
        pair.packed, auto_map={"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.Novel"}
    )
    assert type(load_model(pair.packed, device="cpu")).__name__ == "LlamaForCausalLM"
    edit_config(pair.packed, model_type="novel")
    with pytest.raises(ValueError, match="novel models run their checkpoint's own code"):
        load_model(pair.packed, device="cpu")
    assert not marker.exists()

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = load_model(pair.packed, device="cpu", trust_remote_code=True)
    assert (type(model).__name__, marker.exists()) == ("Novel", True)
    assert_is_twin(model, pair)
