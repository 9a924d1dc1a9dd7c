"""Each quantizer's config keys that change what the bits mean."""

import json
import time

import pytest
import torch
import transformers

import packers
from checkpoints import (
    GROUP,
    assert_is_twin,
    assert_saves_what_it_read,
    awq,
    compressed,
    edit_config,
    gptq,
    make_pair,
    read_config,
    read_tensors,
    write_tensors,
)
from kernels_py import load_model

AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def values_in(words, nibbles=range(8)):
    return torch.stack([words.long() >> 4 * nibble & 15 for nibble in nibbles], -1).flatten(-2)


def rewrite(pair, config, **changes):
    """`changes` are functions, by the last part of the keys whose tensors they change."""
    tensors = read_tensors(pair.packed)
    write_tensors(
        pair.packed, {k: changes.get(k.rpartition(".")[2], lambda t: t)(t) for k, t in tensors.items()}
    )
    edit_config(pair.packed, quantization_config=config)


def assert_loads(pair, device):
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(("pack_method", "nibbles"), [("reorder", AWQ_NIBBLES), ("order", range(8))])
def test_quark(tmp_path, device, is_signed, pack_method, nibbles):
    def recode(words):
        return packers.words((values_in(words, AWQ_NIBBLES) - 8 * is_signed) % 16, list(nibbles))

    pair = make_pair(tmp_path, "awq_symmetric" if is_signed else "awq")
    config = awq("gemm") | {"zero_point": not is_signed, "pack_method": pack_method}
    rewrite(pair, config, qweight=recode, qzeros=recode)
    assert_loads(pair, device)


def test_awq_without_zero_points_is_unsigned_unless_it_is_quarks(tmp_path, device):
    assert_loads(make_pair(tmp_path, "awq_symmetric"), device)


@pytest.mark.parametrize(
    "config",
    [
        gptq(meta={"quantizer": ["gptqmodel:5.0.0"]}),
        gptq(quant_method="auto-round", packing_format="auto_round:auto_gptq"),
    ],
    ids=["gptqmodel", "auto-round"],
)
def test_a_zero_point_of_0_borrows_from_the_next_column(tmp_path, device, config):
    pair = make_pair(tmp_path, "gptq_v2")
    rewrite(pair, config, qzeros=lambda words: words - 0x11111111)
    assert_loads(pair, device)


@pytest.mark.parametrize(
    ("kind", "packing_format"),
    [("gptq_v2", "auto_round"), ("gptq_symmetric", "auto_round:auto_gptq"), ("awq", "auto_round:auto_awq")],
)
def test_auto_rounds_own_format_with_settings_for_single_layers(tmp_path, device, kind, packing_format):
    sizes = {"model.layers.0.mlp.up_proj": None, "model.layers.1.self_attn.k_proj": 64}
    pair = make_pair(tmp_path, kind, group_size=lambda name: sizes.get(name, GROUP))
    extra = {
        "model.layers.0.mlp.up_proj": {"bits": 16, "data_type": "float"},
        r".*1\.self_attn\.k_.*": {"group_size": 64},
    }
    config = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "sym": "symmetric" in kind}
    rewrite(pair, config | {"packing_format": packing_format, "extra_config": extra})
    assert_loads(pair, device)


def test_optimum_states_the_true_format_in_its_side_file(tmp_path, device, refusal):
    pair, meta = make_pair(tmp_path, "gptq"), {"meta": {"quantizer": ["optimum:2.0.0"]}}
    edit_config(pair.packed, quantization_config=gptq(checkpoint_format="gptq_v2"))
    (side := pair.packed / "quantize_config.json").write_text(json.dumps(gptq(checkpoint_format="gptq")))
    refusal(pair.packed, "config.json states the format gptq_v2, and quantize_config.json states gptq")
    side.write_text(json.dumps(gptq(checkpoint_format="gptq") | meta))
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    model.save_pretrained(tmp_path / "saved")
    assert_is_twin(load_model(tmp_path / "saved", device=device), pair)


@pytest.mark.parametrize(("label", "stored"), [("gptq", 8), ("gptq_v2", 7)])
def test_symmetric_zero_points_outrank_the_label(tmp_path, device, label, stored):
    pair = make_pair(tmp_path, "gptq_symmetric")
    config = gptq(sym=True, checkpoint_format=label)
    rewrite(pair, config, qzeros=lambda words: packers.words(values_in(words).fill_(stored)))
    assert_loads(pair, device)


