"""A layer's packed tensors as a value, which can be cut and joined without dequantizing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._formats import padded_groups
from kernels_py._formats.act_order import groups_in_order, groups_meant_by
from kernels_py._formats.common import ceil_div, pack_nibbles, unpack_nibbles
from kernels_py._formats.convert import convert
from kernels_py._nn.layouts import STORAGES

# For each tensor that has an axis along N: that axis, and the columns in a step along it.
_COLUMN_AXES = {
    "gemm": {"qweight": (1, 8), "scales": (1, 1), "qzeros": (1, 8), "bias": (0, 1)},
    "gemv": {"qweight": (0, 1), "scales": (0, 1), "qzeros": (0, 1), "bias": (0, 1)},
    "gemv_fast": {"qweight": (0, 4), "scales": (1, 1), "qzeros": (1, 1), "bias": (0, 1)},
    "gptq": {"qweight": (1, 1), "scales": (1, 1), "qzeros": (1, 8), "bias": (0, 1)},
    "exl2": {"q_weight": (1, 1), "q_scale": (1, 8), "bias": (0, 1)},
}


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
    tensors |= convert(*packed, source=weights.layout, target=layout, group_size=size, g_idx=g_idx)._asdict()
    if layout == "gptq":
        tensors["g_idx"] = groups_in_order(weights.k, size, packed[0].device)
    return weights._replace(layout=layout, tensors=tensors)


def take_columns(weights: Weights, start: int, count: int) -> Weights:
    if count == weights.n:
        return weights
    tensors = dict(weights.tensors)
    for name, (axis, step) in _COLUMN_AXES[weights.layout].items():
        if name in tensors:
            tensors[name] = tensors[name].narrow(axis, start // step, count // step)
    return weights._replace(n=count, tensors=tensors)


def can_join(parts: Sequence[Weights]) -> bool:
    """EXL2 never can: each matrix has its own widths and largest scales."""

    def kind(part: Weights) -> object:
        return part.layout, part.k, part.group_size, {n: (t.dtype, t.device) for n, t in part.tensors.items()}

    first = parts[0]
    return (
        first.layout != "exl2"
        and all(kind(part) == kind(first) for part in parts)
        and (first.layout != "gptq" or all(p.tensors["g_idx"].equal(first.tensors["g_idx"]) for p in parts))
    )


def join_columns(parts: Sequence[Weights]) -> Weights:
    if len(parts) == 1:
        return parts[0]
    tensors = dict(parts[0].tensors)
    for name, (axis, _) in _COLUMN_AXES[parts[0].layout].items():
        if name in tensors:
            tensors[name] = torch.cat([part.tensors[name] for part in parts], axis)
    return parts[0]._replace(n=sum(part.n for part in parts), tensors=tensors)


def columns_of_a_share(layout: str, n: int, shares: int) -> int:
    return _share("outputs", n, shares, layout, STORAGES[layout].n_multiple)


def rows_of_a_share(layout: str, k: int, group_size: int, shares: int) -> int:
    if layout == "exl2":
        raise ValueError("cannot split EXL2's inputs: its rows are stored permuted, in groups of many widths")
    rows = _share("inputs", k, shares, layout, STORAGES[layout].k_multiple)
    if layout != "gptq" and rows % group_size != 0 and group_size % rows != 0:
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
    share = _TAKE_ROWS[weights.layout](weights, index * count, count)
    if index == 0 and "bias" in weights.tensors:
        share.tensors["bias"] = weights.tensors["bias"]
    return share


def _take_awq_rows(weights: Weights, start: int, count: int) -> Weights:
    qweight, scales, qzeros = (weights.tensors[name] for name in ("qweight", "scales", "qzeros"))
    groups = slice(start // weights.group_size, ceil_div(start + count, weights.group_size))
    if weights.layout == "gemm":
        qweight, scales, qzeros = qweight[start : start + count], scales[groups], qzeros[groups]
    elif weights.layout == "gemv":
        qweight = qweight.narrow(1, start // 8, count // 8)
        scales = padded_groups.pad(scales.T[groups], count).T
        qzeros = pack_nibbles(padded_groups.pad(unpack_nibbles(qzeros).T[groups], count).T)
    else:
        qweight = qweight.narrow(1, start, count)
        scales, qzeros = (padded_groups.pad(tensor[groups], count) for tensor in (scales, qzeros))
    tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
    return weights._replace(k=count, group_size=min(weights.group_size, count), tensors=tensors)


def _take_gptq_rows(weights: Weights, start: int, count: int) -> Weights:
    """With act-order, a share has part of nearly every group."""
    g_idx = groups_meant_by(weights.tensors["g_idx"], weights.k, weights.group_size)
    used, g_idx = g_idx[start : start + count].unique(return_inverse=True)
    size = min(weights.group_size, count)
    if ceil_div(count, size) != len(used):
        size = count // len(used)
    # The layer's shapes follow from its group size. No row names the groups that this adds.
    rows = torch.nn.functional.pad(used, (0, ceil_div(count, size) - len(used)))
    tensors = {
        "qweight": weights.tensors["qweight"].narrow(0, start // 8, count // 8),
        "scales": weights.tensors["scales"][rows],
        "qzeros": weights.tensors["qzeros"][rows],
        "g_idx": g_idx.int(),
    }
    return weights._replace(k=count, group_size=size, tensors=tensors)


_TAKE_ROWS = dict.fromkeys(["gemm", "gemv", "gemv_fast"], _take_awq_rows) | {"gptq": _take_gptq_rows}
