import copy
import io
import json
import subprocess
import sys

import pytest
import torch
import transformers

from checkpoints import (
    GROUP,
    KINDS,
    MODELS,
    assert_is_twin,
    assert_same_tensors,
    assert_saves_what_it_read,
    compressed,
    edit_config,
    gptq,
    logits_of,
    make_pair,
    ops_called,
    random_layer,
    read_tensors,
    some_tokens,
    write_tensors,
)
from kernels_py import load_model
from support import BF16, FP16, Recorder, assert_same

MOES = ["mixtral", "qwen3_moe", "qwen2_moe"]


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_its_dense_twin_and_saves_its_bits(tmp_path, device, kind, dtype):
    pair = make_pair(tmp_path, kind, "qwen2" if kind != "exl2" else "llama", dtype=dtype, shards=3)
    model = load_model(pair.packed, device=device)
    assert (model.dtype, model.device.type, model.training) == (dtype, device.type, False)
    assert type(model) is type(pair.twin())
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in MOES])
def test_each_family(tmp_path, device, name):
    pair = make_pair(tmp_path, "awq", name)
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize(
    ("name", "kind"), [("mixtral", kind) for kind in KINDS] + [(name, "compressed") for name in MOES[1:]]
)
def test_moe(tmp_path, device, name, kind):
    pair = make_pair(tmp_path, kind, name)
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize(("stored", "asked"), [(FP16, BF16), (BF16, FP16), (torch.float32, FP16)], ids=str)
def test_another_dtype_keeps_the_packed_bits(tmp_path, device, stored, asked):
    pair = make_pair(tmp_path, "compressed", "qwen2", dtype=stored)
    model = load_model(pair.packed, device=device, dtype=asked)
    assert model.dtype == asked
    assert_is_twin(model, pair)
    expected = {key: t for key, t in read_tensors(pair.packed).items() if "_proj." in key}
    assert_same_tensors({key: t for key, t in model.state_dict().items() if "_proj." in key}, expected)


def test_wide_and_unused_tensors_are_saved_as_they_came(tmp_path, device):
    pair = make_pair(tmp_path, "compressed", "qwen2", dtype=torch.float32)
    write_tensors(
        pair.packed,
        read_tensors(pair.packed) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(16)},
    )
    model = load_model(pair.packed, device=device)
    assert_saves_what_it_read(model, pair)
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path / "trained")
    assert_same(read_tensors(tmp_path / "trained")["model.norm.weight"], model.model.norm.weight.data.cpu())


def test_the_weights_dtype_outranks_the_configs(tmp_path):
    pair = make_pair(tmp_path)
    edit_config(pair.packed, dtype="bfloat16")
    assert load_model(pair.packed, device="cpu").dtype == FP16


@pytest.mark.parametrize("name", [None, "sdpa", "eager"])
def test_the_attention_that_is_named_runs(tmp_path, device, name):
    pair = make_pair(tmp_path)
    model = load_model(pair.packed, device=device, attn_implementation=name)
    assert model.config._attn_implementation == (name or "awq_kernels_sdpa")
    assert_is_twin(model, pair)
    with torch.no_grad(), Recorder() as recorder:
        output = model(some_tokens(device, length=1), output_attentions=name == "eager")
    assert ("decode_attention" in ops_called(recorder)) == (name is None)
    assert len(output.attentions or ()) == 2 * (name == "eager")


def test_an_unknown_attention_is_refused(tmp_path):
    with pytest.raises(ValueError, match='attn_implementation="quick"'):
        load_model(make_pair(tmp_path).packed, device="cpu", attn_implementation="quick")


def mixed_sizes(name):
    return (
        None
        if name.endswith("0.mlp.up_proj")
        else 64
        if name.endswith("k_proj")
        else -1
        if "down" in name
        else GROUP
    )


def test_gptq_overrides_for_single_modules(tmp_path, device):
    pair = make_pair(tmp_path, "gptq", group_size=mixed_sizes)
    dynamic = {
        r"-:.*0\.mlp\.up_proj": {},
        r"+:.*k_proj": {"group_size": 64},
        r".*down_": {"bits": 4, "group_size": -1},
    }
    edit_config(pair.packed, quantization_config=gptq(dynamic=dynamic))
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


