"""Stand-ins for the norms, gated MLPs and activations around the packed layers."""

import contextlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from kernels_py._base.gradients import needs_gradient
from kernels_py._hf.forms.mlp import MlpForm, mlp_form
from kernels_py._hf.forms.norm import NormForm, may_be_a_norm, norm_form
from kernels_py._hf.forms.probe import UnlikeError
from kernels_py._hf.modules.edits import is_patched, is_unedited
from kernels_py._hf.modules.joined import Siblings
from kernels_py._hf.modules.linear import can_run_as_one
from kernels_py._ops.activation import silu_and_mul
from kernels_py._ops.norm import rms_norm

_SILUS = (nn.SiLU, type(ACT2FN["silu"]))
_LLAMAS_MLP = MlpForm(("gate_proj", "up_proj"), "silu", "down_proj")


class RMSNorm(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = (
            original.get_parameter("weight"),
            vars(original)["variance_epsilon"],
        )
        self._stands_for = type(original)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if is_patched(self._stands_for):
            return cast(Tensor, self._stands_for.forward(self, hidden_states))
        x, weight = hidden_states, self.weight
        if x.dtype != weight.dtype or x.dtype == torch.float64 or needs_gradient(x, weight):
            return weight * nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon).to(
                x.dtype
            )
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        rms_norm(x, weight, self.variance_epsilon, out)
        return out

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}"


class GatedMlp(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, value in (vars(original) | dict(original.named_children())).items():
            if not name.startswith("_"):
                setattr(self, name, value)
        self.groups: Sequence[Siblings] = ()
        self._stands_for = type(original)

    def forward(self, x: Tensor) -> Tensor:
        if is_patched(self._stands_for):
            return cast(Tensor, self._stands_for.forward(self, x))
        children: dict[str, Any] = self._modules
        gate, up, act = children["gate_proj"], children["up_proj"], children["act_fn"]
        if can_run_as_one((gate, up), x) and is_silu(act, x) and not needs_gradient(x):
            inner = gate.multiply(x, "silu") if gate.siblings.are_interleaved else gated(gate.multiply(x))
        else:
            for group in self.groups:
                group.open(self, True)
            try:
                inner = act(gate(x)) * up(x)
            finally:
                for group in self.groups:
                    group.close()
        y: Tensor = children["down_proj"](inner)
        return y


class ScaledActivation(nn.Module):
    """AWQ scales the next layer's rows up, and this makes up for it."""

    def __init__(self, act: nn.Module, length: int) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(torch.empty(length))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x) / self.scales
        return y


def is_silu(activation: nn.Module, x: Tensor) -> bool:
    """And nothing more, so that `gated` can stand in for its call."""
    return type(activation) in _SILUS and is_unedited(activation, type(activation), x)


def gated(both: Tensor) -> Tensor:
    out = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
    silu_and_mul(both, out)
    return out


def stand_in_for(module: nn.Module) -> nn.Module | None:
    """Only for a class whose forward method is all of its code, since a patch to another would go unseen."""
    methods = {name for name, value in vars(type(module)).items() if isinstance(value, FunctionType)}
    if not methods <= {"__init__", "forward", "extra_repr"} or type(module).__bases__ != (nn.Module,):
        return None
    children: dict[str, Any] = module._modules
    with contextlib.suppress(UnlikeError):
        llamas_norm = NormForm(vars(module).get("variance_epsilon", 0), False, False, True)
        if may_be_a_norm(module) and norm_form(module) == llamas_norm:
            return RMSNorm(module)
        has_parts = children.keys() == {*_LLAMAS_MLP.inputs, _LLAMAS_MLP.output, "act_fn"}
        if has_parts and type(children["act_fn"]) in _SILUS and mlp_form(module, 8) == _LLAMAS_MLP:
            return GatedMlp(module)
    return None
