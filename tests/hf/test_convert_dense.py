"""`convert --format dense`, whose output plain transformers must load, and `convert --adapter`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from adapting import assert_gives, with_lora
from checkpoints import assert_same_tensors, edit_config, logits_of, make_pair, read_config, read_tensors
from kernels_py import load_model
from kernels_py._checkpoints import output
from other_formats import KINDS as OTHER_KINDS
from structures import STACKING_FAMILIES, gpt_oss, save_with_random_experts, split_projections
from support import BF16, FP16, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def plain(folder):
    config = read_config(folder)
    assert "quantization_config" not in config
    kind = getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "qwen2") for kind in ("awq", "awq_gemv", "awq_gemv_fast", "act_order", "compressed")),
        *((kind, "llama") for kind in ("exl2", "act_order-8", "mixed", "fp8-tensor")),
        *(("gptq", "gpt2"), ("awq", "gpt_neox"), ("awq", "mixtral"), ("gptq", "qwen2_moe")),
    ],
)
def test_each_weight_is_the_twins_rounded_once(tmp_path, convert, device, kind, name):
    pair = make_pair(tmp_path, OTHER_KINDS.get(kind, kind), name, shards=2)
    edit_config(pair.packed, dtype="bfloat16")
    folder = convert(pair.packed, "dense", device=device)
    got, expected = read_tensors(folder), read_tensors(pair.dense)
    assert got.keys() == expected.keys()
    # Half a step, and the error before it: float32's, but tiled integers keep 16 bits of a float32 scale.
    rtol = 2**-11 + (2**-15 if kind == "mixed" else 2**-20)
    for key, tensor in expected.items():
        torch.testing.assert_close(got[key].float(), tensor.float(), rtol=rtol, atol=2**-25)
    assert plain(folder).dtype == FP16


@pytest.mark.parametrize("name", STACKING_FAMILIES)
def test_experts_are_stacked_where_transformers_needs_it(tmp_path, convert, name):
    save_with_random_experts(name, tmp_path / "dense")
    packed = convert(tmp_path / "dense", "int8")
    assert_gives(plain(convert(packed, "dense")), logits_of(load_model(packed, device="cpu")), share=0.75)


def test_gpt_oss_in_mxfp4(tmp_path, convert):
    pair = gpt_oss(tmp_path)
    assert_same_tensors(read_tensors(convert(pair.packed, "dense")), read_tensors(pair.dense))


def test_projections_that_are_stored_in_parts_are_joined(tmp_path, convert):
    pair = split_projections(tmp_path, "phi3", "exl2")
    edit_config(pair.packed, tie_word_embeddings=True)  # though the head is packed
    assert_gives(model := plain(convert(pair.packed, "dense")), logits_of(pair.twin()))
    assert not model.config.tie_word_embeddings
    adapted = with_lora(load_model(pair.packed, device="cpu"), ["k_proj"])
    expected = logits_of(adapted)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_gives(load_model(tmp_path / "merged", device="cpu"), expected)


def test_a_shard_that_grows_is_split(tmp_path, convert, monkeypatch):
    pair = make_pair(tmp_path, dtype=BF16)
    monkeypatch.setattr(output, "SHARD_BYTES", 1)
    files = list((folder := convert(pair.packed, "dense")).glob("*.safetensors"))
    assert len(files) > 2
    assert (
        max(file.stat().st_size for file in files) < 1.02 * (pair.packed / "model.safetensors").stat().st_size
    )
    assert_gives(plain(folder), logits_of(pair.twin()))


def adapter_for(pair, folder, targets, **options):
    """Returns the logits that it leads to."""
    twin = with_lora(pair.twin(), targets, **options).eval()
    twin.save_pretrained(folder)
    return logits_of(twin)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    return make_pair(tmp_path_factory.mktemp("qwen2"), "gptq_v2", "qwen2")


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (
            ["q_proj", "up_proj"],
            {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 20}},
        ),
        (["k_proj"], {"use_rslora": True, "lora_bias": True}),
        (["v_proj", "down_proj"], {"use_dora": True}),
        (["o_proj"], {"bias": "all", "modules_to_save": ["lm_head", "norm"]}),
        (["o_proj", "embed_tokens"], {}),  # which is tied to the head
        (["o_proj", "lm_head"], {}),
    ],
)
def test_kinds_of_adapter(pair, tmp_path, convert, device, targets, options):
    expected = adapter_for(pair, tmp_path / "adapter", targets, **options)
    assert_gives(
        plain(convert(pair.packed, "dense", "--adapter", tmp_path / "adapter", device=device)), expected
    )
    mixed = convert(pair.packed, "awq", "--adapter", tmp_path / "adapter", device=device)
    assert "that were packed are now dense" in convert.out
    assert "model.layers.0.mlp.gate_proj.qweight" in read_tensors(mixed)
    assert_gives(load_model(mixed, device=device), expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_it_merges_as_peft_does(tmp_path, convert, name):
    """With Conv1D's transposed weights, and with AWQ's scales before an adapted layer."""
    pair = make_pair(tmp_path, "awq", name)
    adapted = with_lora(load_model(pair.packed, device="cpu"))
    adapted.save_pretrained(tmp_path / "adapter")
    folder = convert(pair.packed, "awq", "--adapter", tmp_path / "adapter")
    assert "No layer is packed" in convert.out
    assert_gives(plain(folder), logits_of(adapted))


def test_a_dense_model_is_merged_and_then_rounded(pair, tmp_path, convert):
    dense = convert(pair.packed, "dense")
    adapter_for(pair, tmp_path / "adapter", "all-linear")
    rounded = convert(dense, "awq", "--adapter", tmp_path / "adapter")
    assert "Rounding them loses" in convert.out
    assert "examples/calibrate.py" in convert.out
    merged = convert(dense, "dense", "--adapter", tmp_path / "adapter")
    assert "calibrate" not in convert.out
    assert_same_tensors(read_tensors(rounded), read_tensors(convert(merged, "awq")))


def test_an_adapter_in_the_inputs_folder_counts_once(pair, tmp_path, convert, cli):
    folder = convert(pair.packed, "awq")
    expected = adapter_for(pair, folder, ["q_proj"])
    assert_gives(load_model(convert(folder, "dense"), device="cpu"), expected)
    for format_name in "dense", "awq":
        merged = convert(folder, format_name, "--adapter", folder)
        assert not list(merged.glob("adapter*"))
        assert_gives(load_model(merged, device="cpu"), expected)
    adapter_for(pair, tmp_path / "other", ["k_proj"])
    status, _, error = cli("convert", folder, tmp_path / "never", "--adapter", tmp_path / "other")
    assert (status, "an adapter of its own" in error) == (1, True)


def test_an_adapter_in_pytorchs_own_format(pair, tmp_path, convert):
    adapted = with_lora(pair.twin(), ["q_proj"])
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    key, folder = (
        "model.layers.1.self_attn.q_proj.weight",
        convert(pair.packed, "dense", "--adapter", tmp_path / "adapter"),
    )
    assert_same(read_tensors(folder)[key], adapted.merge_and_unload().get_parameter(key).data.half())


Q = "base_model.model.model.layers.0.self_attn.q_proj"
REFUSALS = {
    "its peft_type is 'IA3'": ({"peft_type": "IA3"}, {}),
    "'pissa', changes the base model's weights": ({"init_lora_weights": "pissa"}, {}),
    "its setting target_parameters": ({"target_parameters": ["experts.down_proj"]}, {}),
    "its setting layer_replication": ({"layer_replication": [[0, 2]]}, {}),
    "its config's rank is 8": ({"r": 8}, {}),
    "the invalid pattern": ({"alpha_pattern": {"(": 1}}, {}),
    "lacks model.layers.0.self_attn.q_proj.lora_B.weight": ({}, {f"{Q}.lora_B.weight": None}),
    "the shape [128, 64], but": ({}, {f"{Q}.lora_A.weight": torch.ones(4, 64)}),
    "not finite in float16": ({}, {f"{Q}.lora_A.weight": torch.full((4, 128), 1e9)}),
    "the shape [99, 128], but": ({}, {"base_model.model.lm_head.weight": torch.ones(99, 128)}),
    "score, for which the model has no place": ({}, {"base_model.model.score.weight": torch.ones(2, 128)}),
    "changes lm_head.bias, but": ({}, {"base_model.model.lm_head.bias": torch.ones(96)}),
    "which is not part of LoRA": ({}, {f"{Q}.lora_E": torch.ones(4)}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_merged_is_named(pair, tmp_path, cli, message):
    (settings, changes), folder = REFUSALS[message], tmp_path / "adapter"
    adapter_for(pair, folder, ["q_proj"])
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({key: t.clone() for key, t in (load_file(file) | changes).items() if t is not None}, file)
    status, _, error = cli("convert", pair.packed, tmp_path / "out", "--adapter", folder, "--device", "cpu")
    assert (status, message in error) == (1, True), error
    assert list(tmp_path.iterdir()) == [folder]
