"""Gives FlashAttention's plain decoding steps to kernels that overlap with the matmuls around them."""

import dataclasses
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._ops.paged_attention import HEAD_SIZES, paged_attention, store_paged
from kernels_py._runtime.native import extensions
from kernels_py._vllm.policy import role_in

# What a cache's elements mean shows in no signature, so a release whose source is unread keeps its attention.
NEWEST_READ = 0, 36
_FLASH_ATTENTION = "vllm.v1.attention.backends.flash_attn", "FlashAttentionImpl"
# The fields of a step's metadata that are read here, or that do not change its result.
_UNDERSTOOD = {
    *("seq_lens", "block_table", "max_query_len", "sliding_window"),
    *("num_actual_tokens", "query_start_loc", "max_seq_len", "slot_mapping"),
    *("num_decode_reqs", "num_prefill_reqs", "num_decode_tokens", "num_prefill_tokens"),
    *("scheduler_metadata", "max_num_splits"),
}
_NO_WINDOW = 2**30


def take_over(config: Any) -> None:
    """In an engine with that VllmConfig, once its model is built. It may be repeated."""
    layers = config.compilation_config.static_forward_context.values()
    plain = [layer for layer in layers if type(layer) is Attention and _is_plain(layer)]
    if plain and _may_take_over(config):
        for layer in plain:
            decoding = _Decoding(layer.impl, config.compilation_config)
            vars(layer.impl).update(forward=decoding.forward, do_kv_cache_update=decoding.store)


def _is_plain(layer: Any) -> bool:
    impl = layer.impl
    return (
        (type(impl).__module__, type(impl).__qualname__) == _FLASH_ATTENTION
        and "forward" not in vars(impl)
        and vllm.__version_tuple__[:2] <= NEWEST_READ
        and impl.attn_type == "decoder"
        and impl.kv_cache_dtype in ("auto", "float16", "bfloat16")
        and impl.alibi_slopes is impl.sinks is None
        and impl.dcp_world_size == impl.pcp_world_size == 1
        and impl.head_size == layer.head_size_v
        and impl.head_size in HEAD_SIZES
        and impl.head_size % 16 == 0  # or it would miss the tensor cores
    )


def _may_take_over(config: Any) -> bool:
    asked = config.attention_config
    return (
        role_in(config).leads
        and not (asked.backend or asked.backend_per_kind or asked.flash_attn_version)
        and config.speculative_config is None  # which may lengthen a captured step
        and not (torch.cuda.is_initialized() and extensions["_awq_ft_ext"].module is None)
    )


def _has_other_features(step: Any) -> bool:
    """Each other field stands for one, such as a mask or a shared prefix."""
    others = (field for field in dataclasses.fields(step) if field.name not in _UNDERSTOOD)
    return not all(_is_at_rest(getattr(step, field.name), field.default) for field in others)


def _is_at_rest(value: Any, default: Any) -> bool:
    if isinstance(value, Tensor):
        return False
    return bool(value == default) if default and default is not dataclasses.MISSING else not value


class _Decoding:
    """Stands in for two methods of one layer's FlashAttentionImpl, and calls them for all that it leaves."""

    def __init__(self, impl: Any, compilation: Any) -> None:
        self._impl, self._compilation = impl, compilation
        self._own_forward, self._own_store = impl.forward, impl.do_kv_cache_update

    def store(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
        if not self._suits(kv_cache, key) or slot_mapping.dtype != torch.int64:
            self._own_store(layer, key, value, kv_cache, slot_mapping)
        else:
            tokens = len(slot_mapping)  # the others are padding
            store_paged(key[:tokens], value[:tokens], kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *others: Any,
        **options: Any,
    ) -> Any:
        step, impl = attn_metadata, self._impl
        has_extras = any(each is not None for each in (*others, *options.values()))
        if has_extras or not self._is_plain(step) or not self._suits(kv_cache, query, output):
            return self._own_forward(layer, query, key, value, kv_cache, step, output, *others, **options)
        earlier, _later = getattr(step, "sliding_window", None) or impl.sliding_window
        batch = min(len(step.seq_lens), step.num_actual_tokens)  # either may hold more padding
        paged_attention(
            query[:batch],
            kv_cache,
            step.block_table[:batch],
            step.seq_lens[:batch],
            _NO_WINDOW if earlier < 0 else earlier + 1,
            impl.scale,
            impl.logits_soft_cap,
            output[:batch],
        )
        return output

    def _is_plain(self, step: Any) -> bool:
        return (
            step is not None
            and step.max_query_len == 1
            # In that mode, a graph captured for single tokens is replayed for prompts too.
            and self._compilation.cudagraph_mode.mixed_mode().name != "FULL"
            and not _has_other_features(step)
        )

    def _suits(self, cache: Tensor, *heads: Tensor) -> bool:
        impl = self._impl
        return (
            cache.shape[1::2] == (impl.num_kv_heads, 2 * impl.head_size)
            and cache.shape[2].bit_count() == 1
            and cache.dtype in FLOAT_DTYPES
            and all(each.dtype == cache.dtype and each.dim() == 3 for each in heads)
        )
