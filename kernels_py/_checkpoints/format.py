"""How a checkpoint format's tensors map to those of a QuantLinear layout, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import Weights

INDICES = (torch.int16, torch.int32, torch.int64)


class Spec(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int | None, ...]  # None where the contents decide
    is_optional: bool = False
    may_be_squeezed: bool = False  # writers differ in its axes of size 1

    def allows(self, shape: tuple[int, ...]) -> bool:
        wanted = self.shape
        if self.may_be_squeezed:
            return [size for size in shape if size != 1] == [size for size in wanted if size != 1]
        return len(shape) == len(wanted) and all(a in (None, b) for a, b in zip(wanted, shape, strict=True))


class Format:
    """One whose tensors are its layout's own."""

    # What `convert` may write, so that the format's other readers take it.
    writes_act_order = writes_bfloat16_scales = False
    writes_zero_point_0 = writes_experts_zero_points = writes_conv1d = True
    order = "g_idx"  # the tensor that gives each row's group, if the format has it
    separator = "."  # between a layer's name and a tensor's
    repacks = False  # whether `read` and `write` go through every code

    def __init__(self, layout: str) -> None:
        self.layout, self.codes = layout, LAYOUTS[layout].codes

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        """Raises if the layout cannot hold such a layer."""
        return {
            name: Spec(FLOAT_DTYPES_AND_FP32 if t.is_floating_point() else (t.dtype,), tuple(t.shape))
            for name, t in LAYOUTS[self.layout].blank(k, n, group_size, "meta").items()
        }

    def unaligned_specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        """For any N that a file can hold, which may be more than the layout can."""
        return self.specs(k, n, group_size)

    def aligned(self, tensors: dict[str, Tensor], n: int) -> tuple[dict[str, Tensor], int]:
        """A file's tensors, padded to an N that the layout holds, and that N."""
        return tensors, n

    def read(self, stored: Weights) -> Weights:
        """`stored` holds the file's tensors. Here and in `write`, the codes may be a view of those given."""
        return stored

    def write(self, weights: Weights) -> dict[str, Tensor]:
        """Every tensor that a file may hold for the layer."""
        return dict(weights.tensors)

    def symmetric_zeros(self, qzeros: Tensor, n: int) -> Tensor | None:
        """The middle code as this format stores them, if that is what a symmetric file's `qzeros` mean."""
        return qzeros


def expect_stated_shape(tensors: dict[str, Tensor], k: int, n: int) -> None:
    """compressed-tensors' packed layers may state theirs."""
    if (shape := tensors.get("weight_shape")) is not None and shape.tolist() != [n, k]:
        raise ValueError(f"weight_shape holds {shape.tolist()}, but the config gives {[n, k]}")
