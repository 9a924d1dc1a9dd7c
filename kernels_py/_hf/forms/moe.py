"""An MoE layer whose router takes the top k of a softmax, with no expert beside the routed ones."""

from typing import NamedTuple

import torch
from torch import nn

from kernels_py._hf.forms.probe import BATCH, TOKENS, Probe, UnlikeError, agree, expect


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
