"""Round-to-nearest quantization to 4 bits, before any layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES, name_of, reject, resolve_group_size

MAX_CODE = 15


class Quantized(NamedTuple):
    """W[k, n] = (codes[k, n] - zeros[k // G, n]) * scales[k // G, n]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor


@torch.no_grad()
def quantize(weight: Tensor, group_size: int = 128, *, scale_dtype: torch.dtype = torch.float16) -> Quantized:
    """Rounds `weight` [K, N], the transpose of an nn.Linear's, to the nearest of 16 levels in each group.

    Returns (codes, scales, zeros): uint8 [K, N], `scale_dtype` [groups, N] and uint8 [groups, N].
    `group_size` divides K, or is -1 for one group. No weight moves by more than half its group's scale, 0
    stays 0, and no scale is 0.
    """
    expect_dense_matrix(weight)
    if scale_dtype not in FLOAT_DTYPES:
        reject("scale_dtype", "torch.float16 or torch.bfloat16", repr(scale_dtype))
    groups = weight.float().unflatten(0, (-1, resolve_group_size(group_size, weight.shape[0])))
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    if not (low.isfinite() & high.isfinite()).all():
        reject("weight", "finite values", "NaN or infinity")

    # Never 0, which the GEMV-fast layout could not tell from its padding.
    scales = round_up(((high - low) / MAX_CODE).clamp(min=torch.finfo(torch.float32).tiny), scale_dtype)
    step = scales.float()
    zeros = (-low / step).round()
    extremes = torch.maximum(zeros, ((high / step).round() + zeros).clamp(max=MAX_CODE) - zeros) * step
    if not extremes.to(scale_dtype).isfinite().all():
        reject("weight", f"values that round within {name_of(scale_dtype)}", float(groups.abs().max()))
    codes = (groups / step[:, None]).round_().add_(zeros[:, None]).clamp_(0, MAX_CODE).flatten(0, 1)
    return Quantized(
        codes.to(torch.uint8).contiguous(), scales.contiguous(), zeros.to(torch.uint8).contiguous()
    )


@torch.no_grad()
def quantize_symmetric(weight: Tensor, group_size: int, *, scale_dtype: torch.dtype) -> Quantized:
    """As `quantize`, with every zero point 8."""
    groups = weight.float().unflatten(0, (-1, resolve_group_size(group_size, weight.shape[0])))
    needed = torch.maximum(groups.amax(1) / 7.5, groups.amin(1) / -8.5)
    scales = round_up(needed.clamp(min=torch.finfo(torch.float32).tiny), scale_dtype)
    if not (8 * scales).isfinite().all():
        reject("weight", f"finite values that round within {name_of(scale_dtype)}", float(groups.abs().max()))
    codes = (groups / scales.float()[:, None]).round_().add_(8).clamp_(0, MAX_CODE).flatten(0, 1)
    return Quantized(codes.to(torch.uint8), scales, torch.full_like(scales, 8, dtype=torch.uint8))


def expect_dense_matrix(weight: Tensor) -> None:
    if weight.dim() != 2 or weight.shape[0] == 0 or not weight.is_floating_point():
        got = f"{name_of(weight.dtype)} {list(weight.shape)}"
        reject("weight", "a floating-point matrix [K, N] with K > 0", got)


def round_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale rounded down would leave the group's extremes out of reach."""
    nearest = values.to(dtype)
    return (nearest.view(torch.int16) + (nearest < values)).view(dtype)
