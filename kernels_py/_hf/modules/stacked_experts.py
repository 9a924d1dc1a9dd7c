"""gpt-oss's experts, which a checkpoint holds as one tensor for each matrix, with biases."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernels_py._checkpoints.layer import StoredLayer
from kernels_py._formats.stacks import as_a_stack
from kernels_py._formats.weights import Weights, join_columns
from kernels_py._hf.modules.experts import PackedExperts
from kernels_py._hf.modules.packed import LayerCodec, PackedModule
from kernels_py._hf.modules.stack import Stack
from kernels_py._hf.modules.team import Team


class StackedExperts(PackedExperts):
    def __init__(self, layers: Sequence[StoredLayer], original: Any, dtype: torch.dtype) -> None:
        """`layers` are the first matrix and the second."""
        codecs = [LayerCodec(layer, None) for layer in layers]
        PackedModule.__init__(
            self, {each.stored.key_of("").rpartition(".")[2]: each for each in codecs}, dtype
        )
        self._index_of = {codec: index for index, codec in enumerate(codecs)}
        self._start(original, original.num_experts, len(codecs), None)

    def weights_of(self, codec: LayerCodec) -> Weights:
        stack = self.teams[0].stacks[self._index_of[codec]]
        return join_columns([stack.matrix(expert) for expert in range(self.num_experts)])

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        if self.is_filled:
            for codec, weights in changes.items():
                self.teams[0].stacks[self._index_of[codec]]._become(self._stacked(weights))
            return
        stacks = [self._stacked(changes[codec]) for codec in self._index_of]
        self.teams.append(Team(stacks, range(self.num_experts), self.num_experts))
        self.is_filled = True

    def _stacked(self, weights: Weights) -> Stack:
        return Stack._holding(as_a_stack(weights, self.num_experts).copied_to(self.anchor.device))
