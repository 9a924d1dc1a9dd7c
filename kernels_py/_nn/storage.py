"""What QuantLinear asks of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from kernels_py._base.arguments import reject
from kernels_py._nn.watched import unwatched, watched

Bits = int | Sequence[int] | None
GroupSize = int | Mapping[int, int]


class Storage(ABC):
    """The tensors are the layer's buffers, where torch's tools can see them. This holds the rest."""

    # The packed tensors hold whole multiples of these, and can be cut only between them.
    k_multiple: ClassVar[int] = 1
    n_multiple: ClassVar[int] = 1
    # Buffers that `prepare` derives, which are None until then and are never saved.
    derived_names: tuple[str, ...] = ()
    # Buffers that a derived one may replace. `restored` gives them back.
    replaced_names: tuple[str, ...] = ()

    def __init__(self, k: int, n: int, group_size: int | None) -> None:
        self.k, self.n, self.group_size = k, n, group_size
        # What the derived buffers come from: each one's name, itself, a plain alias and that one's version.
        self._origins: list[tuple[str, torch.Tensor, torch.Tensor, int]] | None = None

    @abstractmethod
    def blank(self, device: torch.device | str | None) -> dict[str, torch.Tensor]:
        """A checkpoint's tensors for weights that are all zero."""

    @abstractmethod
    def round(self, weight: torch.Tensor, group_size: GroupSize, bits: Bits) -> dict[str, torch.Tensor]:
        """A checkpoint's tensors for the nearest matrix to `weight` [K, N]."""

    @abstractmethod
    def operands(self, layer: Any) -> tuple[torch.Tensor | None, ...]:
        """The tensors that `multiply` and `dense` take."""

    @abstractmethod
    def multiply(self, x: torch.Tensor, *operands: Any) -> torch.Tensor:
        """x [M, K] @ W, in a new tensor."""

    @abstractmethod
    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        """W [K, N]."""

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

    def prepare(self, layer: Any) -> None:  # noqa: B027
        """Checks the buffers' contents and derives the others. This may sync."""

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:  # noqa: B027
        """Readies the buffers to receive `incoming`, the layer's part of a state dict, and may amend it."""

    def before_assignment(self, layer: Any, name: str) -> None:  # noqa: B027
        """One of `replaced_names` is about to get a tensor for good."""

    def restored(self, layer: Any) -> dict[str, torch.Tensor]:
        """A checkpoint's tensors that the layer holds in another form."""
        return {}


def expect_multiple(name: str, value: int, multiple: int) -> None:
    if value <= 0 or value % multiple != 0:
        reject(name, "a positive number" if multiple == 1 else f"a positive multiple of {multiple}", value)


def expect_four_bits(bits: Bits) -> None:
    if bits not in (None, 4):
        reject("bits", "None or 4, in any layout but exl2", bits)


def read_group_size(group_size: GroupSize) -> int:
    if isinstance(group_size, Mapping):
        reject("group_size", "one number, in any layout but exl2", group_size)
    return group_size
