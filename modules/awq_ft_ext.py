"""Decode attention over a FasterTransformer cache (docs/attention.md)."""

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
    """Rotates q [B, H, D] and k [B, Hkv, D], stores k and v in the caches, and attends over them.

    Sample b has `length_per_sample_[b]` earlier tokens, or else `timestep`. The caches are rings. A negative
    length yields zeros and stores nothing.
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
