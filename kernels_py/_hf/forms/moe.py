"""An MoE layer whose router takes the top k of a softmax, with only routed experts; and their activation."""

from typing import NamedTuple

import torch
from torch import nn

from kernels_py._hf.forms.mlp import ACTIVATIONS
from kernels_py._hf.forms.probe import BATCH, TOKENS, Probe, UnlikeError, agree, expect

_GATE_WIDTH = 256  # enough values to tell GELU's two forms apart


class MoeForm(NamedTuple):
    router: str
    experts: str
    top: int
    normalizes: bool  # whether a token's shares add up to 1


def moe_form(module: nn.Module, experts: str, width: int) -> MoeForm:
    probe, others = Probe(module), [name for name, _ in module.named_children() if name != experts]
    expect(len(others) == 1, "it has more than a router and its experts")
    probe.stub(experts)
    weight, x = probe.keep(others[0]).weight, probe.rows(BATCH, TOKENS, width)
    got = probe.run({0: x.clone()})
    [seen] = probe.take(x, [experts])
    expect(agree(got, seen.output) and not probe.seen, "it changes its experts' output")
    _, chosen, shares = seen.arguments.values()
    best = (x.flatten(0, 1) @ weight.T).softmax(-1).topk(chosen.shape[1])
    nothing = x.new_zeros(BATCH * TOKENS, len(weight))
    for normalizes in False, True:
        wanted = best.values / best.values.sum(1, keepdim=True) if normalizes else best.values
        if agree(torch.scatter(nothing, 1, chosen, shares), torch.scatter(nothing, 1, best.indices, wanted)):
            return MoeForm(others[0], experts, chosen.shape[1], normalizes)
    raise UnlikeError("it routes by something other than the top k of a softmax")


def gate_of(activation: nn.Module) -> str | None:
    """The matmul's name for what it computes, if it has one."""
    if activation._modules or activation._parameters or activation._buffers:  # which may change unseen
        return None
    probe = Probe(activation)
    x = probe.rows(BATCH, TOKENS, _GATE_WIDTH)
    try:
        got = probe.run({0: x.clone()})
    except UnlikeError:
        return None
    return next((name for name, function in ACTIVATIONS.items() if agree(got, function(x))), None)
