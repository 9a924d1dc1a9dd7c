"""Tiny checkpoints that real quantizers wrote, each with the logits that its writer's own code gives."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import CACHE, FOUR_BIT_FORMATS, assert_same_tensors, read_tensors
from kernels_py import load_model
from support import BF16, FP16, ROOT, assert_same, relative_error

VARIABLE = "AWQ_KERNELS_TEST_CHECKPOINTS"
FOLDER = Path(os.environ.get(VARIABLE, ROOT.parent / "shared" / "checkpoints"))
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason=f"needs the quantizers' checkpoints in {VARIABLE}"
)

TOLERANCES = {FP16: 0.006, BF16: 0.04}
FOUR_BITS = [
    *("ar-awq-sym", "ar-gptq-sym", "ar-native-sym", "old-ar-gptq-qwen3moe", "old-ar-native-asym"),
    *("ct-gemma3-vl", "ct-qwen25vl-targets", "ct-qwen35moe-vl", "ct-qwen3moe-asym", "old-ct-actorder-group"),
    *("ct-w4a16-embedding", "ct-w4a16-gptq", "ct-w4a16-head", "ct-w4a16-kv-fp8"),
    *("gm-4bit-actorder-fp16", "gm-4bit-asym", "gm-4bit-asym-zero0", "gm-4bit-asym-zero0-v2", "gm-4bit-sym"),
    *("gm-awq", "quark-awq", "quark-awq-signed"),
]
OTHERS = [
    *("ct-fp8-block", "ct-fp8-dynamic", "ct-mxfp4a16", "ct-nvfp4a16", "ct-w4a8", "ct-w8a16", "ct-w8a8-int8"),
    *("gm-3bit", "gm-8bit", "gm-mixed-4-8", "modelopt-nvfp4"),
]


def reason_against(name, target):
    if "actorder" in name and not target.startswith("gptq"):
        return "act-order"
    if (name, target) == ("old-ar-gptq-qwen3moe", "awq_gemv_fast"):
        return "expected a positive multiple of 64"
    return "a zero point of 0" if "zero0" in name and target == "gptq" else None


@torch.no_grad()
def assert_gives_the_writers_logits(model, name):
    """For the prompt, and for its last four tokens from the cache."""
    expected = load_file(FOLDER / name / "expected.safetensors")
    tokens, wanted = expected["input_ids"].to(model.device), expected["logits"]
    steps = [model(input_ids=tokens[:, :-4], use_cache=True)]
    for token in tokens[:, -4:].split(1, 1):
        steps.append(model(input_ids=token, use_cache=True, **{CACHE: steps[-1][CACHE]}))
    decoded = torch.cat([step.logits for step in steps[1:]], 1)
    for got in model(input_ids=tokens).logits, decoded:
        reference = wanted[:, -got.shape[1] :]
        errors = (got.float().cpu() - reference).norm(dim=-1) / reference.norm(dim=-1)
        # Near ties in a router send a few tokens to other experts.
        assert (errors <= TOLERANCES[model.dtype]).float().mean() >= (0.75 if "moe" in name else 1)


@pytest.mark.parametrize("name", FOUR_BITS + OTHERS)
def test_it_loads_and_saves_its_bits(tmp_path, device, name):
    model = load_model(FOLDER / name, device=device)
    assert_gives_the_writers_logits(model, name)
    model.save_pretrained(tmp_path)
    assert_gives_the_writers_logits(load_model(tmp_path, device=device), name)
    original = {
        key: t for key, t in read_tensors(FOLDER / name).items() if key not in ("input_ids", "logits")
    }
    assert_same_tensors(read_tensors(tmp_path), original)


@pytest.mark.parametrize("name", FOUR_BITS + OTHERS)
@pytest.mark.usefixtures("patched")
def test_from_pretrained_loads_it_too(device, name):
    kind = type(load_model(FOLDER / name, device="cpu"))
    assert_gives_the_writers_logits(kind.from_pretrained(FOLDER / name, device_map=device), name)


@pytest.mark.parametrize("target", FOUR_BIT_FORMATS)
@pytest.mark.parametrize("name", FOUR_BITS)
def test_it_converts_into_each_format_that_can_hold_it(tmp_path, cli, device, name, target):
    status, _, error = cli("convert", FOLDER / name, tmp_path, "--format", target, "--device", device)
    if reason := reason_against(name, target):
        assert (status, reason in error) == (1, True)
    else:
        assert status == 0, error
        assert_gives_the_writers_logits(load_model(tmp_path, device=device), name)


@pytest.mark.parametrize("name", FOUR_BITS + OTHERS)
def test_it_holds_in_float16(device, name):
    assert_gives_the_writers_logits(load_model(FOLDER / name, device=device, dtype=FP16), name)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            (name, "int8")
            for name in ("gm-3bit", "gm-8bit", "gm-mixed-4-8", "ct-w8a16", "ct-w8a8-int8", "gm-awq")
        ),
        *(
            ("gm-3bit", "gptq_v2"),
            ("gm-3bit", "awq"),
            ("ct-w4a8", "compressed-tensors"),
            ("ct-fp8-dynamic", "fp8"),
        ),
    ],
)
def test_a_format_with_room_for_its_numbers_keeps_them(tmp_path, cli, name, target):
    status, output, error = cli("convert", FOLDER / name, tmp_path, "--format", target, "--device", "cpu")
    assert (status, "second time" in output) == (0, False), error
    for before, after in zip(*(matrices_of(each) for each in (FOLDER / name, tmp_path)), strict=True):
        assert_same(after, before)


@pytest.mark.parametrize(("target", "most"), [("int8", 0.01), ("awq", 0.12)])
@pytest.mark.parametrize("name", ["ct-fp8-block", "ct-mxfp4a16", "ct-nvfp4a16", "modelopt-nvfp4"])
def test_other_formats_round_again_and_say_so(tmp_path, cli, name, target, most):
    status, output, error = cli("convert", FOLDER / name, tmp_path, "--format", target, "--device", "cpu")
    assert (status, "second time" in output) == (0, True), error
    assert not any(key.endswith("input_scale") for key in read_tensors(tmp_path))
    for before, after in zip(*(matrices_of(each) for each in (FOLDER / name, tmp_path)), strict=True):
        assert relative_error(after, before) < most


@torch.no_grad()
def matrices_of(folder):
    model = load_model(folder, device="cpu", dtype=FP16)
    layers = [module for name, module in model.named_modules() if name.endswith("_proj")]
    assert layers
    return [layer(torch.eye(layer.in_features, dtype=FP16)) for layer in layers]
