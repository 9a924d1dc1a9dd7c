"""The AWQ GEMM checkpoint layout (docs/format.md)."""

from typing import NamedTuple

import torch

from kernels_py._arguments import (
    FLOAT_DTYPES,
    count_groups,
    expect_dtype,
    expect_same_device,
    expect_shape,
    name_of,
    reject,
)
from kernels_py._quantize import MAX_CODE, Quantized

NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


class Packed(NamedTuple):
    """In the order that awq_ext's functions take them."""

    qweight: torch.Tensor
    scales: torch.Tensor
    qzeros: torch.Tensor


def check_packed(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, *, allow_experts: bool
) -> None:
    expect_same_device("scales", scales, "qweight", qweight)
    expect_same_device("qzeros", qzeros, "qweight", qweight)
    expect_dtype("qweight", qweight, [torch.int32])
    expect_dtype("scales", scales, FLOAT_DTYPES)
    expect_dtype("qzeros", qzeros, [torch.int32])
    if qweight.dim() not in ((2, 3) if allow_experts else (2,)) or qweight.shape[-2] == 0:
        shapes = "[K, N/8] or [E, K, N/8]" if allow_experts else "[K, N/8]"
        reject("qweight", f"shape {shapes} with K > 0", list(qweight.shape))
    *experts, k, words = qweight.shape
    groups = count_groups(scales, k, qweight.dim())
    expect_shape("scales", scales, [*experts, groups, 8 * words])
    expect_shape("qzeros", qzeros, [*experts, groups, words])


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Packed:
    """Packs codes [K, N] and zeros [K/G, N], integers from 0 to 15, into (qweight, scales, qzeros).

    All three may have a leading expert axis.
    """
    if codes.dim() not in (2, 3) or codes.shape[-2] == 0 or codes.shape[-1] % 8 != 0:
        reject("codes", "shape [K, N] or [E, K, N] with K > 0 and N a multiple of 8", list(codes.shape))
    *experts, k, n = codes.shape
    expect_dtype("scales", scales, FLOAT_DTYPES)
    for name, tensor in ("scales", scales), ("zeros", zeros):
        expect_same_device(name, tensor, "codes", codes)
        expect_shape(name, tensor, [*experts, count_groups(scales, k, codes.dim()), n])
    return Packed(_pack_words("codes", codes), scales.contiguous(), _pack_words("zeros", zeros))


def unpack(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> Quantized:
    """The inverse of `pack`: (codes, scales, zeros), with codes and zeros as uint8."""
    check_packed(qweight, scales, qzeros, allow_experts=True)
    return Quantized(unpack_words(qweight).to(torch.uint8), scales, unpack_words(qzeros).to(torch.uint8))


def unpack_words(words: torch.Tensor) -> torch.Tensor:
    shifts = torch.tensor([4 * nibble for nibble in NIBBLE_OF_COLUMN], dtype=torch.int32, device=words.device)
    return (words.contiguous().unsqueeze(-1) >> shifts).bitwise_and_(MAX_CODE).flatten(-2)


def _pack_words(name: str, values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point() or values.is_complex():
        reject(name, "an integer dtype", name_of(values.dtype))
    if ((values < 0) | (values > MAX_CODE)).any():
        reject(name, f"values from 0 to {MAX_CODE}", f"{int(values.min())} to {int(values.max())}")
    words = values.new_zeros((*values.shape[:-1], values.shape[-1] // 8), dtype=torch.int32)
    for column, nibble in enumerate(NIBBLE_OF_COLUMN):
        words |= values[..., column::8].int() << 4 * nibble
    return words
