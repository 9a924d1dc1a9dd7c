"""Turns an EXL2 matrix's small tensors into the two tables that its op reads. Runs once, on the host."""

from typing import NamedTuple

import torch

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_present,
    expect_shape,
    expect_size,
    read_indices,
    read_permutation,
    reject,
)
from kernels_py._formats import exl2
from kernels_py._formats.common import ceil_div


class Tables(NamedTuple):
    chunks: torch.Tensor  # [C, 4]: first row of q_weight, group, bits, the float32 bits of q_scale_max
    sources: torch.Tensor  # [32 * C]: the column of x that each position meets, or -1
    bits: int  # the widest width
    group_size: int  # 128 if no stage mixes groups, and 32 otherwise
    shared_weights: int  # about how many differ: a group has 16 scales, however many columns there are


class Group(NamedTuple):
    bits: int
    first_word: int
    first_row: int
    rows: int


def make_tables(
    words: int,
    group_count: int,
    q_perm: torch.Tensor | None,
    q_invperm: torch.Tensor,
    q_scale_max: torch.Tensor,
    q_groups: torch.Tensor,
) -> Tables:
    """`words` is the number of rows of q_weight, and `q_scale_max` has been divided."""
    perm = _read_order(q_perm, q_invperm)
    scale_bits = _read_scales(q_scale_max, group_count).view(torch.int32).tolist()
    groups = read_groups(q_groups, group_count, words, len(perm))

    entries: list[tuple[int, ...]] = []  # a row of `chunks`, then its first stored row and how many are real
    for width in exl2.WIDTHS:
        for index, group in enumerate(groups):
            if group.bits == width:
                for row in range(0, group.rows, exl2.CHUNK_ROWS):
                    chunk = (group.first_word + row * width // 32, index, width, scale_bits[index])
                    entries.append((*chunk, group.first_row + row, group.rows - row))
        while len(entries) % exl2.STAGE_CHUNKS:
            entries.append((*entries[-1][:4], 0, 0))
    table = torch.tensor(entries, dtype=torch.int32, device="cpu")
    chunks, first_row, real_rows = table[:, :4].contiguous(), table[:, 4], table[:, 5]

    owner, code = exl2.tensor_core_order(chunks)
    sources = torch.where(
        code < real_rows[owner], perm[(first_row[owner] + code).clamp(max=len(perm) - 1)], -1
    )
    stages = chunks[:, 1].view(-1, exl2.STAGE_CHUNKS)
    group_size = exl2.STAGE_ROWS if (stages == stages[:, :1]).all() else exl2.CHUNK_ROWS
    widths = [group.bits for group in groups]
    shared_weights = 16 * len(groups) << sum(widths) // len(groups)
    return Tables(chunks, sources.int(), max(widths), group_size, shared_weights)


def read_groups(q_groups: torch.Tensor, count: int, words: int, k: int) -> list[Group]:
    widths, starts = read_indices("q_groups", q_groups, 2 * count).view(-1, 2).T.tolist()
    if starts[0] != 0:
        reject("q_groups", "a first group that starts at row 0 of q_weight", starts[0])
    if max(starts) >= words:
        reject("q_groups", f"groups that start within the {words} rows of q_weight", max(starts))
    groups, row = [], 0
    for index, (bits, start, end) in enumerate(zip(widths, starts, [*starts[1:], words], strict=True)):
        if bits not in exl2.WIDTHS:
            reject("q_groups", f"widths of {exl2.WIDTHS_IN_WORDS} bits", f"{bits} in group {index}")
        if end <= start:
            reject("q_groups", "groups that start in increasing order", f"{end} after {start}")
        rows, spare_bits = divmod(32 * (end - start), bits)
        if index == count - 1:  # only this one may end within a word
            if ceil_div((k - row) * bits, 32) != end - start:
                reject("q_groups", f"groups that hold the {k} rows of q_invperm", row + rows)
            rows = k - row
        elif spare_bits:
            reject(
                "q_groups", "groups of whole codes", f"{end - start} words of {bits} bits in group {index}"
            )
        groups.append(Group(bits, start, row, rows))
        row += rows
    return groups


def _read_order(q_perm: torch.Tensor | None, q_invperm: torch.Tensor) -> torch.Tensor:
    expect_present(q_invperm=q_invperm)
    expect_size("K", q_invperm.numel(), Limit.DEPTH)
    perm = read_permutation("q_invperm", q_invperm, q_invperm.numel()).argsort()
    if q_perm is not None and not torch.equal(read_permutation("q_perm", q_perm, len(perm)), perm):
        reject("q_perm", "the inverse of q_invperm", "another permutation")
    return perm


def _read_scales(q_scale_max: torch.Tensor, count: int) -> torch.Tensor:
    expect_present(q_scale_max=q_scale_max)
    expect_dtype("q_scale_max", q_scale_max, FLOAT_DTYPES)
    expect_shape("q_scale_max", q_scale_max, [count])
    scales = q_scale_max.detach().cpu().float()
    if not (largest := float(scales.abs().max())) < exl2.SCALE_LIMIT:
        expected = f"finite values below {exl2.SCALE_LIMIT} once divided by {exl2.SCALE_DIVISOR}"
        reject("q_scale_max", expected, largest)
    return scales