def test_asymmetric_zero_points_under_a_symmetric_label_are_refused(tmp_path):
    pair = make_pair(tmp_path, "gptq")
    edit_config(pair.packed, quantization_config=gptq(sym=True))
    with pytest.raises(ValueError, match="the config calls it symmetric, but its zero points are not"):
        load_model(pair.packed, device="cpu")


def test_overlapping_patterns_resolve_in_sorted_order(tmp_path, device):
    pair = make_pair(tmp_path, "compressed", group_size=lambda name: 64 if "k_proj" in name else GROUP)
    groups = {
        name: compressed(group_size=size)["config_groups"]["group_0"] | {"targets": [target]}
        for name, size, target in [("all", GROUP, "re:.*proj$"), ("keys", 64, "re:.*k_proj$")]
    }
    rewrite(pair, compressed() | {"config_groups": groups})
    assert_loads(pair, device)


@pytest.mark.parametrize("owner", ["self_attn", "self_attn.k_proj"])
def test_the_scales_of_a_quantized_cache_are_kept_and_not_used(tmp_path, device, convert, owner):
    pair, scheme = make_pair(tmp_path, "compressed"), {"num_bits": 8, "type": "float", "strategy": "tensor"}
    scales = {f"model.layers.{i}.{owner}.k_scale": torch.tensor([0.5]) for i in range(2)}
    write_tensors(pair.packed, read_tensors(pair.packed) | scales)
    edit_config(pair.packed, quantization_config=compressed() | {"kv_cache_scheme": scheme})
    assert_loads(pair, device)
    there = convert(pair.packed, "compressed-tensors")
    assert read_config(there)["quantization_config"]["kv_cache_scheme"] == scheme
    assert scales.keys() <= read_tensors(there).keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pack_dtype": "int16"}, "a pack_dtype of 'int16'"),
        ({"data_type": "mx_fp"}, "a data_type of 'mx_fp'"),
        ({"adapter": {"name": "lora"}}, "adapter setting is not supported"),
        (
            {"quant_method": "auto-round", "packing_format": "auto_round:novel"},
            "packing_format 'auto_round:novel'",
        ),
        ({"quant_method": "awq", "pack_method": "novel"}, "pack_method 'novel' is not supported"),
        ({"sym": "maybe"}, "expected true or false for sym"),
    ],
    ids=str,
)
def test_keys_that_cannot_be_honoured_are_refused(tmp_path, refusal, changes, message):
    folder = make_pair(tmp_path, "gptq").packed
    edit_config(folder, quantization_config=gptq(**changes))
    refusal(folder, message)


HOSTILE = {
    "layers": ('"num_hidden_layers": 1000000', "sets num_hidden_layers to 1000000, beyond the limit of 1024"),
    "inner layers": ('"vision_config": {"depth": 1000000000}', "sets depth to 1000000000, beyond the limit"),
    "labels": ('"num_labels": 1000000000', "beyond the limit of 262144"),
    "many repeats": (
        '"quantization_config": ' + json.dumps(gptq(dynamic={f"-:(a{{60000}}){i}": {} for i in range(2000)})),
        "exceeds the limit of 65536",
    ),
    "experts": ('"num_local_experts": 1000000', "beyond the limit of 65536"),
    "nesting": (f'"notes": {"[" * 500}{"]" * 500}', "nested deeper than the limit of 64 levels"),
    "deeper nesting": (
        f'"notes": {"[" * 100_000}{"]" * 100_000}',
        "nested deeper than the limit of 64 levels",
    ),
    "backtracking": (
        '"quantization_config": ' + json.dumps(gptq(dynamic={r"-:(?:\D|\D\D|.)+[!?]": {}})),
        "takes more than the limit of 0.5 s",
    ),
    "repeats": (
        f'"quantization_config": {json.dumps(gptq(dynamic={"-:((a{999}){999}){999}": {}}))}',
        "exceeds the limit of 65536",
    ),
}


@pytest.mark.parametrize(("text", "message"), HOSTILE.values(), ids=HOSTILE)
@pytest.mark.usefixtures("patched")
def test_configs_beyond_the_limits_are_refused_before_they_cost_time(tmp_path, refusal, text, message):
    folder = make_pair(tmp_path, "gptq").packed
    (folder / "config.json").write_text(f"{(folder / 'config.json').read_text()[:-1]}, {text}}}")
    start = time.thread_time()
    refusal(folder, message)
    assert time.thread_time() - start < 2  # the documented limit, in processor time
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
