"""The GPTQ 4-bit layout: eight rows to a word, and zero points stored less one, modulo 16."""

import torch

from kernels_py._base.arguments import expect_matrix_size, expect_shape, reject
from kernels_py._formats.common import (
    Packed,
    Slabs,
    ceil_div,
    check_devices_and_dtypes,
    pack_nibbles,
    slab_slices,
    unpack_nibbles,
    words_of,
)
from kernels_py._formats.quantize import MAX_CODE, Quantized


def check(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None) -> None:
    """Without a group size, any number of groups will do."""
    check_devices_and_dtypes(qweight, scales, qzeros)
    if qweight.dim() != 2 or qweight.shape[0] == 0 or qweight.shape[1] % 8 != 0:
        reject("qweight", "shape [K/8, N] with K > 0 and N a multiple of 8", list(qweight.shape))
    k, n = 8 * qweight.shape[0], qweight.shape[1]
    expect_matrix_size(k, n)
    if group_size is not None and group_size <= 0:
        reject("group_size", "a positive number", group_size)
    groups = _count_groups(scales) if group_size is None else ceil_div(k, group_size)
    expect_shape("scales", scales, [groups, n])
    expect_shape("qzeros", qzeros, [groups, n // 8])


def _count_groups(scales: torch.Tensor) -> int:
    if scales.dim() != 2 or scales.shape[0] == 0:
        reject("scales", "shape [groups, N] with at least one group", list(scales.shape))
    return scales.shape[0]


def possible_sizes(k: int, groups: int) -> list[int]:
    """What the group size may be when nothing states it: K / groups first, and then a power of two."""
    if groups == 1:
        return [k]
    power = 1 << (ceil_div(k, groups) - 1).bit_length()
    sizes = [k // groups] if k % groups == 0 else []
    if ceil_div(k, power) == groups and power not in sizes:
        sizes.append(power)
    if not sizes:
        reject(
            "scales", f"a row for each group of K = {k}, in equal groups or ones of a power of two", groups
        )
    return sizes


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Packed:
    if codes.dim() != 2 or codes.shape[0] == 0 or codes.shape[0] % 8 != 0 or codes.shape[1] % 8 != 0:
        reject("codes", "shape [K, N] with K > 0 and both multiples of 8", list(codes.shape))
    for name, tensor in ("scales", scales), ("zeros", zeros):
        expect_shape(name, tensor, [_count_groups(scales), codes.shape[1]])
    qzeros = pack_nibbles((zeros.int() - 1) & MAX_CODE)
    return Packed(pack_nibbles(codes.T).T.contiguous(), scales.contiguous(), qzeros)


def unpack(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None
) -> Quantized:
    check(qweight, scales, qzeros, None)
    if group_size is not None:
        check(qweight, scales, qzeros, 8 * qweight.shape[0] if group_size == -1 else group_size)
    return Quantized(
        unpack_nibbles(qweight, -2).to(torch.uint8), scales, _zero_points(qzeros).to(torch.uint8)
    )


def slabs(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int) -> Slabs:
    k = 8 * qweight.shape[0]
    group = torch.arange(k, device=qweight.device) // group_size
    for columns in slab_slices(qweight.shape[1], k, qweight.device):
        codes = unpack_nibbles(qweight[:, columns], -2) - _zero_points(qzeros[:, words_of(columns)])[group]
        yield columns, codes.float().mul_(scales[:, columns].float()[group])


def take_rows(qweight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A packed matrix whose row j is row `rows[j]` of this one. There are a multiple of 8 of them."""
    rows = rows.to(qweight.device, torch.int32).view(-1, 8)
    words, shifts = rows // 8, rows % 8 * 4
    taken = qweight.new_zeros(rows.shape[0], qweight.shape[1])
    for run in slab_slices(rows.shape[0], 8 * qweight.shape[1], qweight.device):
        for nibble in range(8):
            codes = qweight.index_select(0, words[run, nibble]).bitwise_right_shift_(
                shifts[run, nibble, None]
            )
            taken[run].bitwise_or_(codes.bitwise_and_(MAX_CODE).bitwise_left_shift_(4 * nibble))
    return taken


def _zero_points(qzeros: torch.Tensor) -> torch.Tensor:
    return (unpack_nibbles(qzeros) + 1) & MAX_CODE