def test_compressed_tensors_groups_of_layers(tmp_path):
    pair, config = make_pair(tmp_path, "compressed", group_size=mixed_sizes), compressed()
    for name, targets, changes in [
        ("keys", ["re:.*k_proj$"], {"group_size": 64}),
        (
            "downs",
            [f"model.layers.{i}.mlp.down_proj" for i in (0, 1)],
            {"strategy": "channel", "group_size": None},
        ),
    ]:
        config["config_groups"][name] = compressed(**changes)["config_groups"]["group_0"] | {
            "targets": targets
        }
    edit_config(pair.packed, quantization_config=config)
    assert_is_twin(load_model(pair.packed, device="cpu"), pair)


def test_gptq_with_a_short_last_group(tmp_path, device):
    pair = make_pair(tmp_path, "gptq", group_size=lambda _: 96)
    edit_config(pair.packed, quantization_config=gptq(group_size=96))
    assert_is_twin(load_model(pair.packed, device=device), pair)


@pytest.mark.parametrize("g_idx", [None, 0, -1])
def test_old_gptq_files_come_back_with_their_quirks(tmp_path, g_idx):
    pair = make_pair(tmp_path, "gptq")
    tensors = read_tensors(pair.packed)
    for key in [key for key in tensors if key.endswith("g_idx")]:
        tensors[key.replace("g_idx", "bias")] = torch.zeros_like(tensors[key.replace("g_idx", "scales")][0])
        if (order := tensors.pop(key)) is not None and g_idx is not None:
            tensors[key] = torch.full_like(order, g_idx, dtype=torch.int64)
    write_tensors(pair.packed, tensors)
    model = load_model(pair.packed, device="cpu")
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


def test_a_packed_head_is_not_tied(tmp_path):
    pair = make_pair(tmp_path, "exl2")
    edit_config(pair.packed, tie_word_embeddings=True)
    model = load_model(pair.packed, device="cpu")
    model.tie_weights()
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


def test_a_renamed_packed_head_is_saved_under_its_own_name(tmp_path):
    pair = make_pair(tmp_path, "gptq", "gpt_neox")
    tensors, dense = read_tensors(pair.packed), read_tensors(pair.dense)
    n, k = tensors.pop("embed_out.weight").shape
    layer, weights = random_layer("gptq", k, n, GROUP, FP16, None)
    write_tensors(pair.packed, tensors | {f"embed_out.{name}": t for name, t in layer.items()})
    write_tensors(pair.dense, dense | {"embed_out.weight": weights.T.float()})
    model = load_model(pair.packed, device="cpu")
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


def test_keys_without_the_base_models_prefix(tmp_path):
    pair = make_pair(tmp_path, "awq", "bloom")
    write_tensors(
        pair.packed, {k.removeprefix("transformer."): t for k, t in read_tensors(pair.packed).items()}
    )
    assert_is_twin(load_model(pair.packed, device="cpu"), pair)


SPELLINGS = {
    "older keys": ("awq", {"quant_method": "awq", "w_bit": 4, "q_group_size": GROUP}, None),
    "upper case": (
        "awq_gemv",
        {"Quant_Method": "AWQ", "bits": 4, "group_size": GROUP, "version": "GEMV"},
        None,
    ),
    "format": (
        "awq_gemv_fast",
        {"quant_method": "awq", "bits": 4.0, "group_size": "32", "format": "gemv_fast"},
        None,
    ),
    "llm-awq": (
        "awq_gemv",
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "backend": "llm-awq"},
        None,
    ),
    "awq side file": (
        "awq",
        None,
        ("quant_config.json", {"w_bit": 4, "q_group_size": GROUP, "version": "GEMM"}),
    ),
    "gptq side file": (
        "act_order",
        None,
        ("quantize_config.json", {"bits": 4, "group_size": GROUP, "desc_act": True}),
    ),
    "v2 in the side file": ("gptq_v2", gptq(), ("quantize_config.json", gptq(format="GPTQ_V2"))),
    "another method's side file": ("awq", KINDS["awq"], ("quantize_config.json", gptq(format="gptq_v2"))),
    "exl2 unstated": ("exl2", None, None),
}


