"""Rounds a dense matrix to EXL2."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kernels_py._base.arguments import read_permutation, reject
from kernels_py._formats import exl2
from kernels_py._formats.common import ceil_div, pack_nibbles
from kernels_py._formats.quantize import MAX_CODE, expect_dense_matrix, round_up

COLUMN_MULTIPLE = 32


class PackedExl2(NamedTuple):
    """As a checkpoint holds them: q_invperm is int32, and q_scale_max has not been divided by 256."""

    q_weight: torch.Tensor
    q_invperm: torch.Tensor
    q_scale: torch.Tensor
    q_scale_max: torch.Tensor
    q_groups: torch.Tensor


class _Group(NamedTuple):
    bits: int
    rows: torch.Tensor  # of the dense matrix


@torch.no_grad()
def pack_exl2(
    weight: torch.Tensor,
    bits: int | Sequence[int],
    *,
    group_size: int | Mapping[int, int] = 128,
    order: torch.Tensor | None = None,
) -> PackedExl2:
    """Rounds `weight` [K, N], the transpose of an nn.Linear's, to nearest, and pads N to a multiple of 32.

    The rows, taken in `order` if there is one, are cut into a group for each width in `bits`. A single width
    serves every group. `group_size` may map each width to its own size. No weight moves by more than half its
    scale, and 0 stays 0.
    """
    expect_dense_matrix(weight)
    k, n = weight.shape
    if k % exl2.CHUNK_ROWS != 0 or k > exl2.MAX_ROWS or n == 0:
        expected = f"shape [K, N] with N > 0 and K a multiple of 32, up to {exl2.MAX_ROWS}"
        reject("weight", expected, list(weight.shape))
    rows = torch.arange(k) if order is None else read_permutation("order", order, k)
    groups = _cut(rows.to(weight.device), bits, group_size)
    groups.sort(key=lambda group: -group.bits)  # other readers rely on this; q_invperm undoes it

    runs = [
        _pack_run(weight[torch.stack([group.rows for group in alike])], width)
        for (width, _), alike in itertools.groupby(groups, lambda group: (group.bits, len(group.rows)))
    ]
    q_weight, q_scale, q_scale_max = (torch.cat(parts) for parts in zip(*runs, strict=True))
    starts = itertools.accumulate((len(group.rows) * group.bits // 32 for group in groups[:-1]), initial=0)
    table = [(group.bits, start) for group, start in zip(groups, starts, strict=True)]
    q_groups = torch.tensor(table, dtype=torch.int16, device=weight.device).flatten()
    q_invperm = torch.cat([group.rows for group in groups]).argsort().int()
    return PackedExl2(q_weight, q_invperm, q_scale, q_scale_max, q_groups)


def padded_columns(n: int) -> int:
    return ceil_div(n, COLUMN_MULTIPLE) * COLUMN_MULTIPLE


def _cut(rows: torch.Tensor, bits: int | Sequence[int], group_size: int | Mapping[int, int]) -> list[_Group]:
    k = len(rows)
    widths = [bits] * ceil_div(k, _size_of(bits, group_size)) if isinstance(bits, int) else list(bits)
    sizes = [_size_of(width, group_size) for width in widths]
    if not sum(sizes[:-1]) < k <= sum(sizes):
        reject("bits", f"a width for each group of K = {k}", f"{len(widths)}, for {sum(sizes)} rows")
    if k < sum(sizes) and widths[-1] != min(widths):
        reject("bits", f"the narrowest width, {min(widths)}, for a short last group", widths[-1])
    sizes[-1] -= sum(sizes) - k
    return [_Group(*group) for group in zip(widths, rows.split(sizes), strict=True)]


def _size_of(width: int, group_size: int | Mapping[int, int]) -> int:
    if not isinstance(width, int) or width not in exl2.WIDTHS:
        reject("bits", f"widths of {exl2.WIDTHS_IN_WORDS}", repr(width))
    size = group_size.get(width) if isinstance(group_size, Mapping) else group_size
    if not isinstance(size, int) or size <= 0 or size % exl2.CHUNK_ROWS != 0:
        reject("group_size", f"a positive multiple of 32 for {width} bits", size)
    return size


def _pack_run(groups: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """q_weight, q_scale and q_scale_max for groups [count, rows, N] of one width."""
    n, middle = groups.shape[2], 1 << (bits - 1)
    groups = torch.nn.functional.pad(groups.float(), (0, padded_columns(n) - n))
    # The levels run from -middle to middle - 1, and each serves half a step beyond itself.
    needed = torch.maximum(groups.amax(1) / (middle - 0.5), groups.amin(1) / -(middle + 0.5)).abs()
    if not needed.isfinite().all():
        reject("weight", "finite values", "NaN or infinity")

    # Rounded after the division, so that a loader's own division in float16 is exact.
    unit = round_up(needed.amax(1) / exl2.SCALE_DIVISOR, torch.float16)
    if not (unit < exl2.SCALE_LIMIT).all():
        reject("weight", f"values that {bits} bits reach with a scale below 128", float(groups.abs().max()))
    step = torch.where(unit == 0, 1.0, unit.float())[:, None]
    factors = torch.arange(1, MAX_CODE + 2, dtype=torch.float32, device=groups.device).square()
    nibbles = torch.bucketize(needed / step, factors).clamp_(max=MAX_CODE)
    nibbles[:, n:] = MAX_CODE
    codes = (groups / (factors[nibbles] * step)[:, None]).round_().add_(middle).clamp_(0, 2 * middle - 1)
    return _pack_stream(codes.flatten(0, 1), bits), pack_nibbles(nibbles), unit * exl2.SCALE_DIVISOR


def _pack_stream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each column becomes a little-endian stream of bits, in which 32 codes fill `bits` words."""
    chunks = codes.unflatten(0, (-1, exl2.CHUNK_ROWS))
    words = codes.new_zeros((len(chunks), bits, codes.shape[1]), dtype=torch.int32)
    for row in range(exl2.CHUNK_ROWS):
        code, (word, shift) = chunks[:, row].int(), divmod(row * bits, 32)
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)
