"""One matrix of several experts, as a grouped GEMM reads them."""

from torch import Tensor

from kernels_py._formats.stacks import part_of
from kernels_py._formats.weights import Weights
from kernels_py._hf.modules.packed import InnerLinear
from kernels_py._nn.experts import padded_for


class Stack(InnerLinear):
    """Its buffers have a leading axis of experts."""

    def _adopt(self, tensors: dict[str, Tensor]) -> None:
        if "sources" in tensors:
            self.register_buffer("sources", None)
            self._weight_names += ("sources",)
        super()._adopt(tensors)

    def read_for(self, x: Tensor) -> Weights:
        """As `_weights`, but quick enough for every call."""
        self._note_capture(x)
        held = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        return Weights(self.layout, self.in_features, self.out_features, self._storage.group_size, held)

    def matrix(self, place: int) -> Weights:
        """Views."""
        return part_of(self._weights(), place)

    def multiply_by(self, place: int, x: Tensor) -> Tensor:
        """By one expert's, with a gradient for x."""
        matrix = self.matrix(place)
        if "sources" in matrix.tensors:
            x = x[:, matrix.tensors["sources"]]
        operands = [None if each is None else each[place] for each in self._storage.operands(self)]
        y = self._multiply(padded_for(matrix, x), operands)
        return y if self.bias is None else y + self.bias[place]
