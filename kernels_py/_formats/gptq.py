"""The GPTQ 4-bit layout: eight rows to a word, and zero points stored less one, modulo 16."""

from types import MappingProxyType

import torch
from torch import Tensor

from kernels_py._base.arguments import expect_matrix_size, expect_shape, reject
from kernels_py._formats.act_order import groups_in_order, groups_meant_by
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
from kernels_py._formats.layout import Device, GroupSize, Int4Layout, Shapes, Tensors
from kernels_py._formats.quantize import MAX_CODE, Quantized


class Gptq(Int4Layout):
    k_multiple, n_multiple, own_op = 8, 8, "gptq_gemm"
    column_axes = MappingProxyType({"qweight": (1, 1), "scales": (1, 1), "qzeros": (1, 8)})
    nibble_of_column = range(8)
    has_g_idx = survives_repacking = True

    def shapes(self, k: int, n: int, group_size: int) -> Shapes:
        groups = ceil_div(k, group_size)
        return (k // 8, n), (groups, n), (groups, n // 8)

    def features(self, qweight: Tensor) -> tuple[int, int]:
        return 8 * qweight.shape[0], qweight.shape[1]

    def encode(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        return Packed(pack_nibbles(codes.T).T, scales, pack_nibbles((zeros.int() - 1) & MAX_CODE))

    def decode(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Quantized:
        return Quantized(unpack_nibbles(qweight, -2), scales, _zero_points(qzeros))

    def resolve_group_size(self, group_size: int, k: int) -> int:
        if group_size <= 0 and group_size != -1:
            reject("group_size", "-1 or a positive number", group_size)
        return k if group_size == -1 else min(group_size, k)

    def blank(self, k: int, n: int, group_size: GroupSize, device: Device) -> Tensors:
        packed = Packed(**super().blank(k, n, group_size, device))
        return self.named(packed, k, self.check_layer(k, n, group_size))

    def named(self, packed: Packed, k: int, group_size: int) -> Tensors:
        return packed._asdict() | {"g_idx": groups_in_order(k, group_size, packed.qweight.device)}

    def count_groups(self, codes: Tensor, scales: Tensor) -> int:
        if codes.dim() != 2 or codes.shape[0] == 0 or codes.shape[0] % 8 != 0 or codes.shape[1] % 8 != 0:
            reject("codes", "shape [K, N] with K > 0 and both multiples of 8", list(codes.shape))
        return _count_groups(scales)

    def read_group_size(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> int:
        check(qweight, scales, qzeros, None)
        if group_size is None:  # the groups may be uneven, and `decode` needs no size
            return ceil_div(8 * len(qweight), len(scales))
        check(qweight, scales, qzeros, size := 8 * len(qweight) if group_size == -1 else group_size)
        return size

    def zero_points(self, tensors: Tensors, group_size: int) -> Tensor:
        return _zero_points(tensors["qzeros"])

    def slabs(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Slabs:
        k = 8 * qweight.shape[0]
        group = torch.arange(k, device=qweight.device) // group_size
        for columns in slab_slices(qweight.shape[1], k, qweight.device):
            zeros = _zero_points(qzeros[:, words_of(columns)])
            codes = unpack_nibbles(qweight[:, columns], -2) - zeros[group]
            yield columns, codes.float().mul_(scales[:, columns].float()[group])

    def take_rows(self, tensors: Tensors, group_size: int, rows: slice) -> tuple[Tensors, int]:
        """With act-order, a share has part of nearly every group."""
        g_idx = groups_meant_by(tensors["g_idx"], 8 * len(tensors["qweight"]), group_size)
        used, g_idx = g_idx[rows].unique(return_inverse=True)
        size = min(group_size, count := len(g_idx))
        if ceil_div(count, size) != len(used):
            size = count // len(used)
        # The layer's shapes follow from its group size. No row names the groups that this adds.
        groups = torch.nn.functional.pad(used, (0, ceil_div(count, size) - len(used)))
        taken = Packed(
            tensors["qweight"][words_of(rows)], tensors["scales"][groups], tensors["qzeros"][groups]
        )
        return taken._asdict() | {"g_idx": g_idx.int()}, size


def check(qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> None:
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


def _count_groups(scales: Tensor) -> int:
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


def take_rows(qweight: Tensor, rows: Tensor) -> Tensor:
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


def _zero_points(qzeros: Tensor) -> Tensor:
    return (unpack_nibbles(qzeros) + 1) & MAX_CODE
