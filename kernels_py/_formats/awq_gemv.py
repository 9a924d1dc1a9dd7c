"""The AWQ GEMV layout: W transposed, eight of its rows to a word."""

from types import MappingProxyType

from torch import Tensor

from kernels_py._base.arguments import reject
from kernels_py._formats import padded_groups
from kernels_py._formats.common import Packed, pack_nibbles, unpack_nibbles, words_of
from kernels_py._formats.layout import Int4Layout, Shapes
from kernels_py._formats.quantize import Quantized


class AwqGemv(Int4Layout):
    k_multiple, awq_format = 8, "awq_gemv"
    column_axes = MappingProxyType({"qweight": (0, 1), "scales": (0, 1), "qzeros": (0, 1)})

    def shapes(self, k: int, n: int, group_size: int) -> Shapes:
        padded = padded_groups.padded_count(k, group_size)
        return (n, k // 8), (n, padded), (n, padded // 8)

    def features(self, qweight: Tensor) -> tuple[int, int]:
        if qweight.dim() != 2 or qweight.shape[1] == 0:
            reject("qweight", "shape [N, K/8] with K > 0", list(qweight.shape))
        return 8 * qweight.shape[1], qweight.shape[0]

    def encode(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        scales, zeros = (padded_groups.pad(values, len(codes)) for values in (scales, zeros))
        return Packed(pack_nibbles(codes.T), scales.T, pack_nibbles(zeros.T))

    def decode(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Quantized:
        groups = 8 * qweight.shape[1] // group_size
        return Quantized(unpack_nibbles(qweight).T, scales.T[:groups], unpack_nibbles(qzeros).T[:groups])

    def possible_sizes(self, k: int, n: int, scales: Tensor) -> list[int]:
        if not (sizes := padded_groups.possible_sizes(k, scales.shape[1] if scales.dim() == 2 else 0)):
            reject("scales", f"a padded column for each group of K = {k}", f"shape {list(scales.shape)}")
        return sizes

    def slice_rows(self, packed: Packed, group_size: int, rows: slice, groups: slice) -> Packed:
        unpacked = packed.scales, unpack_nibbles(packed.qzeros)
        scales, zeros = (padded_groups.pad(each.T[groups], rows.stop - rows.start).T for each in unpacked)
        return Packed(packed.qweight[:, words_of(rows)], scales, pack_nibbles(zeros))
