import errno
import json
import os
import signal
import stat

import pytest
import torch
import transformers

from checkpoints import (
    FOUR_BIT_FORMATS,
    GROUP,
    LOGIT_ERRORS,
    SHAPE,
    assert_is_twin,
    assert_same_tensors,
    awq,
    edit_config,
    gptq,
    make_pair,
    read_config,
    read_tensors,
    some_tokens,
    write_tensors,
)
from kernels_py import load_model
from kernels_py._checkpoints.output import Output
from support import BF16, FP16, relative_error


@pytest.fixture
def refusal(cli, tmp_path):
    def run(source, *options, output=tmp_path / "out"):
        before = contents_of(tmp_path)
        status, _, err = cli("convert", source, output, "--device", "cpu", *options)
        assert (status, contents_of(tmp_path)) == (1, before)
        return err

    return run


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("kind", "own", "target"),
    [
        (kind, own, target)
        for kind, own in {
            "awq": "awq",
            "awq_gemv": "awq_gemv",
            "gptq_v2": "gptq_v2",
            "compressed": "compressed-tensors",
        }.items()
        for target in FOUR_BIT_FORMATS
        if target != "gptq"  # these have zero points of 0
    ]
    + [("awq_symmetric", "awq", "gptq")],
)
def test_there_and_back_gives_the_same_bits(tmp_path, convert, kind, own, target):
    pair = make_pair(tmp_path, kind, "qwen2", shards=3)
    before = contents_of(pair.packed)
    there = convert(pair.packed, target)
    assert "Converting: 100%" in convert.err
    assert len(list(there.glob("*.safetensors"))) == 3
    assert_is_twin(load_model(there, device="cpu"), pair)
    assert_same_tensors(read_tensors(convert(there, own)), read_tensors(pair.packed))
    assert contents_of(pair.packed) == before


@pytest.mark.gpu
@pytest.mark.parametrize("target", FOUR_BIT_FORMATS)
def test_a_gpu_repacks_as_the_cpu_does(tmp_path, convert, target):
    source = make_pair(tmp_path, "compressed_symmetric" if target == "gptq" else "compressed").packed
    assert_same_tensors(*(read_tensors(convert(source, target, device=device)) for device in ("cuda", "cpu")))


def test_act_order_and_symmetry_carry_over(tmp_path, convert):
    pair = make_pair(tmp_path / "a", "compressed_act_order")
    there = convert(pair.packed, "gptq_v2")
    assert read_config(there)["quantization_config"].items() >= {"desc_act": True, "sym": False}.items()
    assert_is_twin(load_model(there, device="cpu"), pair)

    pair = make_pair(tmp_path / "b", "compressed_symmetric")
    there = convert(pair.packed, "gptq")
    assert read_config(there)["quantization_config"].items() >= {"desc_act": False, "sym": True}.items()
    assert_same_tensors(read_tensors(convert(there, "compressed-tensors")), read_tensors(pair.packed))


def test_layers_with_their_own_settings(tmp_path, convert, refusal):
    sizes = {"model.layers.0.mlp.up_proj": None, "model.layers.1.mlp.up_proj": 64}
    pair = make_pair(tmp_path, "gptq", group_size=lambda name: sizes.get(name, GROUP))
    edit_config(pair.packed, quantization_config=gptq(dynamic={r".*1\.mlp\.up": {"group_size": 64}}))
    there = convert(pair.packed, "compressed-tensors")
    assert read_config(there)["quantization_config"]["ignore"] == ["lm_head", "model.layers.0.mlp.up_proj"]
    assert_is_twin(load_model(convert(there, "gptq_v2"), device="cpu"), pair)
    assert "an AWQ config has one group size, but the layers have [32, 64]" in refusal(pair.packed)


