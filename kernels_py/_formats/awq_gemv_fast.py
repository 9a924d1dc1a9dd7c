"""The AWQ GEMV-fast layout: tiles of 64 rows by 4 columns in int16 words, with offsets for zero points."""

from types import MappingProxyType

import torch
from torch import Tensor

from kernels_py._base.arguments import name_of, reject
from kernels_py._formats import padded_groups
from kernels_py._formats.common import Packed, Slabs, pack_nibbles, slab_slices, unpack_nibbles, words_of
from kernels_py._formats.layout import Int4Layout, Shapes
from kernels_py._formats.quantize import MAX_CODE, Quantized

GROUP_SIZES = "32, 64 or at least 128"


def is_group_size(size: int) -> bool:
    """AutoAWQ writes no others, and a call without a group size considers no others."""
    return size in (32, 64) or size >= 128


class AwqGemvFast(Int4Layout):
    k_multiple, n_multiple, awq_format = 64, 4, "awq_gemv_fast"
    column_axes = MappingProxyType({"qweight": (0, 4), "scales": (1, 1), "qzeros": (1, 1)})
    word_dtype, has_offsets = torch.int16, True

    def shapes(self, k: int, n: int, group_size: int) -> Shapes:
        padded = padded_groups.padded_count(k, group_size)
        return (n // 4, k), (padded, n), (padded, n)

    def features(self, qweight: Tensor) -> tuple[int, int]:
        return read_shape(qweight)

    def encode(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        (k, n), groups = codes.shape, len(scales)
        if not is_group_size(k // groups):
            reject("scales", f"groups of {GROUP_SIZES} rows", f"{groups} groups of {k // groups}")
        offsets = _offsets(scales, zeros)
        if not offsets.isfinite().all():
            expected = f"products with the zero points that fit {name_of(scales.dtype)}"
            reject("scales", expected, "NaN or infinity")
        padded = padded_groups.pad(scales, k)
        if n > 0 and (size := self._size_from_contents(k, padded)) != k // groups:
            reject("scales", "last groups that differ from padding", f"zeros from row {k // size} on")
        # Row k is (tile, half, nibble, word) and column n is (row of qweight, column of the tile).
        tiles = codes.reshape(k // 64, 2, 4, 8, n // 4, 4).permute(4, 0, 5, 1, 3, 2)
        qweight = pack_nibbles(tiles, range(4)).to(torch.int16).view(n // 4, k)
        return Packed(qweight, padded, padded_groups.pad(offsets, k))

    def decode(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Quantized:
        groups = qweight.shape[1] // group_size
        scales, offsets = scales[:groups], qzeros[:groups]
        zeros = (-offsets.float() / scales.float()).nan_to_num(0).round().clamp(0, MAX_CODE).to(torch.uint8)
        if inexact := int((_offsets(scales, zeros) != offsets).sum()):
            expected = f"offsets that are -zero * scale, rounded, for zero points from 0 to {MAX_CODE}"
            reject("qzeros", expected, f"{inexact} that are not")
        return Quantized(_unpack_tiles(qweight), scales, zeros)

    def resolve_group_size(self, group_size: int, k: int) -> int:
        if not is_group_size(size := super().resolve_group_size(group_size, k)):
            reject("group_size", GROUP_SIZES, group_size)
        return size

    def check(
        self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None
    ) -> tuple[int, int]:
        if group_size is None:
            group_size = self.possible_sizes(*self.check_qweight(qweight, scales, qzeros), scales)[0]
        return super().check(qweight, scales, qzeros, group_size)

    def possible_sizes(self, k: int, n: int, scales: Tensor) -> list[int]:
        sizes = padded_groups.possible_sizes(int(k), int(scales.shape[0]) if scales.dim() == 2 else 0)
        if not (sizes := list(filter(is_group_size, sizes))):
            reject("scales", f"a padded row for each group of K = {k}", f"shape {list(scales.shape)}")
        return sizes

    def group_size_in_a_call(self, k: int, scales: Tensor, group_size: int | None) -> int:
        return group_size or self._size_from_contents(k, scales)

    def slabs(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Slabs:
        k = qweight.shape[1]
        groups = k // group_size
        for columns in slab_slices(scales.shape[1], k, qweight.device):
            codes = _unpack_tiles(qweight[words_of(columns, 4)]).unflatten(0, (groups, -1)).float()
            codes.mul_(scales[:groups, None, columns].float()).add_(qzeros[:groups, None, columns].float())
            yield columns, codes.flatten(0, 1)

    def slice_rows(self, packed: Packed, group_size: int, rows: slice, groups: slice) -> Packed:
        scales, offsets = (padded_groups.pad(each[groups], rows.stop - rows.start) for each in packed[1:])
        return Packed(packed.qweight[:, rows], scales, offsets)

    def _size_from_contents(self, k: int, scales: Tensor) -> int:
        """The largest possible size that leaves only rows of zeros as padding."""
        *larger, smallest = self.possible_sizes(k, scales.shape[1], scales)
        return next((size for size in larger if not scales[k // size : k // smallest].any()), smallest)


def read_shape(qweight: Tensor) -> tuple[int, int]:
    """K and N."""
    shape = qweight.shape
    if len(shape) != 2 or shape[1] == 0 or shape[1] % 64 != 0:
        reject("qweight", "shape [N/4, K] with K a positive multiple of 64", list(shape))
    return shape[1], 4 * shape[0]


def _offsets(scales: Tensor, zeros: Tensor) -> Tensor:
    return -(scales.float() * zeros.float()).to(scales.dtype)


def _unpack_tiles(qweight: Tensor) -> Tensor:
    rows, k = qweight.shape
    return (
        unpack_nibbles(qweight).view(rows, k // 64, 4, 2, 8, 4).permute(1, 3, 5, 4, 0, 2).reshape(k, 4 * rows)
    )
