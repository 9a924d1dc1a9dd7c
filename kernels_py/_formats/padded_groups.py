"""The group axis of the two AWQ GEMV layouts, which is padded with zeros and so hides the group size."""

import torch

from kernels_py._formats.common import ceil_div

MOST_PADDING = 31


def padded_count(k: int, group_size: int) -> int:
    multiple = 32 if group_size == 32 else 16 if group_size == 64 else 8
    return ceil_div(k // group_size, multiple) * multiple


def pad(values: torch.Tensor, k: int) -> torch.Tensor:
    """[groups, N] with its rows of padding."""
    groups = values.shape[0]
    return torch.cat([values, values.new_zeros(padded_count(k, k // groups) - groups, values.shape[1])])


def possible_sizes(k: int, padded: int) -> list[int]:
    """The group sizes that give an axis of `padded` entries, largest first."""
    sizes = [k // groups for groups in range(max(1, padded - MOST_PADDING), padded + 1) if k % groups == 0]
    return [size for size in sizes if padded_count(k, size) == padded]