@pytest.mark.parametrize("target", FOUR_BIT_FORMATS)
@pytest.mark.parametrize(("name", "count"), [("qwen2", 14), ("gpt2", 8), ("qwen2_moe", 19)])
@torch.no_grad()
def test_rounding_moves_no_weight_by_more_than_half_a_step(tmp_path, convert, device, name, count, target):
    if (name, target) == ("gpt2", "compressed-tensors"):
        pytest.skip("refused, as another test shows")
    pair = make_pair(tmp_path, "awq", name, dtype=BF16)
    model = load_model(
        convert(pair.dense, target, "--group-size", 64, device=device), device=device, dtype=FP16
    )
    assert f"Packed {count} layers to 4 bits, group size 64." in convert.out
    twin, eye = pair.twin(device), torch.eye(128, device=device)
    path = "transformer.h.1.mlp.c_fc" if name == "gpt2" else "model.layers.0.self_attn.v_proj"
    got, expected = (
        layer(eye) - layer(0 * eye) for layer in (each.get_submodule(path) for each in (model, twin))
    )
    groups = expected.unflatten(0, (2, 64))
    step = (groups.amax(1).clamp(min=0) - groups.amin(1).clamp(max=0)) / 15
    if target == "gptq" or (name, target) == ("qwen2_moe", "compressed-tensors"):  # symmetric
        step = torch.maximum(groups.amax(1) / 7.5, groups.amin(1) / -8.5)
    assert ((got - expected).abs() <= 0.5 * step.repeat_interleave(64, 0) + 2e-3).all()  # the bias rounds too
    tokens = some_tokens(device)
    assert (
        torch.cosine_similarity(model(tokens).logits.flatten().float(), twin(tokens).logits.flatten(), 0)
        > 0.9
    )


def test_the_group_size_suits_the_model_and_the_rest_is_reported(tmp_path, convert):
    pair = make_pair(tmp_path / "a", intermediate_size=192)
    assert read_config(convert(pair.dense, "awq"))["quantization_config"]["group_size"] == 64
    there = convert(pair.dense, "awq", "--group-size", 128)
    assert (
        "Left 2 layers dense, such as model.layers.0.mlp.down_proj: K = 192 is not a multiple" in convert.out
    )
    assert read_config(there)["quantization_config"]["modules_to_not_convert"] == ["mlp.down_proj"]
    assert type(load_model(there, device="cpu").model.layers[0].mlp.down_proj) is torch.nn.Linear


def test_a_vision_tower_stays_dense(tmp_path, convert):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**shape, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**shape, vocab_size=97),
        image_token_index=96,
    )
    dense = transformers.LlavaForConditionalGeneration(config).half()
    dense.save_pretrained(tmp_path / "dense")
    there = convert(tmp_path / "dense", "awq")
    assert "Packed 7 layers" in convert.out
    model = load_model(there, device="cpu")
    inputs = {"input_ids": torch.tensor([[96] * 4 + [5, 6]]), "pixel_values": torch.randn(1, 3, 8, 8).half()}
    assert (
        torch.cosine_similarity(*(each(**inputs).logits.flatten().float() for each in (model, dense)), 0)
        > 0.98
    )
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), read_tensors(there))
    assert_the_library_agrees(
        convert(there, "compressed-tensors"), transformers.LlavaForConditionalGeneration
    )


@torch.no_grad()
def assert_the_library_agrees(folder, model_class):
    pytest.importorskip("compressed_tensors")
    theirs = model_class.from_pretrained(folder, dtype=torch.float32)(some_tokens()).logits
    assert relative_error(load_model(folder, device="cpu")(some_tokens()).logits, theirs) < LOGIT_ERRORS[FP16]


def test_compressed_tensors_reads_a_rounded_moe(tmp_path, convert):
    dense = make_pair(tmp_path, "awq", "qwen3_moe").dense
    assert_the_library_agrees(convert(dense, "compressed-tensors"), transformers.AutoModelForCausalLM)


def test_a_model_that_initializes_biases_by_name(tmp_path, convert):
    config = transformers.RecurrentGemmaConfig(
        **SHAPE, intermediate_size=256, block_types=["recurrent", "attention"]
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=FP16).save_pretrained(tmp_path / "dense")
    there = convert(tmp_path / "dense", "awq")
    state = load_model(there, device="cpu").state_dict()
    assert_same_tensors({key: state[key] for key in read_tensors(there)}, read_tensors(there))


