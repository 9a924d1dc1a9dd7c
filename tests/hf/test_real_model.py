"""SmolLM2 as AutoAWQ, compressed-tensors and `convert` write it, and those libraries reading ours."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from checkpoints import CACHE, assert_same_tensors, read_tensors
from generating import assert_as_stock
from kernels_py import FP8Cache, load_model
from kernels_py._checkpoints.formats import WRITTEN_FORMATS
from kernels_py._cli import main
from real_text import perplexity, quick_dense_layers, tokens_for
from support import BF16, FP16, ROOT, relative_error

pytestmark = pytest.mark.model
each_dtype = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)


def run_autoawq(*arguments):
    if importlib.util.find_spec("awq") is None:
        pytest.skip("needs `pip install --no-deps autoawq==0.2.9`")
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "tests" / "hf" / "autoawq_run.py", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    return [float(value) for value in re.findall(r"^perplexity (\S+)$", result.stdout, re.MULTILINE)]


@pytest.fixture(scope="module")
def calibrated(request, tmp_path_factory):
    """By AutoAWQ. This is slow, so the variable may name a folder that keeps it."""
    folder = Path(os.environ.get("AWQ_KERNELS_TEST_CALIBRATED") or tmp_path_factory.mktemp("calibrated"))
    if not (folder / "tokenizer.json").exists():
        # The tests compare readers of one checkpoint, so a coarser search for its scales will do.
        step = "1" if torch.cuda.is_available() else "5"
        run_autoawq("quantize", request.getfixturevalue("smollm2"), folder, step)
    return folder


def dense_twin(folder):
    """Of an AWQ GEMM checkpoint, in float32, by the format's formula."""

    def nibbles(words):
        return (words[..., None] >> 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) & 15).flatten(1)

    state = read_tensors(folder)
    for name in [key.removesuffix("qweight") for key in state if key.endswith("qweight")]:
        codes, zeros, scales = (
            nibbles(state.pop(f"{name}qweight")),
            nibbles(state.pop(f"{name}qzeros")),
            state.pop(f"{name}scales"),
        )
        weights = (codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None].float()
        state[f"{name}weight"] = weights.flatten(0, 1).T.contiguous()
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    return transformers.LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32
    )


@pytest.fixture(scope="module")
def twin(calibrated):
    return dense_twin(calibrated)


@pytest.fixture(scope="module")
def dense_perplexity(calibrated, twin):
    return functools.cache(lambda device: perplexity(twin.to(device), calibrated))


def assert_close(name, got, expected):
    print(f"{name}: perplexity {got:.3f}, dense {expected:.3f}, {got / expected - 1:+.2%}")
    assert expected < 60  # a model with scrambled weights is in the thousands
    assert got == pytest.approx(expected, rel=0.005)


def converted(source, folder, format_name):
    assert main(["convert", str(source), str(folder / format_name), "--format", format_name]) == 0
    return folder / format_name


@each_dtype
@torch.no_grad()
@quick_dense_layers()
def test_autoawqs_checkpoint_agrees_with_its_dequantized_twin(device, dtype, calibrated, twin):
    model = load_model(calibrated, device=device, dtype=dtype)
    tokens = tokens_for(model, calibrated)
    ours, dense = (
        each(tokens, labels=tokens, output_hidden_states=True) for each in (model, twin.to(device))
    )
    assert_close(f"AutoAWQ in {dtype}", float(ours.loss.exp()), float(dense.loss.exp()))
    cache = model(tokens[:, :-1], use_cache=True)[CACHE]
    decoded = model(tokens[:, -1:], **{CACHE: cache}, output_hidden_states=True).hidden_states[-1]
    assert relative_error(decoded, dense.hidden_states[-1][:, -1:]) < (0.01 if dtype == FP16 else 0.08)
    hidden_error = relative_error(ours.hidden_states[-1], dense.hidden_states[-1])
    print(f"hidden error {hidden_error:.2%}")
    if dtype == FP16:  # bf16's own rounding, over 30 layers, is more than this
        assert hidden_error < 0.01


