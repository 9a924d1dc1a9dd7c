"""gpt-oss's experts, which a checkpoint holds as one tensor for each matrix, with biases."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import StoredLayer
from kernels_py._formats.weights import Weights, join_columns, take_columns
from kernels_py._hf.modules.experts import PackedExperts
from kernels_py._hf.modules.packed import LayerCodec, PackedModule
from kernels_py._hf.modules.stack import Stack
from kernels_py._ops.grouped import BLOCK_SIZE
from kernels_py._ops.routing import moe_align


class StackedExperts(PackedExperts):
    _absent_names = PackedExperts._absent_names | {"gate_up_proj_bias", "down_proj_bias"}

    def __init__(self, layers: Sequence[StoredLayer], original: Any, dtype: torch.dtype) -> None:
        """`layers` are the first matrix and the second."""
        codecs = [LayerCodec(layer, None) for layer in layers]
        PackedModule.__init__(
            self, {each.stored.key_of("").rpartition(".")[2]: each for each in codecs}, dtype
        )
        self._attribute_of = dict(zip(codecs, ("gate_up", "down"), strict=True))
        self.num_experts, self._process_group = original.num_experts, None
        self.alpha, self.limit, self._apply_gate = original.alpha, original.limit, type(original)._apply_gate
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

    def of_slots(
        self, x: Tensor, chosen: Tensor, shares: Tensor, routing: list[Tensor], weighs: bool
    ) -> Tensor:
        first, second = (self._stack_of(codec) for codec in self._attribute_of)
        moe_align(chosen, self.num_experts, BLOCK_SIZE, *routing)
        inner = self._gated(first.multiply_slots(x.unsqueeze(1), shares, routing, False) + first.bias[chosen])
        y: Tensor = second.multiply_slots(inner, shares, routing, False) + second.bias[chosen]
        return (y * shares.unsqueeze(2)).to(y.dtype) if weighs else y

    def _one(self, expert: int, x: Tensor) -> Tensor:
        first, second = (self._stack_of(codec) for codec in self._attribute_of)
        inner = self._gated(first.multiply_by(expert, x) + first.bias[expert])
        y: Tensor = second.multiply_by(expert, inner) + second.bias[expert]
        return y

    def _gated(self, both: Tensor) -> Tensor:
        inner: Tensor = self._apply_gate(self, both)
        return inner


def _stacked(weights: Weights, experts: int) -> nn.Module:
    n = weights.n // experts
    return Stack.of(experts, lambda expert: take_columns(weights, expert * n, n))
