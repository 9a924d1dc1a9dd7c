"""A norm over the last axis with no bias: RMSNorm times w or 1 + w, or LayerNorm."""

import inspect
import itertools
from typing import NamedTuple

import torch
from torch import nn

from kernels_py._hf.forms.probe import BATCH, TOKENS, Probe, UnlikeError, agree, expect


class NormForm(NamedTuple):
    eps: float
    adds_one: bool
    centers: bool
    promotes: bool  # whether a float32 weight makes the result float32


def may_be_a_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and not module._modules


def norm_form(module: nn.Module) -> NormForm:
    expect(may_be_a_norm(module), "it has no weight for each column")
    expect(len(inspect.signature(type(module).forward).parameters) == 2, "it takes more than one tensor")
    probe = Probe(module)
    weight = probe.twin.weight
    x = probe.rows(BATCH, TOKENS, len(weight))
    got, numbers = (
        probe.run({0: x.clone()}),
        [each for each in vars(module).values() if isinstance(each, float)],
    )
    for eps, (adds_one, centers) in itertools.product(
        numbers, [(False, False), (True, False), (False, True)]
    ):
        rest = x - x.mean(-1, keepdim=True) if centers else x
        if agree(got, rest * torch.rsqrt(rest.square().mean(-1, keepdim=True) + eps) * (weight + adds_one)):
            return NormForm(eps, adds_one, centers, probe.run({0: x.bfloat16()}).dtype == torch.float32)
    raise UnlikeError("it is no plain norm over the last axis")
