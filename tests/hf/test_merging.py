"""peft's merges, into packed layers."""

import copy
import json
import weakref

import pytest
import torch
import transformers
from torch import nn

from adapting import assert_gives, peft, randomized, with_lora
from checkpoints import (
    KINDS,
    assert_same_tensors,
    edit_config,
    logits_of,
    make_pair,
    ops_called,
    read_config,
    read_tensors,
    some_tokens,
)
from generating import padded_prompt, turn
from kernels_py import load_model
from kernels_py._checkpoints.scheme import read_scheme
from kernels_py._hf.modules.linear import PackedLinear
from other_formats import KINDS as OTHER_KINDS
from support import BF16, FP16, Recorder, assert_same, relative_error

SOME = ["q_proj", "up_proj"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    return make_pair(tmp_path_factory.mktemp("qwen2"), "awq", "qwen2")


def packed_names(model):
    return {path.rpartition(".")[2] for path, each in model.named_modules() if isinstance(each, PackedLinear)}


def merge_save_and_load(adapted, folder, **options):
    """Returns the merged model and the loaded one."""
    expected = logits_of(adapted.eval())
    merged = adapted.merge_and_unload(**options)
    assert_gives(merged, expected)
    merged.save_pretrained(folder)
    assert_gives(loaded := load_model(folder, device=merged.device), expected)
    return merged, loaded


@pytest.mark.parametrize(
    "kind",
    [
        *("awq", "awq_gemv", "awq_gemv_fast", "act_order", "compressed", "exl2"),
        *("act_order-8", "mixed", "fp8-tensor", "modelopt-mixed"),
    ],
)
def test_only_the_adapted_layers_become_dense(tmp_path, device, kind):
    pair = make_pair(tmp_path, OTHER_KINDS.get(kind, kind))
    model = load_model(pair.packed, device=device)
    before, adapted = logits_of(model), with_lora(model, SOME)
    assert relative_error(logits_of(adapted), before) > 0.05
    for each in merge_save_and_load(adapted, tmp_path / "saved"):
        assert type(each.model.layers[1].self_attn.q_proj) is nn.Linear
        assert packed_names(each) - {"lm_head"} == {"k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"}
    saved, read = (
        {key: tensor for key, tensor in read_tensors(folder).items() if key.split(".")[-2] not in SOME}
        for folder in (tmp_path / "saved", pair.packed)
    )
    assert_same_tensors(saved, read)
    if kind != "exl2":  # whose config names no layers
        is_dense = read_scheme(read_config(tmp_path / "saved")["quantization_config"]).dense_by_config()
        assert is_dense("model.layers.1.self_attn.q_proj")
        assert not is_dense("model.layers.1.self_attn.k_proj")


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_the_sum_is_rounded_once(pair, device, dtype):
    exact = with_lora(pair.twin(device)).merge_and_unload().model.layers[0].mlp.up_proj.weight
    adapted = with_lora(load_model(pair.packed, device=device, dtype=dtype))
    assert_same(adapted.merge_and_unload(safe_merge=True).model.layers[0].mlp.up_proj.weight, exact.to(dtype))


@pytest.mark.parametrize(
    ("kind", "name"), [("gptq", "qwen2"), ("gptq", "gpt2"), ("awq", "gpt_neox"), ("fp8-tensor", "llama")]
)
def test_with_nothing_packed_left_it_is_an_ordinary_checkpoint(tmp_path, device, kind, name):
    """Conv1D is stored transposed, AWQ scales GPT-NeoX's activation, and FP8 has ranges of inputs."""
    folder = make_pair(tmp_path, OTHER_KINDS.get(kind, kind), name).packed
    (folder / "quantize_config.json").write_text(json.dumps(read_config(folder)["quantization_config"]))
    merged, _ = merge_save_and_load(with_lora(load_model(folder, device=device)), folder)
    assert "quantization_config" not in read_config(folder)
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_gives(plain, logits_of(merged))


@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("qwen2", ["k_proj", "gate_proj"], {"use_rslora": True, "alpha_pattern": {"k_proj": 3}}),
        ("qwen2", ["q_proj", "v_proj"], {"lora_bias": True, "layers_to_transform": [1]}),
        ("qwen2", ["v_proj", "embed_tokens"], {}),  # which is tied to the head
        ("qwen2", ["v_proj", "lm_head"], {}),
        ("qwen2", ["v_proj"], {"modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", ["c_attn"], {}),
        ("mixtral", ["q_proj", "k_proj", "v_proj", "o_proj"], {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_kinds_of_adapter(tmp_path, device, name, targets, options):
    model = load_model(make_pair(tmp_path, "gptq", name).packed, device=device)
    merge_save_and_load(with_lora(model, targets, **options), tmp_path / "saved")


@pytest.mark.parametrize("targets", [["lm_head"], ["q_proj"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_packed_head_that_the_config_calls_tied(tmp_path, targets):
    folder = make_pair(tmp_path, "exl2").packed
    edit_config(folder, tie_word_embeddings=True)
    adapted = with_lora(load_model(folder, device="cpu"), targets)
    expected = logits_of(adapted)
    adapted.merge_and_unload().save_pretrained(tmp_path / "saved")
    assert_gives(load_model(tmp_path / "saved", device="cpu"), expected)


def test_autorounds_config(tmp_path):
    folder = make_pair(tmp_path, "gptq_v2").packed
    edit_config(
        folder,
        quantization_config=KINDS["gptq"] | {"quant_method": "auto-round", "packing_format": "auto_round"},
    )
    merge_save_and_load(with_lora(load_model(folder, device="cpu"), SOME), tmp_path / "saved")
    extra = read_config(tmp_path / "saved")["quantization_config"]["extra_config"]
    assert extra["model.layers.0.mlp.up_proj"]["bits"] == 16


@pytest.mark.usefixtures("patched")
def test_from_pretrained_and_pefts_preparation(pair, tmp_path, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(pair.packed, device_map=device)
    merge_save_and_load(with_lora(peft.prepare_model_for_kbit_training(model), SOME), tmp_path)


def test_another_kind_of_tuner(pair, tmp_path):
    config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    adapted = randomized(peft.get_peft_model(load_model(pair.packed, device="cpu"), config))
    merge_save_and_load(adapted, tmp_path)


def test_several_adapters(pair, device):
    adapted = with_lora(load_model(pair.packed, device=device), SOME)
    first = logits_of(adapted)
    adapted.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    adapted.set_adapter("other")
    randomized(adapted, 1).base_model.set_adapter(["default", "other"])
    both = logits_of(adapted)
    merged = copy.deepcopy(adapted).merge_and_unload(adapter_names=["default"])
    assert_gives(merged, first)
    assert "v_proj" in packed_names(merged)
    assert_gives(copy.deepcopy(adapted).merge_and_unload(), both)
    adapted.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="additionally merging other"):
        assert_gives(adapted.merge_and_unload(), both)


def test_unmerging_gives_back_the_same_bits(pair, device):
    adapted = with_lora(load_model(pair.packed, device=device), ["k_proj", "gate_proj", "up_proj"])
    state, expected = adapted.state_dict(), logits_of(adapted)
    with torch.inference_mode():
        adapted.merge_adapter()
    assert_gives(adapted, expected)
    adapted.unmerge_adapter()
    assert_same_tensors(adapted.state_dict(), state)
    assert_same(logits_of(adapted), expected)
    adapted(some_tokens(device)).logits.sum().backward()


@pytest.mark.parametrize("target", ["q_proj", "k_proj", "v_proj", "gate_proj"])
def test_disabling_a_merged_adapter_unmerges_it_within_the_next_call(pair, target):
    expected = logits_of(model := load_model(pair.packed, device="cpu"))
    adapted = with_lora(model, [target]).eval()
    adapted.merge_adapter()
    with adapted.disable_adapter():
        assert relative_error(logits_of(adapted), expected) < 0.002
    adapted.merge_adapter()
    with adapted.disable_adapter():
        adapted.generate(**padded_prompt("cpu"), max_new_tokens=3)
    assert_same(logits_of(adapted.unload()), expected)


@pytest.mark.parametrize("base", ["packed", "dense"])
@pytest.mark.parametrize(
    ("targets", "options"),
    [(["lm_head"], {}), (["embed_tokens"], {}), (["k_proj"], {"trainable_token_indices": [3, 4]})],
)
def test_a_tied_embedding(pair, tmp_path, base, targets, options):
    model = load_model(getattr(pair, base), device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    merge_save_and_load(with_lora(model, targets, **options), tmp_path)


def test_the_rest_share_a_matmul_and_the_old_one_is_freed(pair):
    model = load_model(pair.packed, device="cpu")
    old = weakref.ref(model.model.layers[0].self_attn.q_proj)
    model.generate(some_tokens(), max_new_tokens=2)
    merged = with_lora(model, SOME).merge_and_unload()
    assert old() is None
    with torch.no_grad(), Recorder() as recorder:
        merged(some_tokens())
    assert ops_called(recorder).count("awq_gemm") == 2 * 4
    merged.load_state_dict(merged.state_dict())


@pytest.mark.parametrize("targets", [["k_proj", "up_proj"], "all-linear"])
def test_generate_follows_each_change(pair, device, counts, targets):
    model, prompt = load_model(pair.packed, device=device), padded_prompt(device)
    turn(model, pair.twin(device), prompt, tokens=4)
    adapted, twin = with_lora(model, targets).eval(), with_lora(pair.twin(device), targets).eval()
    for change in adapted.merge_adapter, adapted.unmerge_adapter, adapted.merge_and_unload:
        change()
        turn(model, twin, prompt, tokens=4)
    assert counts["steps"] == 4 * 3


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("fault", ["has no bias to merge it into", "not finite in float16"])
def test_a_merge_that_fails_changes_nothing(pair, fault):
    adapted = with_lora(load_model(pair.packed, device="cpu"), SOME, lora_bias="bias" in fault)
    adapted.base_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight.data[0] = 1e7
    state = adapted.state_dict()
    with pytest.raises(ValueError, match=fault):
        adapted.merge_and_unload()
    assert_same_tensors(adapted.state_dict(), state)


@pytest.mark.parametrize(("base", "targets"), [("packed", SOME), ("dense", SOME), ("packed", ["lm_head"])])
def test_it_is_not_saved_beside_its_adapter(pair, tmp_path, base, targets):
    adapted = with_lora(load_model(getattr(pair, base), device="cpu"), targets)
    adapted.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="once more"):
        adapted.merge_and_unload().save_pretrained(tmp_path)
