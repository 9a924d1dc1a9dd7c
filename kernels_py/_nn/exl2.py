"""EXL2 layers, whose tensors take their shapes from the checkpoint."""

from typing import Any

import torch
from torch.nn.functional import pad

from kernels_py._base.arguments import expect_scales_for, expect_shape
from kernels_py._formats import exl2, reference
from kernels_py._formats.exl2 import padded_columns
from kernels_py._formats.fusion import Fusion
from kernels_py._nn.storage import Storage
from kernels_py._ops import matmul as _ops
from kernels_py._ops.matrices import Exl2Matrix


class Exl2Storage(Storage):
    derived_names = ("chunks", "sources")

    def __init__(self, layout: str, k: int, n: int, group_size: int) -> None:
        super().__init__(layout, k, n, group_size)
        self._for_planner, self._scale_dtype = (2, exl2.STAGE_ROWS, 0), torch.float16

    def operands(self, layer: Any) -> tuple[torch.Tensor, ...]:
        buffers = layer._buffers
        return buffers["q_weight"], buffers["q_scale"], buffers["chunks"], buffers["sources"]

    def multiply(self, x: torch.Tensor, fusion: Fusion, *operands: Any, mode: int = 0) -> torch.Tensor:
        expect_scales_for(x, "q_scale_max", self._scale_dtype)
        n, pair = padded_columns(self.n), 2 if fusion.gate else 1
        if n != self.n:
            Fusion(gate=fusion.gate).check(x, self.n)  # the op sees an even N
            bias, residual = (each if each is None else pad(each, (0, n - self.n)) for each in fusion[:2])
            fusion = Fusion(bias, residual, fusion.gate)
        y = x.new_empty(x.shape[0], n // pair)
        _ops.exl2_gemm(x, *operands, *self._for_planner, y, *fusion)
        return y if n == self.n else y[:, : self.n // pair].clone(memory_format=torch.contiguous_format)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        q_weight, q_scale, chunks, sources = operands
        padded = q_weight.new_empty(self.k, q_weight.shape[1], dtype=dtype)
        return reference.dequantize(padded, exl2.slabs(q_weight, q_scale, chunks), sources)[:, : self.n]

    def launch_settings(self) -> object:
        return self._for_planner

    def origin_names(self, layer: Any) -> tuple[str, ...]:
        return "q_invperm", "q_scale_max", "q_groups"

    def prepare(self, layer: Any) -> None:
        self.mark_prepared(layer, False)
        if layer.q_weight.is_meta:  # any tables will do for working out shapes
            layer.chunks = layer.q_weight.new_empty(exl2.STAGE_CHUNKS, 4)
            layer.sources = layer.q_weight.new_empty(exl2.STAGE_ROWS)
            return
        expect_shape("q_invperm", layer.q_invperm, [self.k])
        divided = layer.q_scale_max / exl2.SCALE_DIVISOR  # in 16 bits, as the format's quantizer rounds it
        matrix = Exl2Matrix(layer.q_weight, None, layer.q_invperm, layer.q_scale, divided, layer.q_groups)
        layer.chunks, layer.sources = matrix.chunks, matrix.sources
        self._for_planner = matrix.bits, matrix.group_size, matrix.shared_weights
        self._scale_dtype = divided.dtype
        self.mark_prepared(layer, True)

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:
        self.mark_prepared(layer, False)
        incoming.pop("q_perm", None)  # some files carry it, and it follows from q_invperm
        for name in "q_weight", "q_scale", "q_scale_max", "q_groups":
            present, tensor = getattr(layer, name), incoming.get(name)
            if isinstance(tensor, torch.Tensor) and tensor.dim() and len(tensor) != len(present):
                setattr(layer, name, present.new_zeros(len(tensor), *present.shape[1:]))
