"""Stand-ins for the norms, gated MLPs and activations around the packed layers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from kernels_py._gradients import needs_gradient
from kernels_py._models.linear import can_run_as_one
from kernels_py._ops.activation import silu_and_mul
from kernels_py._ops.norm import rms_norm

_SILUS = (nn.SiLU, type(ACT2FN["silu"]))


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if x.dtype != weight.dtype or x.dtype == torch.float64 or needs_gradient(x, weight):
            return weight * nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon).to(
                x.dtype
            )
        out = x.new_empty(x.shape)
        rms_norm(x, weight, self.variance_epsilon, out)
        return out

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}"


class GatedMlp(nn.Module):
    gate_proj: Any
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, value in (vars(original) | dict(original.named_children())).items():
            if not name.startswith("_"):
                setattr(self, name, value)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if can_run_as_one(gate, up) and not needs_gradient(x) and not self.act_fn._forward_hooks:
            inner = gated(gate.multiply(x))
        else:
            inner = self.act_fn(gate(x)) * up(x)
        y: Tensor = self.down_proj(inner)
        return y


class ScaledActivation(nn.Module):
    """AWQ scales the next layer's rows up, and this makes up for it."""

    def __init__(self, act: nn.Module, length: int) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(torch.empty(length))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x) / self.scales
        return y


def is_silu(activation: nn.Module) -> bool:
    return type(activation) in _SILUS


def gated(both: Tensor) -> Tensor:
    out = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
    silu_and_mul(both, out)
    return out


def stand_in_for(module: nn.Module) -> nn.Module | None:
    """Many models repeat Llama's two modules word for word, and a look-alike may differ in any detail."""
    if _runs_as(module, LlamaRMSNorm) and module.get_parameter("weight").dim() == 1:
        return RMSNorm(module.get_parameter("weight"), vars(module)["variance_epsilon"])
    if _runs_as(module, LlamaMLP) and is_silu(module.get_submodule("act_fn")):
        return GatedMlp(module)
    return None


def _runs_as(module: nn.Module, model: type[nn.Module]) -> bool:
    one, other = (getattr(inspect.unwrap(each.forward), "__code__", None) for each in (module, model))
    return all(
        getattr(one, part, 0) == getattr(other, part, 1) for part in ("co_code", "co_names", "co_consts")
    )
