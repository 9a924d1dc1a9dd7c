"""Models of 8, 3 and 2-bit integers, FP8 and FP4, against their dense twins."""

import json

import pytest
import torch
import transformers

from checkpoints import (
    LLAMA,
    assert_is_twin,
    assert_saves_what_it_read,
    edit_config,
    logits_of,
    make_pair,
    ops_called,
    read_config,
    read_tensors,
    some_tokens,
    token_errors,
    write_tensors,
)
from generating import padded_prompt, turn
from kernels_py import load_model
from number_types import FP8
from other_formats import KINDS, compressed, config_group, stream
from structures import gpt_oss
from support import BF16, FP16, Recorder, assert_same, relative_error

ONE_OF_EACH_TYPE = ["gptq-8", "gptq-3", "gptq-2", "fp8-block", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_its_twin_and_saves_what_it_read(tmp_path, device, kind):
    """With biases, a tied head, and blocks of FP8 that end early."""
    pair = make_pair(tmp_path, KINDS[kind], "qwen2", intermediate_size=320, shards=2)
    model = load_model(pair.packed, device=device)
    assert_is_twin(model, pair)
    assert_saves_what_it_read(model, pair)
    assert_is_twin(load_model(pair.packed, device=device, dtype=BF16), pair)


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_TYPE, "mixed", "act_order-8"])
def test_experts_run_as_grouped_gemms(tmp_path, device, kind):
    pair = make_pair(tmp_path, KINDS[kind], "qwen3_moe", moe_intermediate_size=96)
    model = load_model(pair.packed, device=device)
    turn(model, pair.twin(device), padded_prompt(device), share=0.75)
    with Recorder() as recorder:
        logits_of(model)
    assert ops_called(recorder).count("tiled_grouped_gemm") == 2
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_TYPE, "mixed"])
def test_generate_is_its_twin(tmp_path, device, kind):
    pair = make_pair(tmp_path, KINDS[kind])
    turn(load_model(pair.packed, device=device), pair.twin(device), padded_prompt(device))


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_siblings_share_a_matmul_though_their_scales_differ(tmp_path, kind):
    model = load_model(make_pair(tmp_path, KINDS[kind]).packed, device="cpu")
    with Recorder() as recorder:
        logits_of(model)
    assert ops_called(recorder).count("tiled_gemm") == 4 * LLAMA["num_hidden_layers"]


@pytest.mark.parametrize("kind", ["mixed", "act_order-8"])
def test_gradients_pass_through(tmp_path, device, kind):
    pair, tokens = make_pair(tmp_path, KINDS[kind]), some_tokens(device)
    models = load_model(pair.packed, device=device), pair.twin(device)
    for model in models:
        model.get_input_embeddings().requires_grad_()
        (100 * model(tokens, labels=tokens).loss).backward()
    assert relative_error(*(model.get_input_embeddings().weight.grad for model in models)) < 0.01


def test_a_state_dict_brings_other_weights_but_no_dense_ones(tmp_path):
    first, second = (make_pair(tmp_path / name, KINDS["fp8"]) for name in "ab")
    model, other = (load_model(pair.packed, device="cpu") for pair in (first, second))
    model.load_state_dict(other.state_dict())
    assert_same(logits_of(model), logits_of(other))
    with pytest.raises(RuntimeError, match="weight is float32, not float8_e4m3fn"):
        model.load_state_dict(second.twin().state_dict(), strict=False)


