"""Checkpoints whose packed layers are not simply the model's linear layers."""

import pytest
import torch
import transformers

from checkpoints import (
    GROUP,
    KINDS,
    LOGIT_ERRORS,
    VOCABULARY,
    assert_is_twin,
    assert_same_tensors,
    assert_saves_what_it_read,
    compressed,
    edit_config,
    logits_of,
    make_pair,
    random_layer,
    read_tensors,
    some_tokens,
    token_errors,
    write_tensors,
)
from generating import padded_prompt, turn
from kernels_py import load_model
from structures import STACKING_FAMILIES, save_with_random_experts, split_projections, stacking_family
from support import FP16, assert_same, relative_error

TABLE, ROUTER = "model.embed_tokens", "model.layers.0.mlp.gate"


def pack_also(pair, kind, name):
    packed, dense = read_tensors(pair.packed), read_tensors(pair.dense)
    n, k = packed.pop(f"{name}.weight").shape
    layer, weights = random_layer(kind, k, n + -n % 8, GROUP, FP16, torch.randperm(k))
    if n % 8:
        layer |= {key: layer[key][:n] for key in ("weight_packed", "weight_scale")}
        layer["weight_shape"] = torch.tensor([n, k])
    write_tensors(pair.packed, packed | {f"{name}.{key}": tensor for key, tensor in layer.items()})
    write_tensors(pair.dense, dense | {f"{name}.weight": weights.T[:n].float()})


def load_either_way(pair, way, device):
    if way == "load_model":
        return load_model(pair.packed, device=device)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        pair.packed, device_map=device, output_loading_info=True
    )
    assert not any(report.values())
    return model


either_way = pytest.mark.parametrize("way", ["load_model", "from_pretrained"])


@either_way
@pytest.mark.parametrize(
    ("kind", "name", "experts"),
    [("awq", "qwen3_moe", 8), ("act_order", "mixtral", 8), ("compressed", "qwen3_moe", 6)],
)
@pytest.mark.usefixtures("patched")
def test_a_packed_router(tmp_path, device, convert, way, kind, name, experts):
    count = {"num_local_experts" if name == "mixtral" else "num_experts": experts}
    pair = make_pair(tmp_path, kind, name, **count)
    pack_also(pair, kind, ROUTER.replace("mlp", "block_sparse_moe") if name == "mixtral" else ROUTER)
    model = load_either_way(pair, way, device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)
    assert_is_twin(load_model(convert(pair.packed, "gptq_v2"), device=device), pair)
    assert "so it is dequantized" in convert.out


@either_way
@pytest.mark.parametrize(
    ("name", "vocabulary"), [("llama", VOCABULARY + 3), ("qwen2", VOCABULARY), ("gemma2", VOCABULARY)]
)
@pytest.mark.usefixtures("patched")
def test_a_packed_embedding_tied_or_not(tmp_path, device, way, name, vocabulary):
    pair, config = make_pair(tmp_path, "compressed", name, vocab_size=vocabulary), compressed()
    config["config_groups"]["group_0"]["targets"] += ["Embedding"]
    edit_config(pair.packed, quantization_config=config)
    pack_also(pair, "compressed", TABLE)
    model = load_either_way(pair, way, device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name != "llama")
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)

    model.model.embed_tokens.weight.data[1:9] += 1
    model.save_pretrained(tmp_path / "trained")
    assert_same(logits_of(load_model(tmp_path / "trained", device=device)), logits_of(model))


@either_way
@pytest.mark.parametrize(
    ("name", "left"),
    [("mixtral", "experts.1.w1"), ("qwen3_moe", "experts.0."), ("qwen3_moe", "experts.3.down")],
)
@pytest.mark.usefixtures("patched")
def test_an_expert_that_is_left_dense(tmp_path, device, convert, way, name, left):
    pair = make_pair(tmp_path, "gptq", name, group_size=lambda layer: None if left in layer else GROUP)
    model = load_either_way(pair, way, device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)
    model.load_state_dict(model.state_dict())
    assert_is_twin(load_model(convert(pair.packed, "awq"), device=device), pair)


@pytest.mark.parametrize("kind", ["awq", "act_order", "compressed", "dense"])
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma4_text", "granitemoe", "nemotron_h"])
@torch.no_grad()
def test_experts_stored_one_by_one_in_families_that_stack_them(tmp_path, device, convert, name, kind):
    twin = stacking_family(name).eval().half().float()
    twin.config.use_cache = False  # Nemotron-H has no attention here
    twin.save_pretrained(folder := tmp_path / "packed")
    tensors = {
        key: t.half()
        for key, t in read_tensors(folder).items()
        if "experts." not in key.replace("_experts", "") and "put_linear" not in key
    }
    path, experts = next((path, each) for path, each in twin.named_modules() if path.endswith(".experts"))
    stored = path.replace("model.", "backbone.") if name == "nemotron_h" else path
    for number in range(4):
        first = (
            experts.up_proj[number, None] if name == "nemotron_h" else experts.gate_up_proj[number].chunk(2)
        )
        roles = ["gate_proj", "up_proj", "down_proj"][-len(first) - 1 :]
        for role, weight in zip(roles, [*first, experts.down_proj[number]], strict=True):
            n, k = weight.shape
            layer, values = random_layer(kind.replace("dense", "awq"), k, n, GROUP, FP16, torch.randperm(k))
            weight.copy_(values.T)
            layer = {"weight": weight.half()} if kind == "dense" else layer
            tensors |= {f"{stored}.{number}.{role}.{key}": tensor for key, tensor in layer.items()}
    write_tensors(folder, tensors)
    if kind == "dense":
        folder = convert(folder, "awq", "--group-size", GROUP)
        tensors = read_tensors(folder)
        assert f"{stored}.3.down_proj.qweight" in tensors
    else:
        edit_config(folder, quantization_config=KINDS[kind])

    model, x = load_model(folder, device=device), torch.randn(9, experts.down_proj.shape[1]).half()
    routing = torch.rand(9, 4).topk(2)
    got = model.get_submodule(path)(x.to(device), routing.indices.to(device), routing.values.to(device))
    error = relative_error(got.cpu(), experts(x.float(), routing.indices, routing.values))
    assert error < (0.2 if kind == "dense" else 2**-9)  # rounded once more, with other zero points
    if kind != "dense":
        assert relative_error(logits_of(model).cpu(), logits_of(twin)) < LOGIT_ERRORS[FP16]
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)


