"""Aphrodite's EXL2 interface (docs/reference/compat.md)."""

import torch

from kernels_py._base.arguments import expect_width, read_indices, reject
from kernels_py._formats.exl2_tables import Group, read_groups
from kernels_py._ops.matrices import Exl2Matrix
from kernels_py.compat._handles import EXLV2

__all__ = ["exl2_gemm", "exl2_make_q_matrix", "make_q_matrix"]


def make_q_matrix(
    q_weight: torch.Tensor,
    q_perm: torch.Tensor,
    q_invperm: torch.Tensor,
    q_scale: torch.Tensor,
    q_scale_max: torch.Tensor,
    q_groups: torch.Tensor,
    q_group_map: torch.Tensor,
    /,
) -> int:
    """Returns a handle of exlv2_ext, which keeps the weights alive for as long as it is held.

    `q_weight` is neither copied nor modified. The caller divides a checkpoint's `q_scale_max` by 256.
    `q_group_map` is [2 * K]: for each stored row, its group and the number of rows left in that group, itself
    included. It only repeats `q_groups`, and is refused if it disagrees.
    """
    matrix = Exl2Matrix(q_weight, q_perm, q_invperm, q_scale, q_scale_max, q_groups)
    _check_group_map(q_group_map, read_groups(q_groups, len(q_scale), len(q_weight), matrix.k), matrix.k)
    return EXLV2.make(matrix)


exl2_make_q_matrix = make_q_matrix


def exl2_gemm(a: torch.Tensor, handle: int, /) -> torch.Tensor:
    """a [M, K] @ W [K, N] in the dtype of `a`."""
    matrix = EXLV2.matrix(handle)
    expect_width(a, matrix.k)
    out = a.new_empty(a.shape[0], matrix.n)
    matrix.matmul(a, out)
    return out


def _check_group_map(q_group_map: torch.Tensor, groups: list[Group], k: int) -> None:
    """It holds each stored row's group, and how many rows are left in that group, as 16-bit numbers."""
    given = read_indices("q_group_map", q_group_map, 2 * k).view(k, 2)
    rows = torch.tensor([group.rows for group in groups], device="cpu")
    group_of_row = torch.repeat_interleave(rows)
    rows_left = rows.cumsum(0)[group_of_row] - torch.arange(k, device="cpu")
    expected = torch.stack([group_of_row, rows_left], 1)
    wrong = ((given - expected) % 2**16).any(1).nonzero()
    if len(wrong) > 0:
        row = int(wrong[0])
        reject(
            "q_group_map", f"{expected[row].tolist()} for row {row}, as q_groups has it", given[row].tolist()
        )
