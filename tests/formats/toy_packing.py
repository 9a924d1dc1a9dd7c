"""A packing that the package lacks: eight inverted codes of a column to a word, and transposed scales."""

from types import MappingProxyType

from kernels_py._base.arguments import reject
from kernels_py._formats.common import Packed, pack_nibbles, unpack_nibbles
from kernels_py._formats.layout import Int4Layout
from kernels_py._formats.quantize import Quantized


class ToyPacking(Int4Layout):
    k_multiple, n_multiple, awq_format = 8, 16, "awq_toy"
    column_axes = MappingProxyType({"qweight": (1, 1), "scales": (0, 1), "qzeros": (1, 8)})

    def shapes(self, k, n, group_size):
        return (k // 8, n), (n, k // group_size), (k // group_size, n // 8)

    def features(self, qweight):
        if qweight.dim() != 2 or qweight.shape[0] == 0 or qweight.shape[1] % 16 != 0:
            reject("qweight", "shape [K/8, N] with K > 0 and N a multiple of 16", list(qweight.shape))
        return 8 * qweight.shape[0], qweight.shape[1]

    def encode(self, codes, scales, zeros):
        return Packed(pack_nibbles(15 - codes.T).T, scales.T, pack_nibbles(zeros))

    def decode(self, qweight, scales, qzeros, group_size):
        return Quantized(15 - unpack_nibbles(qweight, -2), scales.T, unpack_nibbles(qzeros))
