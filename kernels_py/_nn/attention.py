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
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of q [B, H, D] or [B, H, Tq, D] over keys and values [B, Hkv, T, D], which it only reads.

    They have q's dtype, or are FP8, as float8_e5m2 or its bytes. Sample b attends to its first `lengths[b]`
    positions, clamped to 0..T, and yields zeros if there are none. `scale` defaults to D^-0.5.
    Several tokens are the last of those positions, and none sees a later one. `softcap` bounds the scores by
    a tanh, and each head's value in `sinks` joins its softmax as one more score.
    """
    settings = (
        fp8_as_bytes(keys),
        fp8_as_bytes(values),
        lengths,
        alibi_slopes,
        scale,
        None,
        softcap or 0.0,
        sinks,
    )
    if isinstance(q, Tensor) and q.dim() == 4:
        return attention.decode_attention(q.transpose(1, 2), *settings).transpose(1, 2)
    return attention.decode_attention(q, *settings)


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    is_fp8 = isinstance(tensor, Tensor) and tensor.dtype == torch.float8_e5m2
    return tensor.view(torch.uint8) if is_fp8 else tensor
