"""GPTQ layers. One with act-order holds `sorted_qweight` in place of `qweight`, and restores that to save."""

from typing import Any

import torch

from kernels_py._formats import gptq, reference
from kernels_py._formats.act_order import groups_in_order, groups_meant_by
from kernels_py._formats.fusion import Fusion
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._nn.storage import Storage
from kernels_py._ops import matmul as _ops
from kernels_py._ops.matrices import GptqMatrix


class GptqStorage(Storage):
    replaced_names = ("qweight",)
    derived_names = ("sorted_qweight", "sorted_scales", "sorted_qzeros", "sources")

    def __init__(self, layout: str, k: int, n: int, group_size: int) -> None:
        super().__init__(layout, k, n, group_size)
        self._sorted_group_size = self.group_size
        self._has_loaded_g_idx = False
        # The layer's own sorted_qweight and sources, while functional_call lends it another qweight.
        self._set_aside: tuple[torch.Tensor, torch.Tensor] | None = None

    def operands(self, layer: Any) -> tuple[torch.Tensor | None, ...]:
        buffers = layer._buffers
        if (sources := buffers["sources"]) is None:
            return buffers["qweight"], buffers["scales"], buffers["qzeros"], None
        if buffers["sorted_scales"] is None:
            return buffers["sorted_qweight"], buffers["scales"], buffers["qzeros"], sources
        return buffers["sorted_qweight"], buffers["sorted_scales"], buffers["sorted_qzeros"], sources

    def multiply(self, x: torch.Tensor, fusion: Fusion, *operands: Any, mode: int = 0) -> torch.Tensor:
        qweight, scales, qzeros, sources = operands
        y = x.new_empty(x.shape[0], self.n // 2 if fusion.gate else self.n)
        _ops.gptq_gemm(x, qweight, scales, qzeros, self._sorted_group_size, sources, y, *fusion, mode)
        return y

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        qweight, scales, qzeros, sources = operands
        slabs = INT4_LAYOUTS[self.layout].slabs(qweight, scales, qzeros, self._sorted_group_size)
        return reference.dequantize(scales.new_empty(self.k, self.n, dtype=dtype), slabs, sources)

    def launch_settings(self) -> object:
        return self._sorted_group_size

    def origin_names(self, layer: Any) -> tuple[str, ...]:
        has_lent_copy = layer.sources is not None and layer.qweight is not None
        copied = ("qweight",) if has_lent_copy else ()
        return "g_idx", *copied, *(() if layer.sorted_scales is None else ("scales", "qzeros"))

    def is_prepared(self, layer: Any) -> bool:
        has_qweight, is_sorted = layer._buffers["qweight"] is not None, layer._buffers["sources"] is not None
        is_settled = has_qweight != is_sorted if self._set_aside is None else has_qweight
        return is_settled and super().is_prepared(layer)

    def prepare(self, layer: Any) -> None:
        self._unsort(layer)
        if any(tensor.is_meta for tensor in (layer.qweight, layer.scales, layer.qzeros, layer.g_idx)):
            return
        gptq.check(layer.qweight, layer.scales, layer.qzeros, self.group_size)
        g_idx = groups_meant_by(layer.g_idx, self.k, self.group_size)
        matrix = GptqMatrix(layer.qweight, layer.scales, layer.qzeros, g_idx)
        self._sorted_group_size = matrix.group_size
        if matrix.sources is not None:
            layer.sorted_qweight, layer.sources = matrix.qweight, matrix.sources
            if self._set_aside is None:
                layer.qweight = None
        if matrix.has_uneven_groups:
            layer.sorted_scales, layer.sorted_qzeros = matrix.scales, matrix.qzeros
        self.mark_prepared(layer, True)

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:
        if "g_idx" in incoming:
            self._has_loaded_g_idx = True
        elif "qweight" in incoming and not self._has_loaded_g_idx and layer.sources is None:
            # Files from before act-order have none.
            incoming["g_idx"] = groups_in_order(self.k, self.group_size, incoming["qweight"].device)
        self._unsort(layer)
        self._set_aside = None

    def before_assignment(self, layer: Any, name: str) -> None:
        self._forget_sorted(layer)
        self._set_aside = None

    def restored(self, layer: Any) -> dict[str, torch.Tensor]:
        if layer.qweight is not None:
            return {}
        qweight, sources = self._set_aside or (layer.sorted_qweight, layer.sources)
        return {
            "qweight": gptq.take_rows(qweight, reference.positions(sources, self.k)).to(layer.g_idx.device)
        }

    def _unsort(self, layer: Any) -> None:
        if layer.qweight is None:
            layer.qweight = self.restored(layer)["qweight"]
        elif layer.sources is not None and self._set_aside is None:
            self._set_aside = layer.sorted_qweight, layer.sources
        self._forget_sorted(layer)

    def _forget_sorted(self, layer: Any) -> None:
        self.mark_prepared(layer, False)
        layer._buffers.update(dict.fromkeys(self.derived_names))
        self._sorted_group_size = self.group_size
