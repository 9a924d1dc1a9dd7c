"""The AWQ GEMM layout: eight columns to a word, interleaved."""

import math

import torch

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
from kernels_py._formats.quantize import MAX_CODE, Quantized

NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def check(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, *, allow_experts: bool) -> None:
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


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Packed:
    if codes.dim() not in (2, 3) or codes.shape[-2] == 0 or codes.shape[-1] % 8 != 0:
        reject("codes", "shape [K, N] or [E, K, N] with K > 0 and N a multiple of 8", list(codes.shape))
    *experts, k, n = codes.shape
    for name, tensor in ("scales", scales), ("zeros", zeros):
        expect_shape(name, tensor, [*experts, count_groups(scales, k, codes.dim()), n])
    qweight, qzeros = pack_nibbles(codes, NIBBLE_OF_COLUMN), pack_nibbles(zeros, NIBBLE_OF_COLUMN)
    return Packed(qweight, scales.contiguous(), qzeros)


def unpack(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None
) -> Quantized:
    check(qweight, scales, qzeros, allow_experts=True)
    k, groups = qweight.shape[-2], scales.shape[-2]
    if group_size is not None and resolve_group_size(group_size, k) != k // groups:
        reject("group_size", f"{k // groups}, for {groups} groups in K = {k}", group_size)
    return Quantized(_unpack_words(qweight).to(torch.uint8), scales, _unpack_words(qzeros).to(torch.uint8))


def slabs(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> Slabs:
    for columns in slab_slices(scales.shape[-1], qweight.shape[:-1].numel(), qweight.device):
        codes = _unpack_words(qweight[..., words_of(columns)]).unflatten(-2, (scales.shape[-2], -1))
        codes -= _unpack_words(qzeros[..., words_of(columns)]).unsqueeze(-2)
        yield columns, codes.float().mul_(scales[..., None, columns].float()).flatten(-3, -2)


def _unpack_words(words: torch.Tensor) -> torch.Tensor:
    shifts = torch.tensor([4 * nibble for nibble in NIBBLE_OF_COLUMN], dtype=torch.int32, device=words.device)
    return (words.contiguous().unsqueeze(-1) >> shifts).bitwise_and_(MAX_CODE).flatten(-2)
