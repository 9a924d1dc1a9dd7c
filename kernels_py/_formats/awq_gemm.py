"""The AWQ GEMM layout: eight columns to a word, interleaved."""

import math
from types import MappingProxyType

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    Limit,
    count_groups,
    expect_matrix_size,
    expect_shape,
    expect_size,
    reject,
    resolve_group_size,
)
from kernels_py._formats.common import (
    Packed,
    Slabs,
    check_devices_and_dtypes,
    pack_nibbles,
    slab_slices,
    words_of,
)
from kernels_py._formats.layout import Int4Layout, Shapes, Tensors
from kernels_py._formats.quantize import MAX_CODE, Quantized

NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


class AwqGemm(Int4Layout):
    n_multiple, awq_format = 8, "awq"
    column_axes = MappingProxyType({"qweight": (1, 8), "scales": (1, 1), "qzeros": (1, 8)})
    nibble_of_column, survives_repacking = NIBBLE_OF_COLUMN, True

    def shapes(self, k: int, n: int, group_size: int) -> Shapes:
        return (k, n // 8), (k // group_size, n), (k // group_size, n // 8)

    def features(self, qweight: Tensor) -> tuple[int, int]:
        return qweight.shape[-2], 8 * qweight.shape[-1]

    def encode(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        return Packed(pack_nibbles(codes, NIBBLE_OF_COLUMN), scales, pack_nibbles(zeros, NIBBLE_OF_COLUMN))

    def decode(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Quantized:
        return Quantized(_unpack_words(qweight), scales, _unpack_words(qzeros))

    def count_groups(self, codes: Tensor, scales: Tensor) -> int:
        if codes.dim() not in (2, 3) or codes.shape[-2] == 0 or codes.shape[-1] % 8 != 0:
            reject("codes", "shape [K, N] or [E, K, N] with K > 0 and N a multiple of 8", list(codes.shape))
        return count_groups(scales, codes.shape[-2], codes.dim())

    def read_group_size(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> int:
        check(qweight, scales, qzeros, allow_experts=True)
        k, groups = qweight.shape[-2], scales.shape[-2]
        if group_size is not None and resolve_group_size(group_size, k) != k // groups:
            reject("group_size", f"{k // groups}, for {groups} groups in K = {k}", group_size)
        return k // groups

    def zero_points(self, tensors: Tensors, group_size: int) -> Tensor:
        return _unpack_words(tensors["qzeros"])

    def slice_rows(self, packed: Packed, group_size: int, rows: slice, groups: slice) -> Packed:
        return Packed(packed.qweight[rows], packed.scales[groups], packed.qzeros[groups])


def check(qweight: Tensor, scales: Tensor, qzeros: Tensor, *, allow_experts: bool) -> None:
    check_devices_and_dtypes(qweight, scales, qzeros)
    if qweight.dim() not in ((2, 3) if allow_experts else (2,)) or qweight.shape[-2] == 0:
        shapes = "[K, N/8] or [E, K, N/8]" if allow_experts else "[K, N/8]"
        reject("qweight", f"shape {shapes} with K > 0", list(qweight.shape))
    *experts, k, words = qweight.shape
    groups = count_groups(scales, k, qweight.dim())
    expect_shape("scales", scales, [*experts, groups, 8 * words])
    expect_shape("qzeros", qzeros, [*experts, groups, words])
    expect_matrix_size(k, 8 * words)
    expect_size("E * K", math.prod([*experts, k]), Limit.ROWS)


def slabs(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Slabs:
    for columns in slab_slices(scales.shape[-1], qweight.shape[:-1].numel(), qweight.device):
        codes = _unpack_words(qweight[..., words_of(columns)]).unflatten(-2, (scales.shape[-2], -1))
        codes -= _unpack_words(qzeros[..., words_of(columns)]).unsqueeze(-2)
        yield columns, codes.float().mul_(scales[..., None, columns].float()).flatten(-3, -2)


def _unpack_words(words: Tensor) -> Tensor:
    shifts = torch.tensor([4 * nibble for nibble in NIBBLE_OF_COLUMN], dtype=torch.int32, device=words.device)
    return (words.contiguous().unsqueeze(-1) >> shifts).bitwise_and_(MAX_CODE).flatten(-2)
