"""bench, check and info with FP8 activations."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from fp8_calls import has_fp8, quantized, skip_without_fp8
from kernels_py._cli import build_parser
from kernels_py._tools.bench import contenders, matmul, measure, model, peers
from kernels_py._tools.check import fp8 as check
from kernels_py._tools.harness import fp8, timing
from support import relative_error

CPU = torch.device("cpu")
SMALL = "--shapes 256x64 128x128 --rows 64 --layouts gemm gptq_act_order fp8 gemv --activations fp8 --peers"
ROWS = {f"{name}, FP8 x" for name in ("gemm fp16", "gemm bf16", "gptq_act_order fp16", "fp8 fp16")}


def rows_with_fp8(out):
    return set(re.findall(r"^\| ([\w ]+, FP8 x) +\| +\d", out, re.MULTILINE))


@pytest.fixture
def run_on_cpu(monkeypatch, capsys):
    """With FP8 simulated, and clocks that say 4 microseconds."""
    monkeypatch.setattr(contenders, "FP8_WHERE_FASTER", 2)
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    monkeypatch.setattr(timing, "device_us", lambda *_: 4.0)
    monkeypatch.setattr(measure, "read_floor_us", lambda *_: 2.0)
    monkeypatch.setattr(matmul, "_report_dequantize_and_host", lambda _: None)

    def run():
        matmul.prepare(build_parser().parse_args(["bench", *SMALL.split()]))(CPU)
        return capsys.readouterr().out

    return run


def test_the_matmul_suite_gains_a_row_for_each_layout_that_has_it(run_on_cpu):
    out = run_on_cpu()
    assert rows_with_fp8(out) == ROWS
    assert "gemm fp16 / gemm fp16, FP8 x" in out


def test_a_result_past_the_bound_is_not_timed(run_on_cpu, monkeypatch):
    bind = fp8.bind
    monkeypatch.setattr(fp8, "bind", lambda *given: lambda x: 1.04 * bind(*given)(x))
    with pytest.raises(RuntimeError, match="FP8 x: wrong result"):
        run_on_cpu()


def test_humming_gets_symmetric_weights_and_dependent_launches(monkeypatch):
    class HummingLayer(torch.nn.Module):
        humming_config = None

        def __init__(self, n, k, weights, inputs, torch_dtype):
            super().__init__()
            self.cuda, self.transform, self.size = lambda: self, lambda: None, weights["group_size"]

        def load_from_tensors(self, tensors):
            for name, tensor in tensors.items():
                self.register_parameter(name, torch.nn.Parameter(tensor, False))

        def forward(self, x, tuning_config, use_pdl):
            assert use_pdl
            assert tuning_config == '[[0, 99, {"use_pdl": true}]]'
            codes = (self.weight[..., None] >> 4 * torch.arange(8) & 15).flatten(1) - 8
            weights = codes * self.weight_scale.double().repeat_interleave(self.size, 1)
            return torch.mul(*quantized(x)) @ weights.T

    monkeypatch.setitem(sys.modules, "humming", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "humming.layer", SimpleNamespace(HummingLayer=HummingLayer))
    choices = SimpleNamespace(get_heuristics_config=lambda _: [[0, 99, {}], [99, 999, {}]])
    monkeypatch.setitem(sys.modules, "humming.tune", choices)
    layer, contender = contenders.Layer(256, 64, 128, [64], CPU), peers.FP8_PEERS["humming_fp8_pdl"].contender
    weights, bind, dense, _ = contender.prepare(layer)
    x = layer.x(64, contender.dtype)
    assert relative_error(bind(*weights)(x), x.float() @ dense) < fp8.MOST_ERROR


@pytest.mark.parametrize(
    ("options", "message"),
    [("--suite attention", "--suite leaves out"), ("--device cpu", "needs a CUDA GPU")],
)
def test_bench_refuses_before_any_timing(cli, options, message):
    status, out, err = cli("bench", "--activations", "fp8", *options.split())
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.gpu
def test_bench_times_the_block_and_a_prompt(cli, monkeypatch):
    skip_without_fp8("cuda")
    shape = {"vocab_size": 128, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2}
    monkeypatch.setattr(model, "SHAPE", model.SHAPE | shape | {"num_attention_heads": 8})
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    options = *SMALL.split(), "--shapes", "1024x1024", "--rows", 1024, "--suite", "matmul", "model", "--modes"
    status, out, err = cli("bench", *options)
    assert status == 0, err
    assert rows_with_fp8(out) == ROWS
    assert re.search(r"prompt of 2048, generate +\| +\d", out)


def test_checks_cases_match_only_if_x_is_rounded(device, monkeypatch):
    skip_without_fp8(device)
    assert {case.matches() for case in check.cases(device)} == {True}
    monkeypatch.setattr(check, "FP8_ALWAYS", 0)
    assert {case.matches() for case in check.cases(device)} == {False}


def test_info_says_whether_it_can_run(cli, device):
    _, out, _ = cli("info", "--device", device, "--layouts", "gemm")
    verdict = "on request" if device.type == "cuda" and has_fp8(device) else "not here, because it needs a"
    assert re.search(f"^FP8 activations +{verdict}", out, re.MULTILINE)
