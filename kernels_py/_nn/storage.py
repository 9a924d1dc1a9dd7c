"""How QuantLinear hands its buffers to an op."""

from typing import Any

import torch

from kernels_py._formats import reference
from kernels_py._formats.fusion import Fusion
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._nn.watched import unwatched, watched
from kernels_py._ops import matmul as _ops


class Storage:
    """The tensors are the layer's buffers, where torch's tools can see them. This holds the rest.

    It serves a layout whose op is the standard one, and reads a checkpoint's tensors as they are.
    """

    # Buffers that `prepare` derives, which are None until then and are never saved.
    derived_names: tuple[str, ...] = ()
    # Buffers that a derived one may replace. `restored` gives them back.
    replaced_names: tuple[str, ...] = ()

    def __init__(self, layout: str, k: int, n: int, group_size: int) -> None:
        self.layout, self.k, self.n, self.group_size = layout, k, n, group_size
        # What the derived buffers come from: each one's name, itself, a plain alias and that one's version.
        self._origins: list[tuple[str, torch.Tensor, torch.Tensor, int]] | None = None

    def operands(self, layer: Any) -> tuple[torch.Tensor | None, ...]:
        """The tensors that `multiply` and `dense` take."""
        buffers = layer._buffers  # much quicker than a module's attributes
        return buffers["qweight"], buffers["scales"], buffers["qzeros"]

    def multiply(self, x: torch.Tensor, fusion: Fusion, *operands: Any, mode: int = 0) -> torch.Tensor:
        """x [M, K] @ W through the fusion, in a new tensor. `mode` is the op's `activations`, if any."""
        return _ops.STANDARD[self.layout](x, *operands, self.group_size, *fusion)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        """W [K, N]."""
        qweight, scales, qzeros = operands
        slabs = INT4_LAYOUTS[self.layout].slabs(qweight, scales, qzeros, self.group_size)
        return reference.dequantize(scales.new_empty(self.k, self.n, dtype=dtype), slabs)

    def launch_settings(self) -> object:
        """What `multiply` gives the op besides tensors, where that depends on the weights."""
        return None

    def origin_names(self, layer: Any) -> tuple[str, ...]:
        """Of the buffers that `prepare` has read, and that the kernels do not."""
        return ()

    def is_prepared(self, layer: Any) -> bool:
        """Whether the derived buffers belong to the layer's present ones."""
        if self._origins is None:
            return not self.derived_names
        buffers, has_versions = layer._buffers, not torch.compiler.is_compiling()
        for name, buffer, alias, version in self._origins:
            if buffers[name] is not buffer or (has_versions and alias._version != version):
                return False
        return True

    def mark_prepared(self, layer: Any, is_prepared: bool) -> None:
        """Says so of the present buffers, which may be the old ones on another device."""
        self._origins = None
        if not is_prepared or not self.derived_names:
            return
        buffers, names, origins = layer._buffers, self.origin_names(layer), []
        for name, buffer in buffers.items():
            buffers[name] = watched(buffer, layer, name) if name in names else unwatched(buffer)
            if name in names:
                alias = unwatched(buffers[name])
                origins.append((name, buffers[name], alias, alias._version))
        self._origins = origins

    def prepare(self, layer: Any) -> None:
        """Checks the buffers' contents and derives the others. This may sync."""

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:
        """Readies the buffers to receive `incoming`, the layer's part of a state dict, and may amend it."""

    def before_assignment(self, layer: Any, name: str) -> None:
        """One of `replaced_names` is about to get a tensor for good."""

    def restored(self, layer: Any) -> dict[str, torch.Tensor]:
        """A checkpoint's tensors that the layer holds in another form."""
        return {}


class GemmStorage(Storage):
    def multiply(self, x: torch.Tensor, fusion: Fusion, *operands: Any, mode: int = 0) -> torch.Tensor:
        return _ops.awq_gemm(x, *operands, *fusion, mode)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        return _ops.awq_dequantize(*operands).to(dtype)
