"""Layers in the tiled layouts."""

from typing import Any

import torch

from kernels_py._formats import reference
from kernels_py._formats.fusion import Fusion
from kernels_py._nn.storage import Storage
from kernels_py._ops import tiled as _ops


class TiledStorage(Storage):
    def __init__(self, layout: str, k: int, n: int, group_size: int) -> None:
        super().__init__(layout, k, n, group_size)
        self._sizes = _ops.NUMBERS.index(layout), k, group_size

    def operands(self, layer: Any) -> tuple[torch.Tensor | None, ...]:
        buffers = layer._buffers
        return buffers["qweight"], buffers["scales"], buffers["column_scales"], buffers["order"]

    def multiply(self, x: torch.Tensor, fusion: Fusion, *operands: Any, mode: int = 0) -> torch.Tensor:
        *weights, order = operands
        return _ops.tiled_gemm(x, *weights, *self._sizes, order if len(order) else None, *fusion, mode)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        *weights, order = operands
        dense = _ops.tiled_dequantize(*weights, *self._sizes, dtype == torch.bfloat16).to(dtype)
        return dense[reference.positions(order, self.k)] if len(order) else dense

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:
        shape = getattr(incoming.get("order"), "shape", None)
        if shape != layer.order.shape and shape in ((0,), (self.k,)):
            layer.order = layer.order.new_empty(shape)
