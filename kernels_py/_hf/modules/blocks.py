"""Stand-ins for the norms, gated MLPs and activations around the packed layers."""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from kernels_py._base.gradients import needs_gradient
from kernels_py._hf.modules.edits import is_patched, is_unedited
from kernels_py._hf.modules.joined import Siblings
from kernels_py._hf.modules.linear import can_run_as_one
from kernels_py._ops.activation import silu_and_mul
from kernels_py._ops.norm import rms_norm

_SILUS = (nn.SiLU, type(ACT2FN["silu"]))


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
            inner = gated(gate.multiply(x))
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
    """Many models repeat Llama's two modules word for word, and a look-alike may differ in any detail."""
    if _runs_as(module, LlamaRMSNorm) and module.get_parameter("weight").dim() == 1:
        return RMSNorm(module)
    if _runs_as(module, LlamaMLP) and type(module.get_submodule("act_fn")) in _SILUS:
        return GatedMlp(module)
    return None


def _runs_as(module: nn.Module, model: type[nn.Module]) -> bool:
    one, other = (getattr(inspect.unwrap(each.forward), "__code__", None) for each in (module, model))
    return all(
        getattr(one, part, 0) == getattr(other, part, 1) for part in ("co_code", "co_names", "co_consts")
    )
