"""What QuantLinear asks of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from kernels_py._arguments import reject

Bits = int | Sequence[int] | None
GroupSize = int | Mapping[int, int]


class Storage(ABC):
    """The tensors are the layer's buffers, where torch's tools can see them. This holds the rest."""

    # The packed tensors hold whole multiples of these, and can be cut only between them.
    k_multiple: ClassVar[int] = 1
    n_multiple: ClassVar[int] = 1
    # Buffers that `prepare` derives, which are None until then and are never saved.
    derived_names: tuple[str, ...] = ()

    def __init__(self, k: int, n: int, group_size: int | None) -> None:
        self.k, self.n, self.group_size = k, n, group_size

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

    def is_prepared(self, layer: Any) -> bool:
        """Whether the derived buffers belong to the layer's present ones."""
        return True

    def mark_prepared(self, layer: Any, is_prepared: bool) -> None:  # noqa: B027
        """Says so of the present buffers, which may be the old ones on another device."""

    def prepare(self, layer: Any) -> None:  # noqa: B027
        """Checks the buffers' contents and derives the others. This may sync."""

    def before_load(self, layer: Any, incoming: dict[str, Any]) -> None:  # noqa: B027
        """Readies the buffers to receive `incoming`, the layer's part of a state dict, and may amend it."""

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
