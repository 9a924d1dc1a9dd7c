"""How a module of transformers holds all of a block's experts in one tensor for each matrix."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

GATE, UP, DOWN = range(3)
ROLE_NAMES = ("gate_proj", "up_proj", "down_proj")


class Stacking(NamedTuple):
    roles: tuple[int, ...] = (GATE, UP, DOWN)  # of each expert's projections
    is_transposed: bool = False  # its tensors are [experts, K, N]
    is_interleaved: bool = False  # gates and factors alternate, and its own _apply_gate joins them
    has_bias: bool = False
    is_unrouted: bool = False  # every expert gets a row for each token, of zeros if it was not chosen

    def matrix_of(self, role: int) -> str:
        """The parameter that holds that projection."""
        return "gate_up_proj" if role != DOWN and GATE in self.roles else ROLE_NAMES[role]

    def outputs_of(self, role: int, n: int) -> slice:
        """Among that parameter's, for a projection with n."""
        if role == DOWN or GATE not in self.roles:
            return slice(None)
        return slice(role, None, 2) if self.is_interleaved else slice(role * n, (role + 1) * n)

    def joined(self, parts: list[Tensor]) -> Tensor:
        """One parameter's projections, each with its outputs first, where `outputs_of` finds them."""
        return torch.stack(parts, 1).flatten(0, 1) if self.is_interleaved else torch.cat(parts)


_PLAIN = {"is_concatenated": True, "is_transposed": False, "has_bias": False}
_BY_CLASS = {
    "GptOssExperts": Stacking(is_transposed=True, is_interleaved=True, has_bias=True),
    "Llama4TextExperts": Stacking(is_transposed=True, is_unrouted=True),
}


def stacking_of(module: nn.Module) -> Stacking | None:
    """None unless it is a stack of experts that compute nothing else."""
    stacking = _BY_CLASS.get(type(module).__name__)
    if stacking is None and _is_plain(module):
        stacking = Stacking() if module.has_gate else Stacking((UP, DOWN))
    if stacking is None:
        return None
    matrices = set(map(stacking.matrix_of, stacking.roles))
    biases = {f"{matrix}_bias" for matrix in matrices if stacking.has_bias}
    return stacking if {name for name, _ in module.named_parameters()} == matrices | biases else None


def _is_plain(module: nn.Module) -> bool:
    return (
        all(getattr(module, name, None) is value for name, value in _PLAIN.items())
        and not getattr(module, "has_post_expert_norm", False)
        and getattr(type(module), "_apply_gate", None) is _default_apply_gate
    )


def roles_of(module: nn.Module) -> tuple[int, ...]:
    stacking = stacking_of(module)
    return stacking.roles if stacking else ()
