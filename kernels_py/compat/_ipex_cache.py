"""IPEX-LLM's caches: bare [B, Hkv, length, D] views, with room behind them in their buffers."""

import os
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, expect_dtype, reject
from kernels_py._nn.cache import buffers
from kernels_py._nn.cache.buffers import Pair

_FP8_HEADROOM = 512
_HEADROOM_VARIABLE = "KV_CACHE_ALLOC_BLOCK_LENGTH"

# In inference mode a view does not remember the tensor that it was cut from.
_buffer_shapes: WeakKeyDictionary[torch.UntypedStorage, torch.Size] = WeakKeyDictionary()


def _headroom() -> int:
    text = os.environ.get(_HEADROOM_VARIABLE, "256").strip()
    if not text.isdecimal():
        reject(_HEADROOM_VARIABLE, "an integer of 0 or more", repr(text))
    return int(text)


def _views(held: Pair, length: int) -> Pair:
    """The first positions of two whole buffers, which may later be extended in place."""
    if not torch.compiler.is_compiling():
        for buffer in held:
            _buffer_shapes[buffer.untyped_storage()] = buffer.shape
    return buffers.span(held, 0, length)


def _capacity(cache: Tensor) -> int:
    """Only the first positions of a whole buffer have room behind them; elsewhere a neighbour may follow.

    Strides alone cannot tell: every other head of a full cache looks like a half-empty one.
    """
    batch, heads, length, size = cache.shape
    if size == 0 or torch.compiler.is_compiling():  # the compiler would lose a write past a view's end
        return length
    capacity, storage = cache.stride(1) // size, cache.untyped_storage()
    shape = _buffer_shapes.get(storage, None if cache._base is None else cache._base.shape)
    starts_a_buffer = (
        shape == (batch, heads, capacity, size)
        and cache.storage_offset() == 0
        and cache.stride() == (heads * capacity * size, capacity * size, size, 1)
        and storage.nbytes() == batch * heads * capacity * size * cache.element_size()
    )
    return max(capacity, length) if starts_a_buffer else length


def _joint_capacity(keys: Tensor, values: Tensor) -> int:
    capacity = min(_capacity(keys), _capacity(values))
    if capacity > keys.shape[2] and keys.untyped_storage() is values.untyped_storage():
        return keys.shape[2]
    return capacity


def _append(cache: Pair, new: Pair, headroom: int) -> Pair:
    keys, values = (tensor.detach() for tensor in cache)
    batch, heads, length, size = keys.shape
    capacity = _joint_capacity(*cache)
    if capacity > length:
        keys, values = (t.as_strided((batch, heads, capacity, size), t.stride()) for t in (keys, values))
    # Rotary with float32 tables widens the keys and not the values.
    dtype = torch.promote_types(new[0].dtype, new[1].dtype) if keys.dtype == torch.uint8 else keys.dtype
    held = buffers.append((keys, values), length, (new[0].to(dtype), new[1].to(dtype)), headroom)
    return _views(held, length + new[0].shape[2]) if held[0].shape[2] > length else held


def _expect_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 0:
            reject(name, "0 or more", size)


def init_kv_cache(
    batch_size: int,
    num_heads: int,
    head_dim: int,
    current_length: int,
    max_length: int,
    dtype: torch.dtype,
    device: torch.device | str,
) -> Pair:
    """Returns a pair of uninitialised views [B, Hkv, current_length, D], with room for `max_length`."""
    _expect_sizes(
        batch_size=batch_size, num_heads=num_heads, head_dim=head_dim, current_length=current_length
    )
    if max_length < current_length:
        reject("max_length", f"at least current_length = {current_length}", max_length)
    buffers.expect_float(dtype)
    held = buffers.allocate((batch_size, num_heads, max_length, head_dim), dtype, device)
    return _views(held, current_length)


def extend_kv_cache(
    batch_size: int,
    num_heads: int,
    head_dim: int,
    current_length: int,
    max_length: int,
    dtype: torch.dtype,
    device: torch.device | str,
) -> Pair:
    """Like `init_kv_cache`, it copies nothing. There is room for at least 1.5 times `current_length`."""
    if max_length >= current_length:
        max_length = buffers.grown_capacity(current_length, max_length)
    return init_kv_cache(batch_size, num_heads, head_dim, current_length, max_length, dtype, device)