@pytest.mark.parametrize(("kind", "embedded", "side"), SPELLINGS.values(), ids=SPELLINGS)
def test_configs_from_the_wild_load_like_clean_ones(tmp_path, kind, embedded, side):
    pair = make_pair(tmp_path, kind)
    expected = logits_of(load_model(pair.packed, device="cpu"))
    edit_config(pair.packed, quantization_config=embedded)
    if side:
        (pair.packed / side[0]).write_text(json.dumps(side[1]))
    model = load_model(pair.packed, device="cpu")
    assert_same(logits_of(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same(logits_of(load_model(tmp_path / "saved", device="cpu")), expected)


@pytest.mark.parametrize("kind", ["awq", "awq_gemv", "awq_gemv_fast", "gptq"])
def test_one_group_for_all_rows(tmp_path, kind):
    pair = make_pair(tmp_path, kind, group_size=lambda _: -1)
    edit_config(pair.packed, quantization_config=KINDS[kind] | {"group_size": -1})
    assert_is_twin(load_model(pair.packed, device="cpu"), pair)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    pair = make_pair(tmp_path, shards=2)
    (pair.packed / "generation_config.json").write_text('{"max_new_tokens": 7}')
    for file in pair.packed.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    model = load_model(pair.packed, device="cpu")
    assert model.generation_config.max_new_tokens == 7
    assert_is_twin(model, pair)


@pytest.mark.parametrize("shards", [1, 2])
def test_files_of_other_names_beside_a_stale_index(tmp_path, shards):
    pair = make_pair(tmp_path, "exl2", shards=shards)
    for file in pair.packed.glob("*.safetensors"):
        file.rename(file.with_name(file.name.replace("model", "output")))
    assert_is_twin(load_model(str(pair.packed), device="cpu"), pair)


def test_loading_reports_nothing(tmp_path, caplog, monkeypatch):
    pair = make_pair(tmp_path, "compressed", "mixtral")
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    load_model(pair.packed, device="cpu")
    assert caplog.text == ""


def test_saving_over_the_folder_that_was_read(tmp_path):
    pair = make_pair(tmp_path, "compressed")
    before, model = read_tensors(pair.packed), load_model(pair.packed, device="cpu")
    model.save_pretrained(pair.packed)
    assert_same_tensors(read_tensors(pair.packed), before)
    assert_is_twin(model, pair)


@pytest.mark.parametrize(
    ("kind", "name"), [("act_order", "qwen2"), ("exl2", "llama"), ("gptq_v2", "mixtral")]
)
def test_it_moves_copies_and_reloads_as_any_module(tmp_path, device, kind, name):
    first, second = (make_pair(tmp_path / each, kind, name) for each in "ab")
    model = load_model(first.packed, device="cpu").to(device)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    model.load_state_dict(load_model(second.packed, device="cpu").state_dict())
    assert_is_twin(model, second)
    assert_is_twin(model.to(BF16), second)
    for each in copies:
        assert_is_twin(each, first)


def test_a_state_dict_that_does_not_fit_is_refused(tmp_path):
    model = load_model(make_pair(tmp_path).packed, device="cpu")
    state, key = model.state_dict(), "model.layers.0.self_attn.k_proj.scales"
    with pytest.raises(RuntimeError, match=rf"{key} has the shape \[3, 64\], not \[4, 64\]"):
        model.load_state_dict(state | {key: state[key][1:]})
    del state[key]
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        model.load_state_dict(state)


def test_load_model_alone_changes_nothing_in_transformers_and_needs_no_other_kernels(tmp_path):
    program = (
        "import sys; sys.modules.update(awq=None, gptqmodel=None, optimum=None, accelerate=None)\n"
        "import kernels_py, transformers\n"
        "model = kernels_py.load_model(sys.argv[1], device='cpu')\n"
        "print(type(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING['awq']()).__name__)"
    )
    command = [sys.executable, "-c", program, make_pair(tmp_path).packed]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "AwqConfig\n", result.stderr


def test_the_rest_of_the_package_needs_no_transformers(tmp_path):
    program = (
        "import sys; sys.modules.update(transformers=None, safetensors=None, huggingface_hub=None)\n"
        "import kernels_py, kernels_py._cli\n"
        "print(kernels_py.RowParallelLinear.__name__)\n"
        "kernels_py.load_model"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "RowParallelLinear\n"
    assert "ImportError: kernels_py.load_model needs transformers" in result.stderr