def test_the_other_files_come_along_but_no_stale_ones(tmp_path, convert):
    source = make_pair(tmp_path, "gptq", shards=2).packed
    (source / "quantize_config.json").write_text(json.dumps(gptq()))
    for name in "tokenizer.json", "LICENSE", "pytorch_model.bin", "pytorch_model.bin.index.json":
        (source / name).write_text(name)
    there = convert(source, "awq")
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    kept = [
        "LICENSE",
        "config.json",
        "generation_config.json",
        *shards,
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    assert sorted(file.name for file in there.iterdir()) == kept
    assert {file.stat().st_mode for file in there.iterdir()} == {(source / "LICENSE").stat().st_mode}
    assert there.stat().st_mode == source.stat().st_mode
    assert json.loads((there / kept[5]).read_text())["weight_map"].keys() == read_tensors(there).keys()


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        (
            "act_order",
            "llama",
            [],
            "it has act-order or a short last group, which only gptq and gptq_v2 hold",
        ),
        ("act_order", "llama", ["--format", "compressed-tensors"], "it has act-order"),
        ("awq", "gpt2", ["--format", "compressed-tensors"], "cannot pack Conv1D layers"),
        *[
            (
                kind,
                "llama",
                ["--format", "gptq"],
                "a zero point of 0, which readers of gptq differ on; use gptq_v2",
            )
            for kind in ("awq", "awq_gemv", "awq_gemv_fast", "gptq", "gptq_v2", "compressed")
        ],
        ("exl2", "llama", [], "EXL2's mixed widths and scales fit no 4-bit format"),
        ("awq", "falcon", ["--format", "gptq"], "has activation scales, which only AWQ holds"),
        (
            "awq",
            "llama",
            ["--group-size", 64],
            "the input has groups of [32]; another size would take a second",
        ),
        ("awq", "llama", ["--group-size", 0], "--group-size: expected a positive number or -1"),
    ],
)
def test_what_cannot_be_converted(tmp_path, refusal, kind, name, options, message):
    assert message in refusal(make_pair(tmp_path, kind, name).packed, *options)


def test_outputs_that_would_lose_something(tmp_path, refusal, cli):
    pair = make_pair(tmp_path)
    (tmp_path / "link").symlink_to(pair.packed)
    for output in pair.packed, pair.dense, pair.dense / "config.json":
        assert "exists and is not an empty folder" in refusal(pair.packed, output=output)
    for output in pair.packed / "inner", tmp_path / "link" / "inner":
        assert "lies within the input" in refusal(pair.packed, output=output)
    (tmp_path / "empty").mkdir()
    assert cli("convert", pair.packed, tmp_path / "empty", "--device", "cpu")[0] == 0


def test_a_bad_layer_late_in_the_file_leaves_nothing(tmp_path, refusal):
    source = make_pair(tmp_path).dense
    tensors = read_tensors(source)
    tensors["model.layers.1.self_attn.v_proj.weight"][0, 0] = torch.nan
    write_tensors(source, tensors, 3)
    assert "model.layers.1.self_attn.v_proj: weight: expected finite values" in refusal(source)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_being_stopped_leaves_nothing(tmp_path, cli, monkeypatch, number, status):
    source, write = make_pair(tmp_path, shards=3).packed, Output.write_shard
    before = contents_of(tmp_path)

    def write_and_stop(output):
        write(output)
        assert not (tmp_path / "out").exists()
        os.kill(os.getpid(), number)

    monkeypatch.setattr(Output, "write_shard", write_and_stop)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        got = cli("convert", source, tmp_path / "out", "--device", "cpu")[0]
    except SystemExit as stop:
        got = stop.code
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert (got, contents_of(tmp_path)) == (status, before)


def test_gptq_from_a_dense_model_is_symmetric_even_with_outliers(tmp_path, convert):
    source = make_pair(tmp_path).dense
    tensors = read_tensors(source)
    tensors["model.layers.0.mlp.up_proj.weight"][::3, ::128] = 40  # which puts a zero point at 0
    write_tensors(source, tensors)
    there = convert(source, "gptq")
    assert "--format gptq_v2 is more accurate" in convert.out
    config = read_config(there)["quantization_config"]
    assert (config["sym"], "meta" in config) == (True, False)
    words = torch.cat([t.flatten() for key, t in read_tensors(there).items() if key.endswith("qzeros")])
    assert words.unique().tolist() == [0x77777777]