@pytest.mark.parametrize("name", STACKING_FAMILIES)
def test_convert_packs_experts_that_are_stored_as_one_tensor(tmp_path, device, convert, name):
    twin = save_with_random_experts(name, tmp_path / "dense")
    assert any(tensor.dim() == 3 for tensor in read_tensors(tmp_path / "dense").values())
    tensors = read_tensors(folder := convert(tmp_path / "dense", "int8"))
    assert "Left" not in convert.out
    assert not any(tensor.dim() == 3 for tensor in tensors.values())
    assert sum(".experts." in key and key.endswith("weight_packed") for key in tensors) == 12

    model, expected = load_model(folder, device=device), logits_of(twin)
    with_gradient = model(some_tokens(device)).logits.detach()  # the experts then take turns
    for logits in logits_of(model), with_gradient:
        assert (
            token_errors(logits.float().cpu(), expected).median() < 0.02
        )  # a near tie may send one elsewhere
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)


@pytest.mark.parametrize("format_name", ["awq", "gptq", "compressed-tensors", "fp8"])
@pytest.mark.parametrize("name", ["llama4_text", "gpt_oss"])
def test_unstacked_experts_generate_in_each_format(tmp_path, device, convert, name, format_name):
    twin = save_with_random_experts(name, tmp_path / "dense")
    model = load_model(
        convert(tmp_path / "dense", format_name, *["--group-size", 32] * (format_name != "fp8")),
        device=device,
    )
    assert token_errors(logits_of(model).float().cpu(), logits_of(twin)).median() < 0.25
    turn(model, model, padded_prompt(device), share=0.75)


def test_experts_that_a_format_cannot_hold_stay_one_tensor(tmp_path, convert):
    config = stacking_family("granitemoe").config
    config.intermediate_size = 40
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(tmp_path / "dense")
    folder = convert(tmp_path / "dense", "awq")
    assert "K = 40 is not a multiple" in convert.out
    assert sum(tensor.dim() == 3 for tensor in read_tensors(folder).values()) == 2
    assert logits_of(load_model(folder, device="cpu")).isfinite().all()


def test_convert_reports_experts_that_it_leaves_dense(tmp_path, convert):
    stacking_family("jetmoe").half().save_pretrained(tmp_path / "dense")
    convert(tmp_path / "dense", "awq")
    assert "Left 4 layers dense" in convert.out
    assert "its experts are one tensor, in an unknown form" in convert.out


@either_way
@pytest.mark.parametrize("name", ["phi3", "glm4"])
@pytest.mark.usefixtures("patched")
def test_fused_projections_that_exllamav2_splits(tmp_path, device, way, name):
    pair = split_projections(tmp_path, name, "exl2")
    model = load_either_way(pair, way, device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)


def test_a_split_projection_needs_all_its_parts(tmp_path, refusal):
    folder = split_projections(tmp_path, "phi3", "exl2").packed
    write_tensors(
        folder, {key: t for key, t in read_tensors(folder).items() if "1.self_attn.k_proj" not in key}
    )
    refusal(
        folder, "model.layers.1.self_attn.qkv_proj must be stored whole, or as all of q_proj, k_proj, v_proj"
    )


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (
            {
                "lm_head.weight": torch.ones(VOCABULARY, 128, dtype=torch.int8),
                "lm_head.weight_scale": torch.ones(VOCABULARY, 1),
            },
            "lm_head: the config calls for qweight and qzeros and scales, which the checkpoint lacks",
        ),
        (
            {"lm_head.weight_scale": torch.ones(1)},
            "a tensor lm_head.weight_scale, which the config gives no meaning",
        ),
        (
            {f"{TABLE}.weight.absmax": torch.ones(1)},
            f"a tensor {TABLE}.weight.absmax, which the config gives no",
        ),
        (
            {"model.layers.0.mlp.up_proj.input_quantizer._pre_quant_scale": torch.ones(128)},
            "_pre_quant_scale, which",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_tensors_that_nothing_explains_are_refused(tmp_path, refusal, added, message):
    folder = make_pair(tmp_path).packed
    write_tensors(folder, read_tensors(folder) | added)
    refusal(folder, message)


def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path):
    pair = make_pair(tmp_path)
    write_tensors(pair.packed, read_tensors(pair.packed) | {"lm_head.bias": torch.zeros(VOCABULARY).half()})
    assert_is_twin(load_model(pair.packed, device="cpu"), pair)
    write_tensors(pair.packed, read_tensors(pair.packed) | {"lm_head.bias": torch.ones(VOCABULARY).half()})
    with pytest.raises(ValueError, match=r"a tensor lm_head\.bias, which the config gives no meaning"):
        load_model(pair.packed, device="cpu")
