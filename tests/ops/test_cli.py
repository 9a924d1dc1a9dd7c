import json
import re
import subprocess
import sys

import pytest
import torch

import awq_ext
from kernels_py import _ops
from kernels_py._cli import bench, check, main
from kernels_py._native import Extension, extension


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_runs_as_a_module(tmp_path):
    assert (
        subprocess.check_output([sys.executable, "-m", "kernels_py", "--version"], cwd=tmp_path) == b"0.1.0\n"
    )


def test_info_names_the_build_and_the_paths(cli, device):
    status, out, _ = cli("info", "--device", device, "--shape", "96x40", "--group-size", 16)
    assert status == 0
    assert torch.__version__ in out
    assert ("compiled for" in out) == extension.is_built
    on_gpu = "float16: not mma, because the group size is not a multiple of 32"
    assert (on_gpu if device.type == "cuda" else "plain PyTorch; the kernels need a CUDA device") in out


def test_check_passes_and_names_the_device(cli, device):
    status, out, _ = cli("check", "--device", device)
    assert status == 0
    assert f"Passed on {device}" in out
    assert ("no GPU kernel was run" in out) == (device.type == "cpu")
    assert ("gemm_forward_cuda (mma)" in out) == (device.type == "cuda")


@pytest.mark.parametrize("function", awq_ext.__all__)
def test_check_fails_on_one_wrong_bit(cli, monkeypatch, function):
    right = getattr(awq_ext, function)

    def wrong(*arguments):
        result = right(*arguments)
        result.view(torch.int16)[-1, -1] ^= 1
        return result

    monkeypatch.setattr(awq_ext, function, wrong)
    status, out, _ = cli("check", "--device", "cpu")
    assert status == 1
    assert f"FAIL  {function}" in out


def test_check_fails_when_the_extension_does_not_load(cli, monkeypatch):
    monkeypatch.setattr(check, "extension", Extension(None, True, "undefined symbol"))
    assert cli("check", "--device", "cpu")[:2] == (1, "FAIL  undefined symbol\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--device", "cuda:99"], "--device cuda:99: torch"),
        (["check", "--device", "xpu"], "expected cpu, cuda or cuda:N, got 'xpu'"),
        (["generate", "--model", "./no such folder"], "is not a folder"),
        (["generate", "--device", "cpu", "--main-loop", "mma"], "would run on the CPU"),
        (["info", "--group-size", "100"], "divisor of K = 4096"),
        (["bench", "--device", "cpu"], "needs a CUDA GPU"),
        (["generate", "--group-size", "0"], "--group-size: expected a positive number or -1"),
    ],
)
def test_errors_are_one_line(cli, arguments, message):
    status, _, err = cli(*arguments)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err


def test_tables_add_up_and_keep_gaps():
    total = bench.add_tables([{"a": [1.0, 2.0], "b": [3.0, None]}, {"a": [0.5, 1.0], "b": [1.0, 1.0]}])
    assert bench.format_table("sum", [1, 16], total).splitlines() == [
        "| sum |     M=1 |    M=16 |",
        "| --- | ------: | ------: |",
        "| a   |     1.5 |     3.0 |",
        "| b   |     4.0 |       - |",
    ]


@pytest.mark.gpu
def test_bench_times_every_contender(cli):
    status, out, _ = cli("bench", "--shapes", "2048x2048", "--rows", 1, "--peers")
    times = dict(re.findall(r"\| (.+?) +\| +([\d.]+) \|", out))
    assert status == 0
    assert {"read floor", "ours fp16", "ours bf16", "fp16 cuBLAS"} <= set(times)
    assert all(0.5 < float(us) < 1000 for us in times.values())


@pytest.mark.model
def test_generate_streams_text_through_the_op(cli, device, smollm2, monkeypatch):
    calls, op = [], _ops.awq_gemm
    monkeypatch.setattr(_ops, "awq_gemm", lambda x, *packed: (calls.append(x.device.type), op(x, *packed))[1])
    prompt = "What is the capital of France?"
    status, out, err = cli(
        "generate", "--model", smollm2, "--device", device, "--prompt", prompt, "--max-new-tokens", 8
    )
    assert status == 0
    assert "Packed 210 layers" in err
    assert calls == [device.type] * 210 * int(re.search(r"(\d+) tokens in", err)[1])
    assert "France" in out


def test_generate_names_what_is_wrong_with_a_folder(cli, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def refusal(*arguments):
        status, _, err = cli("generate", "--model", tmp_path, "--device", "cpu", *arguments)
        assert status == 1
        return err

    GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=1, n_head=2, vocab_size=32)).save_pretrained(tmp_path)
    assert "K = 24 is not a multiple of the group size, 64" in refusal()
    assert "has no tokenizer" in refusal("--group-size", 8)

    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "are damaged" in refusal()
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}})
    )
    assert "already quantized" in refusal()


@pytest.mark.model
def test_generate_refuses_more_tokens_than_the_model_holds(cli, smollm2):
    status, _, err = cli("generate", "--model", smollm2, "--device", "cpu", "--max-new-tokens", 9000)
    assert status == 1
    assert "the model holds 8192" in err


def test_gpt2s_transposed_layers_are_packed():
    from transformers import GPT2Config, GPT2LMHeadModel

    from kernels_py._pack_model import pack_model

    model = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=32)).half()
    x = torch.randn(3, 64).half()
    before = model.transformer.h[0].attn.c_proj(x).detach().float()
    assert pack_model(model, 32) == (4, {})
    assert (model.transformer.h[0].attn.c_proj(x) - before).norm() < 0.15 * before.norm()
