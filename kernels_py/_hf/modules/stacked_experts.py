"""gpt-oss's experts, which a checkpoint holds as one tensor for each matrix, with biases."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import StoredLayer
from kernels_py._formats.weights import Weights, join_columns, take_columns
from kernels_py._hf.modules.experts import OwnGate, PackedExperts
from kernels_py._hf.modules.packed import LayerCodec, PackedModule
from kernels_py._hf.modules.stack import Stack


class StackedExperts(PackedExperts):
    def __init__(self, layers: Sequence[StoredLayer], original: Any, dtype: torch.dtype) -> None:
        """`layers` are the first matrix and the second."""
        codecs = [LayerCodec(layer, None) for layer in layers]
        PackedModule.__init__(
            self, {each.stored.key_of("").rpartition(".")[2]: each for each in codecs}, dtype
        )
        self._attribute_of = dict(zip(codecs, ("gate_up", "down"), strict=True))
        self.num_experts, self._process_group = original.num_experts, None
        self.act_fn = OwnGate(original)
        for name in self._attribute_of.values():
            self.register_module(name, None)

    def _stack_of(self, codec: LayerCodec) -> Any:
        return self._modules[self._attribute_of[codec]]

    def weights_of(self, codec: LayerCodec) -> Weights:
        return join_columns([self._stack_of(codec).matrix(expert) for expert in range(self.num_experts)])

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        for codec, weights in changes.items():
            stack = _stacked(weights.copied_to(self.anchor.device), self.num_experts)
            if self._stack_of(codec) is None:
                self.add_module(self._attribute_of[codec], stack)
            else:
                self._stack_of(codec)._become(stack)
        self.is_filled = True

    def _gated(self, both: Tensor) -> Tensor:
        inner: Tensor = self.act_fn(both)
        return inner


def _stacked(weights: Weights, experts: int) -> nn.Module:
    n = weights.n // experts
    return Stack.of(experts, lambda expert: take_columns(weights, expert * n, n))
