"""IPEX-LLM's cache, rotary and fast-path functions, on any device (docs/reference/compat.md)."""

from torch import Tensor

from kernels_py._base.arguments import reject
from kernels_py.compat._ipex_cache import (
    append_fp8_kv_cache,
    append_kv_cache,
    extend_kv_cache,
    init_fp8_kv_cache,
    init_kv_cache,
    is_enough_kv_cache_room_4_31,
    is_enough_kv_cache_room_4_36,
    restore_fp8_kv_cache,
    update_past_key_value,
)
from kernels_py.compat._ipex_predicates import (
    mlp_fusion_check,
    should_use_fuse_rope,
    use_quantize_kv_cache,
    use_sdp,
    use_sdp_causal,
    use_sdp_non_causal,
)
from kernels_py.compat._ipex_rotary import (
    apply_rotary_pos_emb,
    make_cache_contiguous_inplaced,
    rotate_every_two,
    rotate_half,
)

__all__ = [
    "append_fp8_kv_cache",
    "append_kv_cache",
    "apply_rotary_pos_emb",
    "extend_kv_cache",
    "get_compresskv_attn_mask",
    "init_fp8_kv_cache",
    "init_kv_cache",
    "is_enough_kv_cache_room_4_31",
    "is_enough_kv_cache_room_4_36",
    "make_cache_contiguous_inplaced",
    "mlp_fusion_check",
    "repeat_kv",
    "restore_fp8_kv_cache",
    "rotate_every_two",
    "rotate_half",
    "should_use_fuse_rope",
    "update_past_key_value",
    "use_quantize_kv_cache",
    "use_sdp",
    "use_sdp_causal",
    "use_sdp_non_causal",
]


def repeat_kv(hidden_states: Tensor, n_rep: int) -> Tensor:
    """Each head of [B, Hkv, T, D], `n_rep` times over. For 1 it is the tensor itself."""
    if hidden_states.dim() != 4:
        reject("hidden_states", "shape [B, Hkv, T, D]", list(hidden_states.shape))
    if n_rep < 1:
        reject("n_rep", "1 or more", n_rep)
    return hidden_states if n_rep == 1 else hidden_states.repeat_interleave(n_rep, 1)


def get_compresskv_attn_mask(key_states: Tensor, attention_mask: Tensor | None) -> Tensor | None:
    """The mask's last columns, one for each position of `key_states` [B, Hkv, T, D]."""
    if attention_mask is None:
        return None
    return attention_mask[..., max(attention_mask.shape[-1] - key_states.shape[2], 0) :]
