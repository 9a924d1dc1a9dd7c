"""A gated MLP."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from kernels_py._hf.forms.probe import BATCH, TOKENS, Probe, UnlikeError, agree, expect

# By the matmul's names for them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
}


class MlpForm(NamedTuple):
    inputs: tuple[str, ...]  # the gate's layer and the factor's, or one whose halves they are
    activation: str
    output: str


def mlp_form(module: nn.Module, width: int) -> MlpForm:
    probe = Probe(module)
    linears, x = probe.stub_linears(), probe.rows(BATCH, TOKENS, width)
    got = probe.run({0: x.clone()})
    first = probe.take(x, linears)
    expect(
        len(first) in (1, 2) and len(probe.seen) == 1, "it is not one or two linear layers and then another"
    )
    [last] = probe.seen
    expect(agree(got, last.output), "it changes its last layer's output")
    for order in first, first[::-1]:
        halves: tuple[Tensor, ...] = tuple(each.output for each in order)
        gate, factor = halves if len(halves) == 2 else halves[0].tensor_split(2, -1)
        for name, activation in ACTIVATIONS.items():
            if gate.shape == factor.shape and agree(last.input, activation(gate) * factor):
                return MlpForm(tuple(each.name for each in order), name, last.name)
    raise UnlikeError("it is not gated by SiLU or by GELU's tanh form")