def append_kv_cache(cache_k: Tensor, cache_v: Tensor, key_states: Tensor, value_states: Tensor) -> Pair:
    """Returns longer views of the same storage if it has room, and otherwise of a larger copy.

    The new tokens are cast to the cache's dtype. A copy's capacity is 1.5 times the old length, or a block
    more than the new length if that is larger. The block is 256, or the environment's
    KV_CACHE_ALLOC_BLOCK_LENGTH.

    Only `buffer[:, :, :length]` of a whole contiguous buffer has room, and what lies behind it counts as
    free, so a cropped cache continues in place. Any other tensor, such as a sliding window or some of the
    heads, is copied by its first append. In inference mode, so is a view of a buffer that these functions
    have not seen. Under torch.compile, every append copies.
    """
    buffers.expect_pair(("cache_k", "cache_v"), (cache_k, cache_v), FLOAT_DTYPES_AND_FP32)
    expect_dtype("cache_v", cache_v, [cache_k.dtype])
    buffers.expect_pair(("key_states", "value_states"), (key_states, value_states), FLOAT_DTYPES_AND_FP32)
    buffers.expect_continuation("key_states", key_states, cache_k)
    return _append((cache_k, cache_v), (key_states, value_states), _headroom())


def is_enough_kv_cache_room_4_31(past_key_value: Pair | None, seq_len: int = 1) -> bool:
    """Whether the pair exists, and `seq_len` more tokens fit in place."""
    if past_key_value is None:
        return False
    keys, values = past_key_value[0], past_key_value[1]
    buffers.expect_pair(
        ("past_key_value[0]", "past_key_value[1]"), (keys, values), [*FLOAT_DTYPES_AND_FP32, torch.uint8]
    )
    return _joint_capacity(keys, values) >= keys.shape[2] + seq_len


def is_enough_kv_cache_room_4_36(past_key_value: Any, idx: int, seq_len: int = 1) -> bool:
    """Whether `seq_len` more tokens fit behind `past_key_value.key_cache[idx]`."""
    if past_key_value is None or idx >= len(past_key_value.key_cache):
        return False
    keys = past_key_value.key_cache[idx]
    exists = isinstance(keys, Tensor) and keys.dim() == 4  # transformers keeps a placeholder until then
    return exists and _capacity(keys) >= keys.shape[2] + seq_len


def init_fp8_kv_cache(
    batch_size: int, num_heads: int, current_length: int, head_dim: int, device: torch.device | str
) -> Pair:
    """Returns uint8 views of length 0, with room for `current_length` + 512.

    `current_length` comes before `head_dim` here, and after it in `init_kv_cache`.
    """
    _expect_sizes(
        batch_size=batch_size, num_heads=num_heads, current_length=current_length, head_dim=head_dim
    )
    shape = batch_size, num_heads, current_length + _FP8_HEADROOM, head_dim
    return _views(buffers.allocate(shape, torch.uint8, device), 0)


def append_fp8_kv_cache(k_cache: Tensor, v_cache: Tensor, key: Tensor, value: Tensor) -> Pair:
    """As `append_kv_cache` with a block of 512, rounding to the nearest E5M2 number and saturating."""
    buffers.expect_pair(("k_cache", "v_cache"), (k_cache, v_cache), [torch.uint8])
    buffers.expect_pair(("key", "value"), (key, value), FLOAT_DTYPES_AND_FP32)
    buffers.expect_continuation("key", key, k_cache)
    return _append((k_cache, v_cache), (key, value), _FP8_HEADROOM)


def restore_fp8_kv_cache(k_cache: Tensor, v_cache: Tensor, dtype: torch.dtype) -> Pair:
    """The exact values of the bytes, as new contiguous tensors."""
    buffers.expect_pair(("k_cache", "v_cache"), (k_cache, v_cache), [torch.uint8])
    return buffers.restore((k_cache, v_cache), dtype)


def update_past_key_value(
    past_key_value: Pair | None,
    key_states: Tensor,
    value_states: Tensor,
    kv_seq_len: int,
    use_quantize_kv: bool,
    device: torch.device | str,
) -> Pair:
    """Appends, in FP8 if `use_quantize_kv`, to a new cache on `device` if `past_key_value` is None.

    `kv_seq_len` must be the length afterwards. Go on with the pair that is returned.
    """
    new = key_states, value_states
    buffers.expect_pair(("key_states", "value_states"), new, FLOAT_DTYPES_AND_FP32)
    batch, heads, count, size = key_states.shape
    headroom = _FP8_HEADROOM if use_quantize_kv else _headroom()
    if past_key_value is None:
        dtype = torch.uint8 if use_quantize_kv else key_states.dtype
        cache = _views(buffers.allocate((batch, heads, count + headroom, size), dtype, device), 0)
    else:
        cache = past_key_value[0], past_key_value[1]
        names = "past_key_value[0]", "past_key_value[1]"
        buffers.expect_pair(names, cache, [torch.uint8] if use_quantize_kv else FLOAT_DTYPES_AND_FP32)
        expect_dtype(names[1], cache[1], [cache[0].dtype])
    buffers.expect_continuation("key_states", key_states, cache[0])
    if kv_seq_len != cache[0].shape[2] + count:
        reject("kv_seq_len", f"the length after appending ({cache[0].shape[2] + count})", kv_seq_len)
    return _append(cache, new, headroom)
