"""The AWQ GEMV-fast layout: tiles of 64 rows by 4 columns in int16 words, with offsets for zero points."""

import torch

from kernels_py._base.arguments import (
    count_groups,
    expect_matrix_size,
    expect_shape,
    name_of,
    reject,
    resolve_group_size,
)
from kernels_py._formats import padded_groups
from kernels_py._formats.common import (
    Packed,
    Slabs,
    check_devices_and_dtypes,
    pack_nibbles,
    slab_slices,
    unpack_nibbles,
    words_of,
)
from kernels_py._formats.quantize import MAX_CODE, Quantized

GROUP_SIZES = "32, 64 or at least 128"


def is_group_size(size: int) -> bool:
    """AutoAWQ writes no others, and a call without a group size considers no others."""
    return size in (32, 64) or size >= 128


def check(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None) -> None:
    k, n = _check_qweight(qweight, scales, qzeros)
    if group_size is None:
        group_size = _possible_sizes(k, scales)[0]
    padded_groups.expect_divisor(group_size, k)
    for name, tensor in ("scales", scales), ("qzeros", qzeros):
        expect_shape(name, tensor, [padded_groups.padded_count(k, group_size), n])


def _check_qweight(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> tuple[int, int]:
    check_devices_and_dtypes(qweight, scales, qzeros, is_fast=True)
    k, n = read_shape(qweight)
    expect_matrix_size(k, n)
    return k, n


def read_shape(qweight: torch.Tensor) -> tuple[int, int]:
    """K and N."""
    shape = qweight.shape
    if len(shape) != 2 or shape[1] == 0 or shape[1] % 64 != 0:
        reject("qweight", "shape [N/4, K] with K a positive multiple of 64", list(shape))
    return shape[1], 4 * shape[0]


def _possible_sizes(k: int, scales: torch.Tensor) -> list[int]:
    sizes = padded_groups.possible_sizes(
        int(k), int(scales.shape[0]) if scales.dim() == 2 else 0, is_group_size
    )
    if not sizes:
        reject("scales", f"a padded row for each group of K = {k}", f"shape {list(scales.shape)}")
    return sizes


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Packed:
    if codes.dim() != 2 or codes.shape[0] == 0 or codes.shape[0] % 64 != 0 or codes.shape[1] % 4 != 0:
        reject("codes", "shape [K, N] with K a positive multiple of 64 and N of 4", list(codes.shape))
    k, n = codes.shape
    groups = count_groups(scales, k, 2)
    for name, tensor in ("scales", scales), ("zeros", zeros):
        expect_shape(name, tensor, [groups, n])
    if not is_group_size(k // groups):
        reject("scales", f"groups of {GROUP_SIZES} rows", f"{groups} groups of {k // groups}")
    offsets = _offsets(scales, zeros)
    if not offsets.isfinite().all():
        reject("scales", f"products with the zero points that fit {name_of(scales.dtype)}", "NaN or infinity")
    padded = padded_groups.pad(scales, k)
    if n > 0 and (size := _size_from_contents(k, padded)) != k // groups:
        reject("scales", "last groups that differ from padding", f"zeros from row {k // size} on")
    # Row k is (tile, half, nibble, word) and column n is (row of qweight, column of the tile).
    tiles = codes.reshape(k // 64, 2, 4, 8, n // 4, 4).permute(4, 0, 5, 1, 3, 2)
    qweight = pack_nibbles(tiles, range(4)).to(torch.int16).view(n // 4, k)
    return Packed(qweight, padded, padded_groups.pad(offsets, k))


def unpack(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None
) -> Quantized:
    groups = count_real_groups(qweight, scales, qzeros, group_size)
    scales, offsets = scales[:groups], qzeros[:groups]
    zeros = (-offsets.float() / scales.float()).nan_to_num(0).round().clamp(0, MAX_CODE).to(torch.uint8)
    if inexact := int((_offsets(scales, zeros) != offsets).sum()):
        expected = f"offsets that are -zero * scale, rounded, for zero points from 0 to {MAX_CODE}"
        reject("qzeros", expected, f"{inexact} that are not")
    return Quantized(_unpack_tiles(qweight).to(torch.uint8), scales, zeros)


def count_real_groups(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None
) -> int:
    """Checks the tensors against a checkpoint's group size, or against the only one that fits them."""
    k, _ = _check_qweight(qweight, scales, qzeros)
    if group_size is None:
        group_size = padded_groups.only_size(_possible_sizes(k, scales))
    group_size = resolve_group_size(group_size, k)
    check(qweight, scales, qzeros, group_size)
    return k // group_size


def slabs(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None) -> Slabs:
    k = qweight.shape[1]
    groups = k // (group_size or _size_from_contents(k, scales))
    for columns in slab_slices(scales.shape[1], k, qweight.device):
        codes = _unpack_tiles(qweight[words_of(columns, 4)]).unflatten(0, (groups, -1)).float()
        codes.mul_(scales[:groups, None, columns].float()).add_(qzeros[:groups, None, columns].float())
        yield columns, codes.flatten(0, 1)


def _size_from_contents(k: int, scales: torch.Tensor) -> int:
    """The largest possible size that leaves only rows of zeros as padding."""
    *larger, smallest = _possible_sizes(k, scales)
    return next((size for size in larger if not scales[k // size : k // smallest].any()), smallest)


def _offsets(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return -(scales.float() * zeros.float()).to(scales.dtype)


def _unpack_tiles(qweight: torch.Tensor) -> torch.Tensor:
    rows, k = qweight.shape
    return (
        unpack_nibbles(qweight).view(rows, k // 64, 4, 2, 8, 4).permute(1, 3, 5, 4, 0, 2).reshape(k, 4 * rows)
    )
