"""Decode attention over keys and values in the ordinary layout (docs/attention.md)."""

import torch
from torch import Tensor

from kernels_py._ops import attention


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    lengths: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention of q [B, H, D] over keys and values [B, Hkv, T, D], which it only reads.

    They have q's dtype, or are FP8, as float8_e5m2 or its bytes. Sample b attends to its first `lengths[b]`
    positions, clamped to 0..T, and yields zeros if there are none. `scale` defaults to D^-0.5.
    """
    return attention.decode_attention(
        q, fp8_as_bytes(keys), fp8_as_bytes(values), lengths, alibi_slopes, scale, None
    )


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    is_fp8 = isinstance(tensor, Tensor) and tensor.dtype == torch.float8_e5m2
    return tensor.view(torch.uint8) if is_fp8 else tensor
