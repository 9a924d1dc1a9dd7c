"""A rank's share of a packed matrix: the tensors that vLLM fills, and the weights that they mean."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import in_16_bits
from kernels_py._checkpoints.rules import Rule
from kernels_py._checkpoints.scheme import read_scheme
from kernels_py._checkpoints.settings import Settings
from kernels_py._formats.act_order import groups_in_order
from kernels_py._formats.layout import Tensors
from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import (
    Weights,
    columns_of_a_share,
    row_share,
    rows_of_a_share,
    take_columns,
)
from kernels_py._runtime.plans import Problem

_ABSENT = -2  # in an act-order that has not been loaded. Files may hold -1.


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
        if rule.quantizes_activations:
            raise ValueError("it has quantized activations")
        name = rule.format or usual
        if FORMATS[name].repacks or not LAYOUTS[FORMATS[name].layout].survives_repacking:
            raise ValueError(f"vLLM cannot cut the tensors of the {name} format")
        return cls(name, rule)


class Slot(NamedTuple):
    """A tensor in the checkpoint's orientation."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    k_axis: int | None  # if the ranks cut it along K
    n_axis: int | None
    columns_per_step: int

    def blank(self, *experts: int) -> Tensor:
        return torch.full((*experts, *self.shape), _ABSENT if self.n_axis is None else 0, dtype=self.dtype)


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
        self.awaits_order = (
            self.rule.needs_order and get_current_vllm_config().load_config.load_format != "dummy"
        )
        self.was_given_order = False
        self.slots = self._slots(packing.format)

    def _slots(self, format_name: str) -> dict[str, Slot]:
        # A tensor's axes show in how its shape follows K and N.
        base, deeper, wider = (specs_of(format_name, k, n, 32) for k, n in ((64, 8), (128, 8), (64, 16)))
        slots = {}
        for name, spec in specs_of(format_name, self.k, sum(self.widths), self.group_size).items():
            if name == "weight_zero_point" and not self.rule.stores_zeros:
                continue
            k_axis, n_axis = (
                next(
                    (axis for axis, size in enumerate(other[name].shape) if size != base[name].shape[axis]),
                    None,
                )
                for other in (deeper, wider)
            )
            if name == self.format.order or (self.has_all_groups and name != self.format.codes):
                k_axis = None
            shape = tuple(
                (size or 0) // (self.shares if axis == k_axis else 1) for axis, size in enumerate(spec.shape)
            )
            # float32 holds the file's scales exactly, whatever their dtype.
            dtype = torch.float32 if spec.dtypes[0].is_floating_point else torch.int32
            step = 1 if n_axis is None else 8 // (base[name].shape[n_axis] or 1)
            slots[name] = Slot(
                (len(self.widths), *shape) if name == self.format.order else shape,
                dtype,
                k_axis,
                n_axis,
                step,
            )
        return slots

    def expect_tensor_cores(self, dtype: torch.dtype) -> None:
        """Any other main loop would be slower than vLLM's kernels."""
        device, size = torch.get_default_device(), min(self.group_size, self.rows)
        if device.type == "cuda":
            layout = "gemm" if self.rows % size == 0 else "gptq"
            problem = Problem(device, 1, self.rows, sum(self.widths), size, dtype, layout=layout)
            if obstacle := problem.obstacles()["mma"]:
                raise ValueError(obstacle)

    def take(self, layer: nn.Module, dtype: torch.dtype, prefix: str = "") -> tuple[Tensors, Tensor | None]:
        """Removes the loaded tensors from the layer.

        Gives those with columns, and the act-order if there is one: [..., 1, K] if the parts share it.
        """
        loaded = {name: getattr(layer, prefix + name).data for name in self.slots}
        for name in self.slots:
            delattr(layer, prefix + name)
        tensors = {
            name: _narrowed(tensor, dtype) if tensor.is_floating_point() else tensor
            for name, tensor in loaded.items()
            if self.slots[name].n_axis is not None
        }
        if self.rule.is_symmetric and self.format.order in self.slots:
            # vLLM reads these as 8 whatever they hold, so some writers leave them blank.
            zeros = tensors.pop("qzeros")
            if ((zeros != 0) & (zeros != zeros.flatten()[0])).any():
                raise ValueError(
                    "the config calls it symmetric, but its zero points are not; correct its sym"
                )
        return tensors, self._act_order(loaded.get(self.format.order))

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
        """For the codes, scales, zero points and sources of what `read` gives at that place.

        vLLM offloads by the loaded names, and finds a layer's device by that of its codes. The zero points
        get another, so that a state dict of repacked weights cannot be loaded as a checkpoint.
        """
        scales = next(name for name, slot in self.slots.items() if slot.dtype.is_floating_point)
        names = self.format.codes, scales, "zero_points", "sources"
        return [f"{prefix}{name}_{number}" if number else prefix + name for name in names]

    def read(self, tensors: Tensors, orders: Tensor | None) -> list[Weights]:
        """One for each of `orders`, from what `take` gives. Without any, N may hold several experts."""
        if orders is None or len(orders) == 1:
            return [self._share(tensors, None if orders is None else orders[0])]
        starts = itertools.accumulate([0, *self.widths])
        return [
            take_columns(self._share(tensors, order), start, width).copied_to(order.device)
            for order, start, width in zip(orders, starts, self.widths, strict=False)
        ]

    def _share(self, tensors: Tensors, order: Tensor | None) -> Weights:
        codes, slot = tensors[self.format.codes], self.slots[self.format.codes]
        n = codes.shape[slot.n_axis or 0] * slot.columns_per_step
        if order is not None:
            tensors = tensors | {self.format.order: order}
        if not self.has_all_groups:
            size = min(self.group_size, self.rows)
            return self.format.read(Weights(self.format.layout, self.rows, n, size, tensors))
        # Copies of this rank's codes stand in for the other ranks'.
        tensors = tensors | {self.format.codes: torch.cat([codes] * self.shares, slot.k_axis or 0)}
        whole = self.format.read(Weights(self.format.layout, self.k, n, self.group_size, tensors))
        return row_share(whole, self.rank, self.shares)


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
