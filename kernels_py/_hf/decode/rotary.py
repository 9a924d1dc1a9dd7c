"""Rotary embeddings whose frequencies change past some length, which they check at each step."""

from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._hf.forms.probe import expect

_FIRST = 8  # positions, whose angles show which frequencies are in use


class TabledRotary(nn.Module):
    """Gives the angles of short texts, for positions below `reach`."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()

        def angles(length: int) -> Tensor:
            x, positions = torch.empty(1, dtype=dtype, device=device), torch.arange(length, device=device)
            return torch.stack(module(x, positions[None]))[:, 0]

        config = module.config
        self.reach: int = (
            config.rope_parameters.get("original_max_position_embeddings") or config.max_position_embeddings
        )
        self.reach = min(self.reach, config.max_position_embeddings)
        first, self.table = angles(_FIRST), angles(self.reach)
        expect(
            self.table[:, :_FIRST].equal(first), "its rotary embedding changes sooner than its config says"
        )

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return self.table[:, position_ids].unbind()


def table_rotaries(shadow: Any) -> int | None:
    """Gives the length up to which the shadow then holds, if there is a limit."""
    reaches = []
    for path, module in list(shadow.named_modules()):
        if vars(module).get("rope_type") in ("dynamic", "longrope"):
            shadow.set_submodule(path, tabled := TabledRotary(module, shadow.dtype, shadow.device))
            reaches.append(tabled.reach)
    return min(reaches, default=None)