@pytest.mark.usefixtures("patched")
def test_modelopts_config_may_lie_in_its_own_file_alone(tmp_path):
    pair = make_pair(tmp_path, KINDS["modelopt-fp8"])
    edit_config(pair.packed, quantization_config=None)
    (pair.packed / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_is_twin(load_model(pair.packed, device="cpu"), pair)
    assert_is_twin(transformers.AutoModelForCausalLM.from_pretrained(pair.packed), pair)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_gpt_oss_is_what_transformers_dequantizes(tmp_path, device, dtype):
    pair = gpt_oss(tmp_path)
    model = load_model(pair.packed, device=device, dtype=dtype)
    for options in {}, {"disable_compile": True}:
        turn(model, pair.twin(device), padded_prompt(device), share=0.75, **options)


@pytest.mark.usefixtures("patched")
def test_gpt_oss_trains_in_turns_and_saves_what_it_read(tmp_path):
    pair = gpt_oss(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(pair.packed)
    x, chosen, shares = torch.randn(5, 96).to(BF16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    expected = pair.twin().model.layers[0].mlp.experts(x.float(), chosen, shares)
    assert (
        relative_error(
            model.model.layers[0].mlp.experts(x.requires_grad_(), chosen, shares).detach(), expected.detach()
        )
        < 0.02
    )
    assert_saves_what_it_read(model, pair)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt of 'e5m2' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "blocks of 64 outputs are not supported"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "the two sides of a block"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "calls for weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "calls for weight_scale_2"),
        ({"quant_method": "mxfp4"}, "the quantization config leaves it out"),
        (compressed(config_group("pack-quantized", "int", 5, "channel")), "5-bit int weights"),
        (
            compressed(config_group("float-quantized", "float", 8, "tensor", symmetric=False)),
            "asymmetric 8-bit float",
        ),
        (
            compressed(config_group("mxfp8-quantized", "float", 8, "group")),
            "'mxfp8-quantized' is not supported",
        ),
        (
            compressed(
                config_group("int-quantized", "int", 8, "tensor", symmetric=True)
                | {"input_activations": {"num_bits": 8}}
            ),
            "weight is float8_e4m3fn",
        ),
        (None, "holds packed tensors"),
    ],
)
def test_it_is_refused_by_name(tmp_path, refusal, config, message):
    pair = make_pair(tmp_path, KINDS["fp8-tensor"])
    edit_config(pair.packed, quantization_config=config)
    refusal(pair.packed, message)


@pytest.mark.parametrize(("kind", "shape"), [("gptq-8", []), ("fp8-tensor", [256])])
def test_an_input_scale_that_is_no_activations_range_is_refused(tmp_path, refusal, kind, shape):
    pair = make_pair(tmp_path, KINDS[kind])
    write_tensors(
        pair.packed,
        read_tensors(pair.packed) | {"model.layers.0.mlp.down_proj.input_scale": torch.ones(shape)},
    )
    refusal(pair.packed, "it has a tensor input_scale")


@pytest.mark.parametrize("bits", [8, 3, 2])
def test_one_other_zero_point_contradicts_a_symmetric_config(tmp_path, bits):
    pair = make_pair(tmp_path, KINDS[f"gptq-{bits}"])
    edit_config(pair.packed, quantization_config=KINDS[f"gptq-{bits}"].config | {"sym": True})
    tensors = read_tensors(pair.packed)
    for key in [key for key in tensors if key.endswith("qzeros")]:
        zeros = torch.full(tensors[key.replace("qzeros", "scales")].shape, 2 ** (bits - 1))
        zeros[-1, -1] -= int(key.startswith("model.layers.1.mlp.down_proj"))
        tensors[key] = stream(zeros - 1, bits)
    write_tensors(pair.packed, tensors)
    with pytest.raises(ValueError, match=r"1\.mlp\.down_proj: the config calls it symmetric"):
        load_model(pair.packed, device="cpu")


@pytest.mark.usefixtures("patched")
def test_transformers_dequantizes_gpt_oss_if_it_is_asked_to(tmp_path):
    pair, asked = gpt_oss(tmp_path), transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(pair.packed, quantization_config=asked)
    assert_same(*(each.model.layers[0].mlp.experts.down_proj.float() for each in (model, pair.twin())))


def test_convert_reads_gpt_oss(tmp_path, convert, device):
    pair = gpt_oss(tmp_path)
    model = load_model(convert(pair.packed, "int8", "--device", device), device=device, dtype=FP16)
    assert "Rounded 12 of them a second time" in convert.out
    assert token_errors(logits_of(model).float(), logits_of(pair.twin(device))).median() < 0.02


def test_fp8_experts_in_one_tensor_are_refused(tmp_path, refusal):
    pair = gpt_oss(tmp_path)
    write_tensors(
        pair.dense, {key: t.to(FP8) if t.dim() == 3 else t for key, t in read_tensors(pair.dense).items()}
    )
    edit_config(pair.dense, quantization_config={"quant_method": "fp8"})
    refusal(pair.dense, "no layer has a packed weight")


@pytest.mark.parametrize(("name", "most"), [("int8", 0.03), ("fp8", 0.15)])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_convert_rounds_a_dense_model_to_8_bits(tmp_path, cli, device, name, dtype, most):
    pair = make_pair(tmp_path, dtype=dtype, group_size=lambda _: None)
    status, output, error = cli("convert", pair.dense, tmp_path / name, "--format", name, "--device", device)
    assert (status, "14 layers to 8 bits" in output) == (0, True), error
    assert read_config(tmp_path / name)["quantization_config"]["quant_method"] == "compressed-tensors"
    model = load_model(tmp_path / name, device=device, dtype=FP16)
    assert relative_error(logits_of(model), logits_of(pair.twin(device))) < most
