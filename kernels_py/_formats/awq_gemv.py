"""The AWQ GEMV layout: W transposed, eight of its rows to a word."""

import torch

from kernels_py._base.arguments import (
    count_groups,
    expect_matrix_size,
    expect_shape,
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
)
from kernels_py._formats.quantize import Quantized


def check(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int) -> None:
    k, n = _check_qweight(qweight, scales, qzeros)
    padded_groups.expect_divisor(group_size, k)
    padded = padded_groups.padded_count(k, group_size)
    expect_shape("scales", scales, [n, padded])
    expect_shape("qzeros", qzeros, [n, padded // 8])


def _check_qweight(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> tuple[int, int]:
    check_devices_and_dtypes(qweight, scales, qzeros)
    if qweight.dim() != 2 or qweight.shape[1] == 0:
        reject("qweight", "shape [N, K/8] with K > 0", list(qweight.shape))
    k, n = 8 * qweight.shape[1], qweight.shape[0]
    expect_matrix_size(k, n)
    return k, n


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Packed:
    if codes.dim() != 2 or codes.shape[0] == 0 or codes.shape[0] % 8 != 0:
        reject("codes", "shape [K, N] with K a positive multiple of 8", list(codes.shape))
    k, n = codes.shape
    for name, tensor in ("scales", scales), ("zeros", zeros):
        expect_shape(name, tensor, [count_groups(scales, k, 2), n])
    scales, zeros = padded_groups.pad(scales, k), padded_groups.pad(zeros, k)
    return Packed(pack_nibbles(codes.T), scales.T.contiguous(), pack_nibbles(zeros.T))


def unpack(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int | None
) -> Quantized:
    k, _ = _check_qweight(qweight, scales, qzeros)
    if group_size is None:
        sizes = padded_groups.possible_sizes(k, scales.shape[1] if scales.dim() == 2 else 0, lambda _: True)
        if not sizes:
            reject("scales", f"a padded column for each group of K = {k}", f"shape {list(scales.shape)}")
        group_size = padded_groups.only_size(sizes)
    group_size = resolve_group_size(group_size, k)
    check(qweight, scales, qzeros, group_size)
    groups = k // group_size
    codes, zeros = (unpack_nibbles(words).to(torch.uint8).T for words in (qweight, qzeros))
    return Quantized(codes.contiguous(), scales.T[:groups].contiguous(), zeros[:groups].contiguous())


def slabs(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int) -> Slabs:
    k = 8 * qweight.shape[1]
    groups = k // group_size
    for columns in slab_slices(qweight.shape[0], k, qweight.device):
        codes = unpack_nibbles(qweight[columns]).unflatten(1, (groups, group_size))
        codes = codes - unpack_nibbles(qzeros[columns])[:, :groups, None]
        yield columns, codes.float().mul_(scales[columns, :groups, None].float()).flatten(1).T
