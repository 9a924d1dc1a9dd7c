"""A tape must do what its work would do again, or say that it cannot."""

import pytest
import torch

import kinds
from calls import Experts, Grouped
from kernels_py._ops import cpu_matmul
from kernels_py._runtime import cpu
from kernels_py._runtime.tapes import Tape
from support import Layer, assert_same


def with_a_constant(x):
    return torch.tensor([1.0, 2.0, 3.0]).add_(x[0])


def with_a_shape_changed_in_place(x):
    y = x * 2
    z = y.sum(0)
    return y.t_().unsqueeze_(0)[0, :, 0] + z


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.reshape(-1)[:3].to(torch.float64).contiguous(),  # each may be a view, or a copy
        lambda x: x.sort(0).indices[0] + x.max(0).values,
        lambda x: torch.zeros(3).add_(x[1]),
        lambda x: torch.cat(x.split(1), 1)[0, torch.arange(3) * 2],
        lambda x: torch.add(x[0], x[1], out=torch.empty(0)),
        with_a_constant,
        with_a_shape_changed_in_place,
    ],
)
def test_a_replay_follows_its_inputs(function, is_inference):
    x, out = torch.randn(2, 3), torch.zeros(3)
    with torch.inference_mode(is_inference):
        tape = Tape(lambda: out.copy_(function(x)))
    assert tape.is_replayable
    for _ in range(2):
        x.normal_()
        tape.replay()
        assert_same(out, function(x).float())


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.numpy, int, bool, torch.nonzero, lambda x: x[x > 0]]
)
def test_work_that_looks_at_a_value_has_no_replay(read):
    x = torch.ones(1)
    assert not Tape(lambda: read(x + 1)).is_replayable


@pytest.mark.skipif(cpu.module is None, reason=cpu.ABSENCE)
@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("kind", [Layer, kinds.ActOrder])
def test_a_kernel_stands_in_for_its_op_unless_that_made_copies(monkeypatch, kind, is_strided):
    layer, calls = kind(128, 64, 32, "cpu", exact=True), []
    if is_strided:
        layer.packed = layer.packed._replace(scales=layer.packed.scales.T.contiguous().T)
    x, out = layer.small_integers(2), torch.empty(2, 64).half()
    layer(x)
    tape = Tape(lambda: out.copy_(layer(x)))
    original = cpu_matmul.matmul
    monkeypatch.setattr(cpu_matmul, "matmul", lambda *arguments: calls.append(1) or original(*arguments))
    x.copy_(layer.small_integers(2))
    tape.replay()
    assert_same(out, layer.expected(x))
    assert len(calls) == is_strided


def test_experts_follow_a_new_routing():
    experts = Experts(4, 64, 64, 32, "cpu")
    recorded, other = (Grouped(experts, torch.tensor([[expert]])) for expert in (0, 3))
    [out] = recorded.run(recorded.arguments)
    tape = Tape(lambda: out.copy_(*recorded.run(recorded.arguments)))
    for name in "x", "topk_weights", "sorted_token_ids", "expert_ids":
        recorded[name].copy_(other[name])
    tape.replay()
    assert_same([out], other.run(other.arguments))
