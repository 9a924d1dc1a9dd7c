"""A layer's packed tensors as a value, which can be cut and joined without dequantizing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._formats.act_order import groups_in_order
from kernels_py._formats.convert import convert
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS, TILED_LAYOUTS

_WITH_PLAIN_ROWS = INT4_LAYOUTS | TILED_LAYOUTS


class Weights(NamedTuple):
    layout: str
    k: int
    n: int
    group_size: int  # from 1 to k; EXL2 ignores it
    tensors: dict[str, Tensor]  # QuantLinear's state dict; they may be views

    def with_tensor(self, name: str, tensor: Tensor) -> "Weights":
        return self._replace(tensors=self.tensors | {name: tensor})

    def copied_to(self, device: torch.device) -> "Weights":
        """Contiguous, and sharing nothing. Only the elements in view are read."""
        moved = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return self._replace(
            tensors={
                name: tensor.clone(memory_format=torch.contiguous_format)
                if tensor is self.tensors[name]
                else tensor.contiguous()
                for name, tensor in moved.items()
            }
        )


def has_equal_runs(weights: Weights) -> bool:
    """Whether its groups are runs of rows of one size, as the AWQ layouts' are."""
    g_idx, size = weights.tensors.get("g_idx"), weights.group_size
    return weights.k % size == 0 and (
        g_idx is None or g_idx.equal(groups_in_order(weights.k, size, g_idx.device))
    )


def in_layout(weights: Weights, layout: str) -> Weights:
    """Raises if that layout cannot hold them."""
    if layout == weights.layout:
        return weights
    tensors = dict(weights.tensors)
    packed = tensors["qweight"], tensors["scales"], tensors["qzeros"]
    size, g_idx = weights.group_size, tensors.pop("g_idx", None)
    repacked = convert(*packed, source=weights.layout, target=layout, group_size=size, g_idx=g_idx)
    tensors |= INT4_LAYOUTS[layout].named(repacked, weights.k, size)
    return weights._replace(layout=layout, tensors=tensors)


def take_columns(weights: Weights, start: int, count: int) -> Weights:
    if count == weights.n:
        return weights
    tensors = LAYOUTS[weights.layout].take_columns(weights.tensors, start, count)
    if "bias" in tensors:
        tensors["bias"] = tensors["bias"].narrow(0, start, count)
    return weights._replace(n=count, tensors=tensors)


def can_join(parts: Sequence[Weights]) -> bool:
    def kind(part: Weights) -> object:
        return part.layout, part.k, part.group_size, {n: (t.dtype, t.device) for n, t in part.tensors.items()}

    are_alike = all(kind(part) == kind(parts[0]) for part in parts)
    return are_alike and LAYOUTS[parts[0].layout].can_join([part.tensors for part in parts])


def join_columns(parts: Sequence[Weights]) -> Weights:
    if len(parts) == 1:
        return parts[0]
    tensors = dict(parts[0].tensors)
    for name, (axis, _) in {**LAYOUTS[parts[0].layout].column_axes, "bias": (0, 1)}.items():
        if name in tensors:
            tensors[name] = torch.cat([part.tensors[name] for part in parts], axis)
    return parts[0]._replace(n=sum(part.n for part in parts), tensors=tensors)


def columns_of_a_share(layout: str, n: int, shares: int) -> int:
    return _share("outputs", n, shares, layout, LAYOUTS[layout].n_multiple)


def rows_of_a_share(layout: str, k: int, group_size: int, shares: int) -> int:
    if layout not in _WITH_PLAIN_ROWS:
        raise ValueError("cannot split EXL2's inputs: its rows are stored permuted, in groups of many widths")
    rows = _share("inputs", k, shares, layout, LAYOUTS[layout].k_multiple)
    if not LAYOUTS[layout].has_g_idx and rows % group_size != 0 and group_size % rows != 0:
        raise ValueError(
            f"cannot split {k} inputs {shares} ways: a share of {rows} would cut through a group of "
            f"{group_size}, which only the gptq layout can hold"
        )
    return rows


def _share(what: str, total: int, shares: int, layout: str, multiple: int) -> int:
    if total % (shares * multiple) != 0:
        raise ValueError(
            f"cannot split {total} {what} {shares} ways: the shares must be equal, "
            f"and in the {layout} layout a multiple of {multiple}"
        )
    return total // shares


def column_share(weights: Weights, index: int, shares: int) -> Weights:
    if shares == 1:
        return weights
    count = columns_of_a_share(weights.layout, weights.n, shares)
    return take_columns(weights, index * count, count)


def row_share(weights: Weights, index: int, shares: int) -> Weights:
    """The shares' results add up to the layer's, so only the first has the bias."""
    if shares == 1:
        return weights
    count = rows_of_a_share(weights.layout, weights.k, weights.group_size, shares)
    rows = slice(index * count, (index + 1) * count)
    tensors, group_size = _WITH_PLAIN_ROWS[weights.layout].take_rows(
        weights.tensors, weights.group_size, rows
    )
    if index == 0 and "bias" in weights.tensors:
        tensors["bias"] = weights.tensors["bias"]
    return weights._replace(k=count, group_size=group_size, tensors=tensors)
