"""Decode attention over a FasterTransformer cache (docs/reference/attention.md)."""

import torch

from kernels_py._ops.attention import single_query_attention as _attend

__all__ = ["single_query_attention"]


def single_query_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    length_per_sample_: torch.Tensor | None,
    alibi_slopes_: torch.Tensor | None,
    timestep: int,
    rotary_embedding_dim: int = 0,
    rotary_base: float = 10000.0,
    neox_rotary_style: bool = True,
) -> torch.Tensor:
    """Rotates q and k, stores k and v in the caches, and returns q's attention over them as [B, H, D].

    - q is [B, H, D], and k and v are [B, Hkv, D], with any strides. They are float16, bfloat16 or float32. D
      is at most 256, and a multiple of 8 in 16 bits or of 4 in float32. Hkv divides H.
    - The caches are FasterTransformer's rings (docs/reference/format.md). They have the batch and dtype of q,
      a capacity L of 1 or more, and a last axis of stride 1.
    - `length_per_sample_` is int32 [B] and `alibi_slopes_` is float32 [H], on q's device. Either may be None.

    For each sample b:

    - t is the number of earlier tokens: `length_per_sample_[b]`, or `timestep` if there are no lengths. It
      may be up to 2^31 - 1.
    - The first R = `rotary_embedding_dim` elements of q and k are rotated, in copies. Pair i is elements i
      and i + R/2 in NeoX style, and otherwise 2i and 2i + 1. Its angle, t * rotary_base^(-2i/R), is computed
      in float64.
    - The rotated k, and v, are stored at position t % L. Nothing else is written.
    - q attends to the last min(t + 1, L) tokens, with a scale of D^-0.5.

    A negative `timestep` is refused. A negative length marks an idle sample, which yields zeros and stores
    nothing.
    """
    return _attend(
        q,
        k,
        v,
        k_cache,
        v_cache,
        length_per_sample_,
        alibi_slopes_,
        timestep,
        rotary_embedding_dim,
        rotary_base,
        neox_rotary_style,
    )
