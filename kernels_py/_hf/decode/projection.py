"""One matmul of a fused module, with the LoRA adapters of the layers that it stands for."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._formats.fusion import GATES
from kernels_py._hf.forms.lora import LoraForm, is_peft_wrapper, lora_form
from kernels_py._hf.forms.probe import UnlikeError
from kernels_py._hf.modules.linear import PackedLinear
from kernels_py._ops.lora import PARTS, Adapter, add_lora, add_lora_by_blas, is_blas_faster


class Projection:
    """Of one layer, or of all of some joined siblings."""

    def __init__(self, layers: Sequence[LoraForm]) -> None:
        first: Any = layers[0].base
        self.is_joined = len(layers) > 1
        self._is_packed = self.is_joined or (
            isinstance(first, PackedLinear) and not first.siblings.are_joined
        )
        self._matmul = first.matmul if self._is_packed else first
        self._is_interleaved = self.is_joined and first.siblings.are_interleaved
        widths = first.siblings.widths if self.is_joined else []
        self._later_widths = [*widths, *[0] * PARTS][1:PARTS]
        self._rounds = _rounds_of(layers)
        self.can_gate = self._is_interleaved or (len(layers) == 2 and bool(self._rounds))

    def __call__(self, x: Tensor, residual: Tensor | None = None, gate: str | None = None) -> Tensor:
        y: Tensor
        if self._rounds:
            y = self._adapted(self._matmul.forward(x), x, residual, gate)
        elif self._is_packed:
            y = self._matmul.forward(x, residual=residual, gate=gate)
        else:
            y = self._matmul.forward(x) if residual is None else self._matmul.forward(x) + residual
        return y

    def _adapted(self, y: Tensor, x: Tensor, residual: Tensor | None, gate: str | None) -> Tensor:
        """The residual comes last, since a small product would be lost in rounding it again."""
        rows, sums = x.flatten(0, -2), y.flatten(0, -2)
        flat = None if residual is None else residual.flatten(0, -2)
        for adapters in self._rounds:
            ending = (flat, GATES.index(gate)) if adapters is self._rounds[-1] else (None, 0)
            parts = (value for adapter in adapters for value in adapter)
            rank = max(len(each.a) for each in adapters if each.a is not None)
            add = add_lora_by_blas if is_blas_faster(len(rows), rank) else add_lora
            sums = add(sums, rows, *parts, *self._later_widths, self._is_interleaved, *ending)
        return sums.view(*x.shape[:-1], sums.shape[1])


def _rounds_of(layers: Sequence[LoraForm]) -> list[list[Adapter]]:
    """One call of the op takes an adapter of each layer, if they are of one type."""
    rounds: dict[object, list[Adapter]] = {}
    for part, layer in enumerate(layers):
        for turn, adapter in enumerate(layer.adapters):
            assert adapter.a is not None
            rounds.setdefault((turn, adapter.a.dtype), [Adapter()] * PARTS)[part] = adapter
    return list(rounds.values())


def _unwrapped(layer: nn.Module, dtype: torch.dtype) -> LoraForm:
    """A wrapper that does anything else stays, and runs its own code."""
    if is_peft_wrapper(layer):
        with contextlib.suppress(UnlikeError):
            return lora_form(layer, dtype)
    return LoraForm(layer, [])


def projections_of(modules: Sequence[nn.Module], dtype: torch.dtype) -> list[Projection]:
    """One for all, if they are joined in that order, or else one for each. They take inputs of `dtype`."""
    layers = [_unwrapped(module, dtype) for module in modules]
    bases, first = [layer.base for layer in layers], layers[0].base
    if isinstance(first, PackedLinear) and first.siblings.are_joined and first.siblings.members == bases:
        return [Projection(layers)]
    return [Projection([layer]) for layer in layers]
