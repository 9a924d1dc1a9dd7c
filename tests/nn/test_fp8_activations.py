"""QuantLinear with FP8 activations."""

import copy
import pickle

import torch

import kinds
from fp8_calls import ALWAYS, KINDS, WHERE_FASTER, force_fp8, modes_in, op_of, skip_without_fp8
from kernels_py import ColumnParallelLinear, QuantLinear, RowParallelLinear
from kernels_py._formats.registry import LAYOUTS
from kernels_py._nn.collectives import ProcessGroup
from linears import blank_for, checkpoint_of
from support import Recorder, assert_same, compile_whole, refused

each_kind = kinds.each_kind(KINDS)


def loaded(kind, device):
    skip_without_fp8(device)
    layer = kind(256, 64, 128, device)
    linear = blank_for(layer, activations="fp8")
    linear.load_state_dict(checkpoint_of(layer))
    return layer, linear


def modes_of(linear, x):
    with Recorder() as recorder:
        linear(x)
    return modes_in(recorder)


@each_kind
def test_the_op_gets_the_mode_with_every_epilogue(device, kind):
    layer, linear = loaded(kind, device)
    x, residual = layer.normal(5), torch.randn(5, 64).to(device).half()
    assert modes_of(linear, x) == [WHERE_FASTER]
    force_fp8(linear)
    multiply = op_of(layer)
    assert_same(linear(x, residual=residual), multiply(x, ALWAYS, linear.bias, residual))
    assert_same(linear(x, gate="silu"), multiply(x, ALWAYS, linear.bias, gate=1))
    linear.bias = linear.bias.float()  # which cannot be fused
    assert_same(linear(x), (multiply(x) + linear.bias).half())


@each_kind
def test_it_is_off_by_default_and_never_in_a_state_dict(kind):
    layer, linear = loaded(kind, "cpu")
    plain = blank_for(layer)
    plain.load_state_dict(linear.state_dict())
    assert linear.state_dict().keys() == plain.state_dict().keys()
    assert (plain.activations, modes_of(plain, layer.normal(1))) == (None, [0])
    assert repr(linear) == repr(plain).replace(")", ", activations='fp8')")


@each_kind
def test_copies_edits_and_shares_keep_it(kind, monkeypatch):
    layer, linear = loaded(kind, "cpu")
    monkeypatch.setattr(ProcessGroup, "of", lambda _: type("Second", (), {"rank": 1, "size": 2}))
    linear.load_state_dict(checkpoint_of(kind(256, 64, 128, "cpu")))
    linear.state_dict()["qweight"].zero_()
    for each in (
        linear,
        copy.deepcopy(linear),
        pickle.loads(pickle.dumps(linear)),
        QuantLinear.interleave(linear, linear),
        ColumnParallelLinear(linear).shard,
        RowParallelLinear(linear).shard,
        QuantLinear.from_linear(torch.nn.Linear(128, 32).half(), layout=layer.layout, activations="fp8"),
    ):
        assert each.activations == "fp8"
        assert modes_of(each, torch.ones(1, each.in_features).half()) == [WHERE_FASTER]


@each_kind
def test_x_that_needs_a_gradient_stays_in_16_bits(device, kind):
    layer, linear = loaded(kind, device)
    force_fp8(linear)
    x = layer.normal(5).requires_grad_()
    assert modes_of(linear, x) == [0]
    with torch.no_grad():
        assert modes_of(linear, x) == [ALWAYS]


@each_kind
@torch.no_grad()
def test_it_compiles_as_one_graph(device, kind):
    layer, linear = loaded(kind, device)
    force_fp8(linear)
    compiled = compile_whole(linear, device)
    for m in 3, 200:
        assert_same(compiled(x := layer.normal(m)), linear(x))


def test_refusals():
    for layout in LAYOUTS.keys() - {"gemm", "gptq", "fp8"}:
        with refused(f"layout: expected one of gemm, gptq, fp8, with FP8 activations, got {layout!r}"):
            QuantLinear(128, 32, layout=layout, activations="fp8")
    with refused("activations: expected None or 'fp8', got 'int8'"):
        QuantLinear(128, 32, activations="int8")
    with refused("up: expected activations='fp8', as gate has, got None"):
        QuantLinear.interleave(QuantLinear(128, 32, activations="fp8"), QuantLinear(128, 32))
