"""The norm between a decoder's matmuls."""

import torch
from torch import Tensor

from kernels_py._ops import norm


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, residual: Tensor | None = None, add_one: bool = False
) -> Tensor:
    """Returns x * rsqrt(mean(x^2) + eps) * weight in a new tensor, with the mean over the last axis.

    x is [..., C] and `weight` is [C], both float16, bfloat16 or float32. The arithmetic is fp32, rounded
    once, and float16 results saturate at +-64512. With `add_one` the factor is 1 + weight, as in Gemma.

    With a `residual` like x, the same launch first does `residual += x` in place, and normalizes that rounded
    sum. There is no gradient.
    """
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if residual is None:
        norm.rms_norm(x, weight, eps, out, add_one)
    else:
        norm.add_rms_norm(x, residual, weight, eps, out, add_one)
    return out