def test_adapters_other_weights_and_subfolders_come_along(tmp_path, convert):
    source = make_pair(tmp_path).packed
    kept = ["adapter_config.json", "adapter_model.safetensors", "value_head.bin", "mm_projector.safetensors"]
    kept += ["pytorch_model_value_head.bin", "speech_tokenizer.onnx", "original/tokenizer.model"]
    kept += ["additional_chat_templates/tools.jinja", "2_Dense/model.safetensors", "2_Dense/config.json"]
    for name in *kept, "consolidated.safetensors", "onnx/model.onnx", ".git/HEAD":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "2_Dense/circle").symlink_to(source)
    there = convert(source, "gptq_v2")
    assert (
        "Left out other copies of the input's weights: consolidated.safetensors, onnx/model.onnx."
        in convert.out
    )
    written = {str(file.relative_to(there)) for file in there.rglob("*") if file.is_file()}
    assert written == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    assert [(there / name).read_text() for name in kept] == kept


def test_scales_that_float16_would_flush_are_kept_or_refused(tmp_path, convert, refusal):
    source, key = (
        make_pair(tmp_path, "compressed", dtype=BF16).packed,
        "model.layers.1.mlp.up_proj.weight_scale",
    )
    tensors = read_tensors(source)
    tensors[key][5] *= 2.0**-20
    write_tensors(source, tensors)
    assert "up_proj: its scales do not fit float16; only compressed-tensors holds them" in refusal(source)
    assert_same_tensors(read_tensors(convert(source, "compressed-tensors")), tensors)


def test_a_folder_that_exists_is_filled_and_not_replaced(tmp_path, cli, monkeypatch):
    pair, folder, rename = make_pair(tmp_path), tmp_path / "volume", os.rename
    folder.mkdir(0o700)
    (folder / "lost+found").mkdir()
    (folder / ".awq-kernels-partial-killed").mkdir()
    before = folder.stat()

    def rename_within_the_volume(source, target):
        if not (source.is_relative_to(folder) and target.parent.is_relative_to(folder)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_within_the_volume)
    assert cli("convert", pair.packed, folder, "--device", "cpu")[0] == 0
    assert (folder.stat().st_ino, stat.S_IMODE(folder.stat().st_mode)) == (before.st_ino, 0o700)
    assert_is_twin(load_model(folder, device="cpu"), pair)


def test_keys_get_the_base_models_prefix(tmp_path, convert):
    """GPT-2's own file lacks it, and GPTQModel finds no layer without."""
    source = make_pair(tmp_path, "awq", "gpt2").dense
    expected = read_tensors(convert(source, "gptq"))
    write_tensors(source, {key.removeprefix("transformer."): t for key, t in read_tensors(source).items()})
    assert_same_tensors(read_tensors(convert(source, "gptq")), expected)


def test_gptq_is_labelled_by_its_zero_points(tmp_path, convert):
    source = make_pair(tmp_path, "awq_symmetric").packed
    assert read_config(convert(source, "gptq"))["quantization_config"]["sym"] is True
    assert "gptq_v2" not in convert.out
    write_tensors(source, {k: t + 1 if k.endswith("qzeros") else t for k, t in read_tensors(source).items()})
    edit_config(source, quantization_config=awq("gemm"))
    assert read_config(convert(source, "gptq"))["quantization_config"]["sym"] is False
    assert "GPTQModel reads those only from --format gptq_v2" in convert.out


def test_dense_weights_that_float16_scales_cannot_resolve(tmp_path, convert, refusal):
    source, key = make_pair(tmp_path).dense, "model.layers.1.mlp.up_proj.weight"
    tensors = {key: tensor.bfloat16() for key, tensor in read_tensors(source).items()}
    write_tensors(source, tensors | {key: tensors[key] * 2.0**-22})
    assert "up_proj: its weights are too small for float16 scales" in refusal(source)
    convert(source, "compressed-tensors")
    write_tensors(source, tensors | {key: tensors[key] * 0})
    convert(source, "awq")
