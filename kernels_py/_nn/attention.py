"""Decode attention over keys and values in the ordinary layout (docs/reference/attention.md)."""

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
    """Returns the attention of q over `keys` and `values`, which it only reads, in the shape of q.

    - q is [B, H, D], or [B, H, Tq, D] for a sample's last Tq positions, none of which sees a later one. It is
      float16, bfloat16 or float32, and D is a multiple of 4 up to 256.
    - `keys` and `values` are [B, Hkv, T, D] with any strides, the new tokens included. Both have the dtype of
      q, or both are FP8, as float8_e5m2 or uint8. Hkv divides H, and head h reads their head h // (H // Hkv).
    - `lengths` is int32 [B], by default T. Sample b attends to its first `lengths[b]` positions, clamped to
      0..T, and yields zeros if there are none.
    - `alibi_slopes` is float32 [H]. For the token at t, position j's score gains slope * (j - t).
    - `scale` multiplies each dot product, and defaults to D^-0.5.
    - `softcap` turns each scaled product s into softcap * tanh(s / softcap), as in Gemma 2.
    - `sinks` is float32 [H]. Each joins its head's softmax as the score of a position with no value, as in
      gpt-oss.

    Every tensor is on the device of q. There is no gradient.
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