@pytest.mark.parametrize(
    "format_name", [name for name in WRITTEN_FORMATS if name not in ("gptq", "int8", "fp8", "dense")]
)  # a zero point is 0
def test_each_format_that_convert_writes(tmp_path, device, calibrated, dense_perplexity, format_name):
    model = load_model(converted(calibrated, tmp_path, format_name), device=device)
    assert_close(format_name, perplexity(model, calibrated), dense_perplexity(device.type))


def test_a_rounded_model(tmp_path, smollm2):
    folder = converted(smollm2, tmp_path, "awq")
    got = perplexity(load_model(folder, device="cpu", dtype=FP16), folder)
    assert_close("rounded", got, perplexity(dense_twin(folder), folder))


def test_the_fast_path_gives_the_stock_loops_greedy_text(device, calibrated, counts):
    model, tokenizer = (
        load_model(calibrated, device=device),
        transformers.AutoTokenizer.from_pretrained(calibrated),
    )
    chat = [{"role": "user", "content": "Explain why the sky is blue."}]
    call = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens = assert_as_stock(model, **call, max_new_tokens=24, do_sample=False)
    print(tokenizer.decode(tokens[0]))
    assert counts["steps"] == 23


def test_the_fp8_cache_costs_little(device, calibrated):
    model = load_model(calibrated, device=device)
    plain, fp8 = (perplexity(model, calibrated, **{CACHE: cache}) for cache in (None, FP8Cache(model.config)))
    print(f"perplexity {plain:.3f}, with the FP8 cache {fp8:.3f}")
    assert plain != fp8 < 1.1 * plain


def test_autoawq_reads_what_is_saved_and_converted(tmp_path, calibrated, dense_perplexity):
    load_model(calibrated, device="cpu").save_pretrained(saved := tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(calibrated).save_pretrained(saved)
    assert_same_tensors(read_tensors(saved), read_tensors(calibrated))
    elsewhere = converted(calibrated, tmp_path, "gptq_v2")
    folders = [
        saved,
        *(converted(elsewhere, tmp_path, name) for name in WRITTEN_FORMATS if name.startswith("awq")),
    ]
    expected = dense_perplexity("cpu")
    for folder, got in zip(folders, run_autoawq("perplexity", *folders), strict=True):
        assert_close(f"AutoAWQ reading {folder.name}", got, expected)


def read_by_compressed_tensors(folder):
    """It expands the weights to dense ones."""
    return perplexity(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder)


@pytest.mark.parametrize("is_symmetric", [True, False], ids=["symmetric", "asymmetric"])
def test_compressed_tensors_own_checkpoint(tmp_path, smollm2, is_symmetric):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=BF16)
    weights = quantization.QuantizationArgs(num_bits=4, symmetric=is_symmetric, group_size=64)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.unflatten(1, (-1, 64))
            scales, zeros = quantization.utils.calculate_qparams(groups.amin(2), groups.amax(2), weights)
            layer.weight_scale.data.copy_(scales)
            layer.weight_zero_point.data.copy_(zeros)
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder := tmp_path / "theirs")
    compressor.update_config(folder)
    ours = load_model(folder, device="cpu", dtype=FP16)
    load_model(folder, device="cpu").save_pretrained(saved := tmp_path / "saved")
    assert_same_tensors(read_tensors(saved), read_tensors(folder))
    transformers.AutoTokenizer.from_pretrained(smollm2).save_pretrained(saved)
    assert_close("compressed-tensors", perplexity(ours, smollm2), read_by_compressed_tensors(saved))


@pytest.mark.parametrize("format_name", ["int8", "fp8"])
def test_compressed_tensors_reads_8_bits_as_we_do(tmp_path, smollm2, format_name):
    pytest.importorskip("compressed_tensors")
    folder = converted(smollm2, tmp_path, format_name)
    ours = perplexity(load_model(folder, device="cpu", dtype=FP16), folder)
    assert_close(format_name, ours, read_by_compressed_tensors(folder))


def test_compressed_tensors_reads_what_is_converted(tmp_path, calibrated, dense_perplexity):
    pytest.importorskip("compressed_tensors")
    got = read_by_compressed_tensors(converted(calibrated, tmp_path, "compressed-tensors"))
    assert_close("compressed-tensors reading ours", got, dense_perplexity("cpu"))
