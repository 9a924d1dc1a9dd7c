"""GPTQ's g_idx, and the order of rows that makes its groups runs of one size."""

from typing import NamedTuple

import torch

from kernels_py._base.arguments import read_indices, reject
from kernels_py._formats.common import ceil_div

MAX_PADDING_UNIT = 32  # the smallest group that the tensor-core loops take


class Arrangement(NamedTuple):
    group_size: int
    sources: torch.Tensor | None = None  # the original row at each position, or -1; None if none moves
    groups: torch.Tensor | None = None  # the original group of each new one; None if they are the same


def groups_in_order(k: int, group_size: int, device: torch.device | str | None) -> torch.Tensor:
    return torch.arange(k, dtype=torch.int32, device=device) // group_size


def groups_meant_by(g_idx: torch.Tensor, k: int, group_size: int) -> torch.Tensor:
    """Some old files write zeros for "in order", which can be read only if the group size is known."""
    return g_idx if g_idx.any() else groups_in_order(k, group_size, g_idx.device)


def read_g_idx(g_idx: torch.Tensor, k: int, groups: int) -> torch.Tensor:
    indices = read_indices("g_idx", g_idx, k)
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < 0 or highest >= groups:
        reject("g_idx", f"values from 0 to {groups - 1}", f"{lowest} to {highest}")
    if highest == 0 and groups > 1:  # some old files write this for "absent", which is another matrix
        reject(
            "g_idx", f"each row's group of the {groups}, or no g_idx if the rows are in order", "all zeros"
        )
    return indices


def arrange(g_idx: torch.Tensor, groups: int) -> Arrangement:
    """`g_idx` comes from `read_g_idx`."""
    k, counts = len(g_idx), g_idx.bincount(minlength=groups)
    sorted_groups, order = g_idx.sort(stable=True)
    size = int(counts[0])
    if (counts[:-1] == size).all() and 0 < counts[-1] <= size:
        return Arrangement(size, None if torch.equal(sorted_groups, g_idx) else order.int())

    # Uneven groups become whole numbers of units. A unit no larger than the mean group at most doubles K.
    unit = min(MAX_PADDING_UNIT, 1 << (max(1, k // groups).bit_length() - 1))
    units = (counts + unit - 1) // unit
    padding = units * unit - counts
    rows = ceil_div(int(units.sum()) * unit, 8) * 8
    sources = g_idx.new_full((rows,), -1)
    sources[torch.arange(k, device="cpu") + (padding.cumsum(0) - padding)[sorted_groups]] = order
    units[-1] += rows // unit - units.sum()
    return Arrangement(unit, sources.int(), torch.repeat_interleave(units))
