"""A rank's share of a packed matrix: the tensors that vLLM fills, and the weights that they mean."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._checkpoints.format import INDICES, Spec
from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import in_16_bits
from kernels_py._checkpoints.rules import Rule
from kernels_py._checkpoints.scheme import read_scheme
from kernels_py._checkpoints.settings import Settings
from kernels_py._formats.act_order import groups_in_order
from kernels_py._formats.layout import Tensors
from kernels_py._formats.numbers import FP8
from kernels_py._formats.registry import LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.weights import (
    Weights,
    columns_of_a_share,
    join_columns,
    row_share,
    rows_of_a_share,
    take_columns,
)
from kernels_py._runtime.plans import Problem

_ABSENT = -2  # in an act-order that has not been loaded. Files may hold -1.
_INPUT_SCALE = "input_global_scale"  # NVFP4's, which 16-bit activations have no use for


class Packing(NamedTuple):
    format: str  # a key of FORMATS
    rule: Rule

    @classmethod
    def of(cls, configs: Sequence[Settings]) -> "Packing":
        """From the config of each of a layer's parts."""
        schemes = [read_scheme(config) for config in configs]
        (usual, rule), *others = {(each.format, each.rules.find(["layer"])) for each in schemes}
        if others or rule is None:
            raise ValueError("its parts are not quantized alike")
        name = rule.format or usual
        takes_fp8 = rule.has_fp8_tokens and (name == "compressed-tensors" or FORMATS[name].layout == "fp8")
        # Without FP4 tensor cores, vLLM keeps those activations in 16 bits too.
        keeps_16_bits = name == "nvfp4" and not current_platform.has_device_capability(100)
        if rule.quantizes_activations and not (takes_fp8 or keeps_16_bits):
            raise ValueError("it has quantized activations")
        if not FORMATS[name].repacks and not LAYOUTS[FORMATS[name].layout].survives_repacking:
            raise ValueError(f"vLLM cannot cut the tensors of the {name} format")
        return cls(name, rule._replace(has_fp8_tokens=takes_fp8))


