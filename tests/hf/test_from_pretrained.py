"""transformers' own from_pretrained, after patch_transformers()."""

import json
import shutil

import pytest
import torch
import transformers

from checkpoints import (
    GROUP,
    KINDS,
    assert_is_twin,
    assert_saves_what_it_read,
    edit_config,
    gptq,
    logits_of,
    make_pair,
    read_tensors,
    some_tokens,
    write_tensors,
)
from kernels_py import load_model
from support import BF16, FP16, assert_same


@pytest.mark.parametrize(
    ("kind", "name"),
    [("awq", "falcon"), ("act_order", "qwen2"), ("compressed", "mixtral"), ("exl2", "llama")],
)
@pytest.mark.usefixtures("patched")
def test_plain_from_pretrained_after_opting_in(tmp_path, device, kind, name):
    pair = make_pair(tmp_path, kind, name, shards=2)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        pair.packed, device_map=device, output_loading_info=True
    )
    assert not any(report.values())
    assert_same(logits_of(model), logits_of(load_model(pair.packed, device=device)))
    assert_saves_what_it_read(model, pair)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("load", [load_model, transformers.AutoModelForCausalLM.from_pretrained])
def test_a_renamed_tensor_takes_the_dtype_that_was_asked_for(tmp_path, load):
    """transformers renames Mixtral's router."""
    model = load(make_pair(tmp_path, "compressed", "mixtral", dtype=BF16).packed, dtype=FP16)
    assert {parameter.dtype for parameter in model.parameters()} == {FP16}


@pytest.mark.usefixtures("patched")
def test_from_pretrained_may_change_the_head(tmp_path):
    pair = make_pair(tmp_path, "exl2")
    with torch.no_grad():
        expected = load_model(pair.packed, device="cpu").model(some_tokens()).last_hidden_state
        for auto in transformers.AutoModel, transformers.AutoModelForSequenceClassification:
            assert_same(
                auto.from_pretrained(pair.packed).base_model(some_tokens()).last_hidden_state, expected
            )


@pytest.mark.usefixtures("patched")
def test_from_pretrained_needs_the_whole_base_model(tmp_path):
    folder = make_pair(tmp_path).packed
    edit_config(folder, quantization_config=KINDS["awq"] | {"quant_method": "AWQ"})
    write_tensors(folder, {key: t for key, t in read_tensors(folder).items() if "embed_tokens" not in key})
    with pytest.raises(ValueError, match=r"calls for model\.embed_tokens\.weight"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.usefixtures("patched")
def test_opting_in_leaves_other_variants_to_transformers():
    config = transformers.quantizers.AutoQuantizationConfig.from_dict(gptq(checkpoint_format="marlin"))
    assert (type(config), config.bits) == (transformers.GPTQConfig, 4)


SIDE_FILES = {
    "quantize_config.json": ("act_order", {"bits": 4, "group_size": GROUP, "desc_act": True, "sym": False}),
    "quant_config.json": ("awq", {"w_bit": 4, "q_group_size": GROUP, "version": "GEMM"}),
    "quantization_config.json": ("compressed", KINDS["compressed"]),
}


@pytest.mark.parametrize("name", SIDE_FILES)
@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "LlamaForCausalLM"])
@pytest.mark.usefixtures("patched")
def test_a_config_that_lies_only_in_a_side_file(tmp_path, device, name, loader):
    pair, load = make_pair(tmp_path, SIDE_FILES[name][0]), getattr(transformers, loader).from_pretrained
    edit_config(pair.packed, quantization_config=None)
    (pair.packed / name).write_text(json.dumps(SIDE_FILES[name][1]))
    assert_is_twin(load(pair.packed, device_map=device), pair)
    assert_is_twin(load(tmp_path, subfolder="packed", device_map=device), pair)


@pytest.mark.usefixtures("patched")
def test_a_side_file_is_found_in_the_hubs_cache(tmp_path):
    pair, commit = make_pair(tmp_path, "gptq"), "0" * 40
    edit_config(pair.packed, quantization_config=None)
    (pair.packed / "quantize_config.json").write_text(json.dumps(gptq()))
    shutil.copytree(pair.packed, tmp_path / "cache/models--owner--name/snapshots" / commit)
    options = {"cache_dir": tmp_path / "cache", "revision": commit, "local_files_only": True}
    assert_is_twin(transformers.AutoModelForCausalLM.from_pretrained("owner/name", **options), pair)


@pytest.mark.parametrize(
    ("kind", "config"), [("awq", None), ("exl2", None), ("gptq", {"quant_method": "novel"})]
)
@pytest.mark.usefixtures("patched")
def test_packed_tensors_never_give_way_to_random_weights(tmp_path, kind, config):
    pair = make_pair(tmp_path, kind)
    edit_config(pair.packed, quantization_config=config)
    with pytest.raises(ValueError, match="holds packed tensors, such as"):
        transformers.AutoModelForCausalLM.from_pretrained(pair.packed)
    assert type(pair.twin().model.layers[0].mlp.up_proj) is torch.nn.Linear


@pytest.mark.usefixtures("patched")
def test_a_side_file_that_was_left_beside_dense_weights_means_nothing(tmp_path):
    pair = make_pair(tmp_path)
    expected = logits_of(pair.twin())
    (pair.dense / "quantize_config.json").write_text(json.dumps(gptq()))
    assert_same(logits_of(pair.twin()), expected)
