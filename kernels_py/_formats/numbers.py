"""A matrix of any number type before any layout, and rounding to each type but 4-bit integers."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import reject
from kernels_py._formats.quantize import expect_dense_matrix, round_up

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's lowest three bits; the fourth is its sign
E4M3_MAX, E8M0_BIAS = 448.0, 127
FP8 = torch.float8_e4m3fn


class Unpacked(NamedTuple):
    """W[k, n] = (the value of codes[k, n] - zeros[g, n]) * scales[g, n] * global_scales[n], in group g."""

    codes: Tensor  # uint8 [K, N]
    scales: Tensor  # [groups, N]: floats, or for FP4 the bytes of E8M0 or E4M3 numbers
    zeros: Tensor | None = None  # uint8, of integers
    global_scales: Tensor | None = None  # float32, of NVFP4


def _groups(weight: Tensor, group_size: int) -> Tensor:
    """[groups, rows, N]. Every group's range holds 0, so the rows that fill the last change nothing."""
    expect_dense_matrix(weight)
    if not weight.isfinite().all():
        reject("weight", "finite values", "NaN or infinity")
    padded = torch.nn.functional.pad(weight.detach().float(), (0, 0, 0, -len(weight) % group_size))
    return padded.reshape(len(padded) // group_size, group_size, padded.shape[1])


def _at_least(needed: Tensor, dtype: torch.dtype) -> Tensor:
    needed = needed.clamp(min=torch.finfo(torch.float32).tiny)
    return needed if dtype == torch.float32 else round_up(needed, dtype)


def round_to_integers(
    weight: Tensor, bits: int, group_size: int, scale_dtype: torch.dtype, *, is_symmetric: bool = False
) -> Unpacked:
    groups, top, middle = _groups(weight, group_size), (1 << bits) - 1, 1 << (bits - 1)
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    needed = (
        torch.maximum(high / (middle - 0.5), -low / (middle + 0.5)) if is_symmetric else (high - low) / top
    )
    scales = _at_least(needed, scale_dtype)
    zeros = torch.full_like(low, middle) if is_symmetric else (-low / scales).round()
    codes = (groups / scales.float()[:, None]).round_().add_(zeros[:, None]).clamp_(0, top)
    return Unpacked(codes.flatten(0, 1)[: len(weight)].byte(), scales, zeros.byte())


def round_to_fp8(weight: Tensor, group_size: int, scale_dtype: torch.dtype) -> Unpacked:
    groups = _groups(weight, group_size)
    scales = _at_least(groups.abs().amax(1) / E4M3_MAX, scale_dtype)
    codes = (groups / scales.float()[:, None]).clamp_(-E4M3_MAX, E4M3_MAX).to(FP8).view(torch.uint8)
    return Unpacked(codes.flatten(0, 1)[: len(weight)], scales)


def _nearest_e2m1(groups: Tensor, steps: Tensor) -> Tensor:
    levels = torch.tensor(E2M1, dtype=torch.float32, device=groups.device)
    sizes = (groups.abs() / steps[:, None]).nan_to_num_(0).contiguous()
    return (torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2) + 8 * (groups < 0)).byte().flatten(0, 1)


def round_to_mxfp4(weight: Tensor) -> Unpacked:
    groups = _groups(weight, 32)
    # From 7 a size would round beyond 6 if there were more levels, so it takes the next exponent.
    exponents = (groups.abs().amax(1) / 7).log2().ceil().clamp(1 - E8M0_BIAS, E8M0_BIAS)
    return Unpacked(_nearest_e2m1(groups, exponents.exp2()), (exponents + E8M0_BIAS).byte())


def round_to_nvfp4(weight: Tensor) -> Unpacked:
    groups = _groups(weight, 16)
    needed = groups.abs().amax(1) / E2M1[-1]
    global_scale = _at_least(needed.amax() / E4M3_MAX, torch.float32)
    scales = (needed / global_scale).clamp_(max=E4M3_MAX).to(FP8)
    codes = _nearest_e2m1(groups, scales.float() * global_scale)
    return Unpacked(codes, scales.view(torch.uint8), None, global_scale.expand(weight.shape[1]))
