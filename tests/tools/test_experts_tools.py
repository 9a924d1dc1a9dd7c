"""What `bench` and `check` do with the experts module, Humming's grouped GEMM and the gate."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from kernels_py._cli import build_parser
from kernels_py._hf.modules import experts as module
from kernels_py._tools.bench import experts, measure, peers
from kernels_py._tools.check import experts as checks
from kernels_py._tools.harness import timing

CPU = torch.device("cpu")
CHOICES = [[0, 8, {"block_shape": [8]}], [8, 16, {"block_shape": [16]}], [16, 1 << 30, {"block_shape": [48]}]]


class Layer(torch.nn.Module):
    """Stands in for Humming's, which needs a GPU."""

    humming_config = None

    def __init__(self, n, k, config, num_experts, torch_dtype):
        super().__init__()

    def load_from_tensors(self, tensors):
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, False))

    def transform(self):
        pass

    def forward(self, x, sorted_ids, expert_ids, num_tokens_padded, top_k, compute_config, tuning_config):
        slots, choices = len(x) * top_k, json.loads(tuning_config)
        assert CHOICES[1] not in choices
        [block] = next(each["block_shape"] for low, high, each in choices if low < slots <= high)
        codes = (self.weight[..., None] >> torch.arange(0, 32, 4) & 15).flatten(2) - 8
        dense = (codes.unflatten(2, (self.weight_scale.shape[2], -1)) * self.weight_scale[..., None]).flatten(
            2
        )
        y = x.new_zeros(slots, dense.shape[1])
        for named, expert in zip(sorted_ids[:num_tokens_padded].view(-1, block), expert_ids, strict=True):
            named = named[named < slots]
            y[named] = (x[named // top_k].float() @ dense[expert].float().T).to(x.dtype)
        return y


@pytest.fixture
def bench(monkeypatch, capsys):
    """Humming's calls take 5 microseconds, and ours 4."""

    def device_us(calls):
        return 5.0 if isinstance(calls[0].func, Layer) else 4.0

    monkeypatch.setattr(experts, "BLOCKS", [experts.Block(8, 2, [(256, 256), (128, 256)], True)])
    monkeypatch.setattr(experts, "TOKENS", [1, 130])
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(measure, "read_floor_us", lambda _: 2.0)
    monkeypatch.setattr(peers.Peer, "why_missing", lambda _: None)
    monkeypatch.setitem(sys.modules, "humming.layer", SimpleNamespace(HummingLayer=Layer))
    tune = SimpleNamespace(get_heuristics_config=lambda *_, **__: CHOICES)
    monkeypatch.setitem(sys.modules, "humming.tune", tune)

    def run(*options):
        experts.prepare(build_parser().parse_args(["bench", *options]))(CPU)
        return capsys.readouterr()

    return run


def cells(out, name):
    return re.search(rf"^\| {name} +\|(.*)\|$", out, re.MULTILINE)[1].replace("|", " ").split()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_module_is_held_against_both_of_hummings_matmuls(bench, dtype):
    out, err = bench("--dtype", dtype)
    assert not err
    assert cells(out, "128x256, T=130")[-2:] == ["5.0", "0.80"]
    assert cells(out, "experts, T=130, skewed")[1:] == ["8.0", "4.0", "10.0", "0.80", "0.40"]


def test_humming_may_be_left_out(bench):
    assert "humming" not in bench("--peers").out


def test_a_wrong_peer_leaves_gaps(bench, monkeypatch):
    right = Layer.forward
    monkeypatch.setattr(Layer, "forward", lambda *args, **kwargs: right(*args, **kwargs).roll(1, 0))
    out, err = bench()
    assert "humming failed on 256x256: RuntimeError('wrong result at T=1" in err
    assert cells(out, "experts, T=1")[1:] == ["8.0", "4.0", "-", "-", "-"]


def test_a_wrong_module_is_not_timed(bench, monkeypatch):
    right = module.sum_slots
    monkeypatch.setattr(module, "sum_slots", lambda slots, shares, *rest: right(slots, shares.flip(1), *rest))
    with pytest.raises(RuntimeError, match="wrong result from the experts module"):
        bench("--peers")


@pytest.mark.parametrize(("op", "name"), [("awq_grouped_gemm", "gated"), ("sum_slots", "weighted sum")])
def test_check_fails_on_two_roundings_too_many(monkeypatch, op, name):
    right = getattr(checks, op)

    def wrong(*arguments):
        result = right(*arguments)
        result.view(torch.int16).view(-1)[result.abs().argmax()] += 2
        return result

    monkeypatch.setattr(checks, "LAYERS", [])
    monkeypatch.setattr(checks, "PROMPT", 20)
    monkeypatch.setattr(checks, op, wrong)
    outcomes = {(name in case.op, case.matches()) for case in checks.cases(CPU)}
    assert outcomes == {(True, False), (False, True)}