class Slot(NamedTuple):
    """A tensor in the checkpoint's orientation."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    k_axis: int | None  # if the ranks cut it along K
    n_axis: int | None  # without one, its first axis has a place for each part
    columns_per_step: int | Fraction

    def blank(self, *experts: int) -> Tensor:
        absent = torch.nan if self.dtype.is_floating_point else _ABSENT
        return torch.full((*experts, *self.shape), absent if self.n_axis is None else 0, dtype=self.dtype)

    def of_part(self, tensor: Tensor, part: int, start: int, width: int) -> Tensor:
        if self.n_axis is None:
            return tensor[part]
        return tensor.narrow(self.n_axis, start // self.columns_per_step, width // self.columns_per_step)


class Matrix:
    """Its columns are one or more parts, such as q, k and v, which are layers in the checkpoint."""

    def __init__(
        self, packing: Packing, k: int, widths: Sequence[int], rank: int = 0, shares: int = 1
    ) -> None:
        """Share `rank` of K's `shares`. Raises if the format cannot be cut so."""
        self.format, self.rule = FORMATS[packing.format], packing.rule
        self.k, self.widths, self.rank, self.shares = k, list(widths), rank, shares
        self.group_size = k if self.rule.group_size == -1 else min(self.rule.group_size, k)
        for width in widths:
            columns_of_a_share(self.format.layout, width, 1)
        self.rows = rows_of_a_share(self.format.layout, k, self.group_size, shares)
        self.has_all_groups = shares > 1 and (self.rule.needs_order or self.rows % self.group_size != 0)
        self._is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self.awaits_order, self.was_given_order = self.rule.needs_order and not self._is_dummy, False
        self.slots = self._slots(packing.format)
        if any(width % slot.columns_per_step for width in widths for slot in self.slots.values()):
            raise ValueError("a word or a block of it spans two parts")
        if self.format.repacks and shares > 1 and (self.rule.needs_order or self.rows % 32 != 0):
            raise ValueError("ranks would cut through its words, or through its act-order")

    def _slots(self, format_name: str) -> dict[str, Slot]:
        # A tensor's axes show in how its shape follows K and N.
        size = self.group_size if self.format.layout in ("mxfp4", "nvfp4") else 32
        base, deeper, wider = (
            specs_of(format_name, k, n, size) for k, n in ((64, 128), (128, 128), (64, 256))
        )
        slots = {}
        for name, spec in specs_of(format_name, self.k, sum(self.widths), self.group_size).items():
            if name == "weight_zero_point" and not self.rule.stores_zeros:
                continue
            k_axis, n_axis = (_changed_axis(base[name], other[name]) for other in (deeper, wider))
            if n_axis is None:
                slots[name] = Slot(
                    (len(self.widths), *map(int, filter(None, spec.shape))), _dtype_for(spec), None, None, 1
                )
                continue
            k_axis = None if self.has_all_groups and name != self.format.codes else k_axis
            shape = tuple(
                (size or 0) // (self.shares if axis == k_axis else 1) for axis, size in enumerate(spec.shape)
            )
            step = Fraction(128, base[name].shape[n_axis])
            slots[name] = Slot(shape, _dtype_for(spec), k_axis, n_axis, step if step % 1 else int(step))
        if self.rule.quantizes_activations and not self.rule.has_fp8_tokens:
            slots[_INPUT_SCALE] = Slot((len(self.widths), 1), torch.float32, None, None, 1)
        return slots

    def load_part(self, name: str, place: Tensor, loaded: Tensor) -> None:
        """Of a tensor without columns, of which vLLM's loaders would keep one for all parts, or none."""
        place.copy_(loaded.flatten())
        self.was_given_order |= name == self.format.order

    def expect_tensor_cores(self, dtype: torch.dtype) -> None:
        """Any other main loop would be slower than vLLM's kernels."""
        device, size = torch.get_default_device(), min(self.group_size, self.rows)
        if device.type == "cuda":
            layout, bits = "gemm" if self.rows % size == 0 else "gptq", 4
            if tiled := TILED_LAYOUTS.get(self.format.layout):
                layout, bits, size = tiled.name, tiled.bits, self.rows if tiled.block else size
            problem = Problem(device, 1, self.rows, sum(self.widths), size, dtype, layout=layout, bits=bits)
            if obstacle := problem.obstacles()["mma"]:
                raise ValueError(obstacle)

    def take(self, layer: nn.Module, dtype: torch.dtype, prefix: str = "") -> tuple[Tensors, Tensor | None]:
        """Removes the loaded tensors from the layer.

        Gives the weights' own, and the act-order if there is one: [..., 1, K] if the parts share it.
        """
        loaded = {name: getattr(layer, prefix + name).data for name in self.slots}
        for name in self.slots:
            delattr(layer, prefix + name)
        tensors = {
            name: self._as_read(tensor, dtype)
            for name, tensor in loaded.items()
            if name not in (self.format.order, "weight_shape", _INPUT_SCALE)
        }
        if self.rule.is_symmetric and self.format.order in self.slots:
            # vLLM reads these as the middle code whatever they hold, so some writers leave them blank.
            zeros = tensors.pop("qzeros").view(-1, self.slots["qzeros"].columns_per_step.denominator)
            if ((zeros != 0) & (zeros != zeros[0])).any():
                raise ValueError(
                    "the config calls it symmetric, but its zero points are not; correct its sym"
                )
        return tensors, self._act_order(loaded.get(self.format.order))

    def _as_read(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self._is_dummy and self.format.layout == "nvfp4" and tensor.dtype == FP8:
            return torch.zeros_like(tensor)  # random scales could be negative, or overflow float16
        is_narrowed = tensor.is_floating_point() and LAYOUTS[self.format.layout].has_16_bit_scales
        return _narrowed(tensor, dtype) if is_narrowed else tensor

    def _act_order(self, orders: Tensor | None) -> Tensor | None:
        if self.awaits_order and not (
            self.was_given_order and orders is not None and (orders != _ABSENT).all()
        ):
            raise ValueError(f"the config calls for {self.format.order}, and vLLM has not loaded it")
        if orders is None or not self.was_given_order:
            return None
        orders = orders.clamp(min=0)
        in_order = groups_in_order(self.k, self.group_size, orders.device)
        if not ((orders > 0).any(-1) & (orders != in_order).any(-1)).any():  # blanks mean "in order" too
            return None
        if self.shares > 1 and not self.has_all_groups:
            raise ValueError(f"its {self.format.order} reorders the rows, but the config has no act-order")
        return orders[..., :1, :] if (orders == orders[..., :1, :]).all() else orders

    def operand_names(self, number: int, prefix: str = "") -> list[str]:
        """For the four operands of what `read` gives at that place.

        vLLM offloads by the loaded names, and finds a layer's device by that of its codes. The third
        gets another, so that a state dict of repacked weights cannot be loaded as a checkpoint.
        """
        third = "column_scales" if self.format.layout in TILED_LAYOUTS else "zero_points"
        names = self.format.codes, next(name for name in self.slots if "scale" in name), third, "sources"
        return [f"{prefix}{name}_{number}" if number else prefix + name for name in names]

    def read(self, tensors: Tensors, orders: Tensor | None) -> list[Weights]:
        """One for each of `orders`, from what `take` gives.

        N may hold several experts, unless there are orders or the format repacks.
        """
        starts = list(itertools.accumulate([0, *self.widths[:-1]]))
        if self.format.repacks:  # each part may have a scale of its own
            parts = [
                self._share(
                    {
                        name: self.slots[name].of_part(each, part, start, width)
                        for name, each in tensors.items()
                    },
                    None if orders is None else orders[part % len(orders)],
                )
                for part, (start, width) in enumerate(zip(starts, self.widths, strict=True))
            ]
            return [join_columns(parts)] if orders is None or len(orders) == 1 else parts
        if orders is None or len(orders) == 1:
            return [self._share(tensors, None if orders is None else orders[0])]
        return [
            take_columns(self._share(tensors, order), start, width).copied_to(order.device)
            for order, start, width in zip(orders, starts, self.widths, strict=True)
        ]

    def _share(self, tensors: Tensors, order: Tensor | None) -> Weights:
        codes, slot = tensors[self.format.codes], self.slots[self.format.codes]
        n = int(codes.shape[slot.n_axis or 0] * slot.columns_per_step)
        if order is not None:
            tensors = tensors | {self.format.order: order}
        if not self.has_all_groups:
            size = min(self.group_size, self.rows)
            return self.format.read(Weights(self.format.layout, self.rows, n, size, tensors))
        # Copies of this rank's codes stand in for the other ranks'.
        tensors = tensors | {self.format.codes: torch.cat([codes] * self.shares, slot.k_axis or 0)}
        whole = self.format.read(Weights(self.format.layout, self.k, n, self.group_size, tensors))
        return row_share(whole, self.rank, self.shares)


def _changed_axis(spec: Spec, other: Spec) -> int | None:
    return next((axis for axis, size in enumerate(other.shape) if size != spec.shape[axis]), None)


def _dtype_for(spec: Spec) -> torch.dtype:
    """One that holds the file's tensor exactly, whichever it has."""
    if spec.dtypes[0] in FLOAT_DTYPES_AND_FP32:
        return torch.float32
    return torch.int32 if spec.dtypes == INDICES else spec.dtypes[0]


def _narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales of the activations' own dtype are the quickest, if that holds them."""
    for narrow in dtype, torch.float16:
        if scales.to(narrow).float().allclose(scales, rtol=0, atol=0, equal_nan=True):
            return scales.to(narrow)
    return in_16_bits({"scales": scales}, dtype)["scales"]


def hold(layer: nn.Module, name: str, tensor: Tensor | None) -> str:
    """As a parameter of the layer itself, where vLLM's sleeping and reloading find it."""
    layer.register_parameter(name, None if tensor is None else nn.Parameter(_compact(tensor), False))
    return name


def _compact(tensor: Tensor) -> Tensor:
    """A view would keep all of what it was cut from."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
