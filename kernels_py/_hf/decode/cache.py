"""transformers' caches, holding FP8."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from kernels_py._base.arguments import reject
from kernels_py._base.gradients import needs_gradient
from kernels_py._hf.decode import attention
from kernels_py._ops.copy_kv import copy_kv

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")


class FP8Cache(Cache):
    """Keys and values as E5M2 bytes, for the model whose `config` this is.

    It grows as DynamicCache does or, given `max_cache_len`, is fixed and compiles as StaticCache does.
    """

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        if max_cache_len is not None and (not isinstance(max_cache_len, int) or max_cache_len <= 0):
            reject("max_cache_len", "a positive integer or None", max_cache_len)
        if not hasattr(config, "get_text_config") or config.is_encoder_decoder:
            reject("config", "a decoder-only model's config", type(config).__name__)
        plain = DynamicCache(config=config) if max_cache_len is None else StaticCache(config, max_cache_len)
        for layer in plain.layers:
            if type(layer).__name__ not in _PLAIN_LAYERS:
                reject("config", "a model that caches only keys and values", f"a {type(layer).__name__}")
        super().__init__(layers=plain.layers)
        text = config.get_text_config(decoder=True)
        # Latent attention expands what it has cached before it attends.
        self._is_read_as_it_lies = text._attn_implementation == attention.NAME and not hasattr(
            text, "kv_lora_rank"
        )

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if needs_gradient(key_states, value_states):
            raise RuntimeError("FP8Cache passes no gradient; call the model under torch.no_grad()")
        stored = super().update(*_encode(key_states, value_states), layer_idx, *args, **kwargs)
        keys, values = (each.view(torch.float8_e5m2) for each in stored)
        if self._is_read_as_it_lies:
            return keys, values
        return keys.to(key_states.dtype), values.to(value_states.dtype)

    def early_initialization(
        self, batch_size: int, num_heads: Any, head_dim: Any, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().early_initialization(batch_size, num_heads, head_dim, torch.uint8, device)


def cache_argument(model: torch.nn.Module) -> str:
    """Releases of transformers differ in what they call it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _encode(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if keys.shape != values.shape:  # the op takes two tensors of one shape
        return _encode(keys, keys)[0], _encode(values, values)[0]
    codes = keys.new_empty(keys.shape, dtype=torch.uint8), keys.new_empty(keys.shape, dtype=torch.uint8)
    copy_kv(keys, values, *codes)
    return codes
