import itertools
import os
import re
import subprocess
import sys

import pytest
import torch

import awq_ext
import awq_ft_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
import kernels_py
from kernels_py._runtime.native import Extension, extensions
from kernels_py._tools import check
from kernels_py._tools.harness import availability
from support import can_run

FUNCTIONS = {
    "gemm": ["gemm_forward_cuda"],
    "gemv": ["gemv_forward_cuda", "gemmv2_forward_cuda"],
    "gemv_fast": ["gemv_forward_cuda_decode", "gemm_forward_cuda_prefill"],
    "gptq": ["q4_matmul", "gemm_half_q_half"],
    "gptq_act_order": ["q4_matmul", "gemm_half_q_half"],
    "exl2": ["gemm_half_q_half"],
}
# Derived, so that a new function cannot be left out of `info` and `check`.
OTHER_FUNCTIONS = [
    *{*awq_ext.__all__, *awq_ft_ext.__all__}.difference(*FUNCTIONS.values(), ["dequantize_weights_cuda"]),
    "decode_attention",
    "KVCache",
]


def test_runs_as_a_module(tmp_path):
    assert (
        subprocess.check_output([sys.executable, "-m", "kernels_py", "--version"], cwd=tmp_path) == b"0.2.0\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe as an invalid argument")
@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["buffered", "unbuffered"])
def test_it_ends_quietly_when_its_reader_has_gone(tmp_path, monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "kernels_py", "info", "--device", "cpu"]
        result = subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_info_names_the_build_and_the_paths(cli, device):
    status, out, _ = cli("info", "--device", device, "--shape", "96x40", "--group-size", 16)
    assert status == 0
    assert torch.__version__ in out
    assert out.count("compiled for") >= sum(extension.is_built for extension in extensions.values())
    labels = {line.split()[0] for line in out.splitlines() if line[:1].strip()}
    assert labels >= {"awq_ext", "awq_v2_ext", "exl_ext", "exlv2_ext", "awq_ft_ext", *FUNCTIONS}
    assert all(function in out for function in OTHER_FUNCTIONS)
    assert out.count("CUDA kernels\n") == (3 if device.type == "cuda" else 0)
    assert "does not hold this layer: the group size is not a multiple of 32" in out
    on_gpu = "float16: not mma, because the group size is not a multiple of 32"
    assert (on_gpu if device.type == "cuda" else "plain PyTorch; the kernels need a CUDA device") in out


@pytest.mark.parametrize("layout", FUNCTIONS)
def test_info_shows_the_layouts_asked_for(cli, device, layout):
    status, out, _ = cli("info", "--device", device, "--layouts", layout)
    assert status == 0
    assert re.findall(rf"^({'|'.join(FUNCTIONS)}) +(\w+)", out, re.MULTILINE) == [
        (layout, FUNCTIONS[layout][0])
    ]
    own_lines = out.partition("grouped_gemm_forward")[0]
    assert ("bfloat16, M = 1024: " in own_lines) == (device.type == "cuda" and can_run(layout))


def test_check_passes_and_names_the_device(cli, device):
    status, out, _ = cli("check", "--device", device)
    assert status == 0
    assert f"Passed on {device}" in out
    assert ("no GPU kernel was run" in out) == (device.type == "cpu")
    for layout, functions in FUNCTIONS.items():
        if not can_run(layout, device):
            assert f"note  {layout} was not run: " in out
            continue
        for function, loop in itertools.product(
            functions, ["mma", "simt"] if "cuda" in str(device) else ["CPU"]
        ):
            assert f"ok    {layout}, {function} ({loop})" in out
    assert set(re.findall(r"ok    \w+, (\w+)", out)) >= set(OTHER_FUNCTIONS)


