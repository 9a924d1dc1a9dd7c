"""The group axis of the two AWQ GEMV layouts, which is padded with zeros and so hides the group size."""

from collections.abc import Callable

import torch

from kernels_py._base.arguments import reject
from kernels_py._formats.common import ceil_div

MOST_PADDING = 31


def padded_count(k: int, group_size: int) -> int:
    multiple = 32 if group_size == 32 else 16 if group_size == 64 else 8
    return ceil_div(k // group_size, multiple) * multiple


def pad(values: torch.Tensor, k: int) -> torch.Tensor:
    """[groups, N] with its rows of padding."""
    groups = values.shape[0]
    return torch.cat([values, values.new_zeros(padded_count(k, k // groups) - groups, values.shape[1])])


def expect_divisor(group_size: int, k: int) -> None:
    if group_size <= 0 or k % group_size != 0:
        reject("group_size", f"a divisor of K = {k}", group_size)


def possible_sizes(k: int, padded: int, is_allowed: Callable[[int], bool]) -> list[int]:
    """The group sizes that give an axis of `padded` entries, largest first."""
    sizes = [k // groups for groups in range(max(1, padded - MOST_PADDING), padded + 1) if k % groups == 0]
    return [size for size in sizes if is_allowed(size) and padded_count(k, size) == padded]


def only_size(sizes: list[int]) -> int:
    if len(sizes) > 1:
        reject("group_size", f"one of {sizes[::-1]}, since the shapes fit each of them", None)
    return sizes[0]
