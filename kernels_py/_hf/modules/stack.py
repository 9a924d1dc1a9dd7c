"""One matrix of every expert, as a grouped GEMM reads them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import Weights, has_equal_runs
from kernels_py._hf.modules.packed import InnerLinear


class Stack(InnerLinear):
    """A matrix of each expert, along a leading axis, in a layout that has a grouped GEMM."""

    @classmethod
    def of(cls, count: int, matrix: Callable[[int], Weights]) -> "Stack":
        first = matrix(0)
        stacks = {name: tensor.new_empty(count, *tensor.shape) for name, tensor in first.tensors.items()}
        for expert in range(count):
            for name, tensor in (matrix(expert) if expert else first).tensors.items():
                stacks[name][expert] = tensor
        return cls._holding(first._replace(tensors=stacks))

    def matrix(self, expert: int) -> Weights:
        weights = self._weights()
        return weights._replace(tensors={name: tensor[expert] for name, tensor in weights.tensors.items()})

    def multiply_by(self, expert: int, x: Tensor) -> Tensor:
        y = self._multiply(x, [self.get_buffer(name)[expert] for name in self._weight_names])
        return y if self.bias is None else y + self.bias[expert]

    def multiply_slots(
        self, x: Tensor, chosen: Tensor, shares: Tensor, routing: Sequence[Tensor], weighs: bool
    ) -> Tensor:
        self._note_capture(x)
        operands, bias = self._storage.operands(self), self._buffers["bias"]
        y = self._storage.multiply_slots(x, operands, shares, *routing, weighs and bias is None)
        if bias is None:
            return y
        y = y + bias[chosen]
        return (y * shares.unsqueeze(2)).to(y.dtype) if weighs else y


def layout_in_a_stack(weights: Weights) -> str | None:
    """None if no stack can hold them, and give the same bits back."""
    layout = LAYOUTS[weights.layout]
    if layout.survives_repacking:
        return "gemm" if has_equal_runs(weights) else None
    return layout.name if layout.has_grouped_gemm and not len(weights.tensors["order"]) else None