@pytest.fixture
def short_check(monkeypatch):
    monkeypatch.setattr(check.matmul, "LAYERS", [(192, 8, 32)])
    monkeypatch.setattr(check.experts, "LAYERS", [(32, 48, 32)])
    monkeypatch.setattr(check.experts, "PROMPT", 20)
    monkeypatch.setattr(check.attention, "SHAPES", [(64, 37)])


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (awq_ext, "gemm_forward_cuda"),
        (awq_ext, "dequantize_weights_cuda"),
        (awq_ext, "gemv_forward_cuda"),
        (awq_ext, "gemmv2_forward_cuda"),
        (awq_ext, "grouped_gemm_forward"),
        (awq_v2_ext, "gemv_forward_cuda_decode"),
        (awq_v2_ext, "gemm_forward_cuda_prefill"),
        (exl_ext, "q4_matmul"),
        (exlv2_ext, "gemm_half_q_half"),
    ],
)
def test_check_fails_on_one_wrong_bit(cli, short_check, monkeypatch, module, function):
    right = getattr(module, function)

    def wrong(*arguments):
        result = right(*arguments)
        (arguments[2] if result is None else result).view(torch.int16)[-1, -1] ^= 1
        return result

    monkeypatch.setattr(module, function, wrong)
    status, out, _ = cli("check", "--device", "cpu")
    assert status == 1
    assert set(re.findall(r"FAIL  \w+, (\w+)", out)) == {function}


@pytest.mark.parametrize(
    ("owner", "function", "output"),
    [
        (awq_ext, "topk_softmax", 0),
        (awq_ext, "topk_softmax", 1),
        (awq_ext, "moe_alig_block_size", 3),
        (awq_ext, "layernorm_forward_cuda", 2),
        (awq_ext, "rotary_embedding_neox", 2),
        (awq_ext, "silu_and_mul", 0),
        (awq_ft_ext, "single_query_attention", None),
        (kernels_py, "decode_attention", None),
        (kernels_py.KVCache, "restore", None),
    ],
)
def test_check_fails_on_a_small_error(cli, short_check, monkeypatch, owner, function, output):
    right = getattr(owner, function)

    def wrong(*arguments):
        result = right(*arguments)
        first = (result if output is None else arguments[output])[0]
        first += first / 256 if first.is_floating_point() else 1
        return result

    monkeypatch.setattr(owner, function, wrong)
    status, out, _ = cli("check", "--device", "cpu")
    assert status == 1
    assert set(re.findall(r"FAIL  \w+, (\w+)", out)) == {"KVCache" if function == "restore" else function}


@pytest.mark.parametrize("name", extensions)
def test_check_fails_when_an_extension_does_not_load(cli, monkeypatch, name):
    monkeypatch.setitem(extensions, name, Extension(name, None, True, "undefined symbol"))
    status, out, _ = cli("check", "--device", "cpu")
    assert status == 1
    assert "FAIL  undefined symbol\n" in out


@pytest.mark.parametrize(
    ("capability", "is_built", "reason"),
    [
        ((7, 5), True, "it needs compute capability 8.0 or later"),
        ((8, 0), False, "left out"),
        ((8, 0), True, None),
    ],
)
def test_only_gemv_fast_may_be_missing_from_a_sound_installation(monkeypatch, capability, is_built, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setitem(extensions, "_awq_v2_ext", Extension("_awq_v2_ext", None, is_built, "left out"))
    for layout in "gemm", "gemv", "gemv_fast", "gptq", "exl2":
        expected = reason if layout == "gemv_fast" else None
        assert availability.why_unavailable(layout, torch.device("cuda", 0)) == expected
        assert availability.why_unavailable(layout, torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--device", "cuda:99"], "--device cuda:99: torch"),
        (["check", "--device", "xpu"], "expected cpu, cuda or cuda:N, got 'xpu'"),
        (["generate", "--model", "./no such folder"], "is not a folder"),
        (["generate", "--device", "cpu", "--main-loop", "mma"], "would run on the CPU"),
        (["info", "--group-size", "100"], "divisor of K = 4096"),
        (["bench", "--device", "cpu"], "needs a CUDA GPU"),
        (["bench", "--suite", "attention", "experts", "--group-size", "512"], "divisor of K = 768"),
        (["generate", "--group-size", "0"], "--group-size: expected a positive number or -1"),
    ],
)
def test_errors_are_one_line(cli, arguments, message):
    status, _, err = cli(*arguments)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err
