"""Pairs of [B, Hkv, capacity, D] buffers, whose first positions hold a cache's keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    expect_dtype,
    expect_same_device,
    expect_shape,
    name_of,
    reject,
)
from kernels_py._ops.copy_kv import copy_kv

Pair = tuple[Tensor, Tensor]


def expect_float(dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES_AND_FP32:
        reject("dtype", " or ".join(map(name_of, FLOAT_DTYPES_AND_FP32)), name_of(dtype))


def expect_pair(names: tuple[str, str], pair: Pair, dtypes: Sequence[torch.dtype]) -> None:
    keys, values = pair
    for name, tensor in zip(names, pair, strict=True):
        if not isinstance(tensor, Tensor):
            reject(name, "a tensor", None if tensor is None else type(tensor).__name__)
        expect_dtype(name, tensor, dtypes)
    expect_same_device(names[1], values, names[0], keys)
    if keys.dim() != 4:
        reject(names[0], "shape [B, Hkv, T, D]", list(keys.shape))
    expect_shape(names[1], values, keys.shape)


def expect_continuation(name: str, new: Tensor, cache: Tensor) -> None:
    expect_same_device(name, new, "the cache", cache)
    batch, heads, _, size = cache.shape
    if (new.shape[0], new.shape[1], new.shape[3]) != (batch, heads, size):
        reject(name, f"shape [{batch}, {heads}, T, {size}]", list(new.shape))


def grown_capacity(length: int, at_least: int) -> int:
    """Copying `length` tokens buys room for half as many again, so appending takes linear time."""
    return max(at_least, length + length // 2)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Pair:
    return torch.empty(shape, dtype=dtype, device=device), torch.empty(shape, dtype=dtype, device=device)


def span(buffers: Pair, start: int, stop: int) -> Pair:
    keys, values = buffers
    return keys[:, :, start:stop], values[:, :, start:stop]


def append(buffers: Pair, length: int, new: Pair, headroom: int) -> Pair:
    """Writes `new` after the first `length` positions, and returns the buffers that then hold both.

    If they are too short, these are new ones with at least `headroom` positions to spare.
    """
    batch, heads, capacity, size = buffers[0].shape
    needed = length + new[0].shape[2]
    if needed > capacity:
        stored = span(buffers, 0, length)
        shape = batch, heads, grown_capacity(length, needed + headroom), size
        buffers = allocate(shape, stored[0].dtype, stored[0].device)
        for destination, source in zip(span(buffers, 0, length), stored, strict=True):
            destination.copy_(source)
    copy_kv(*new, *span(buffers, length, needed))
    return buffers


def restore(stored: Pair, dtype: torch.dtype) -> Pair:
    """Contiguous copies in `dtype`."""
    expect_float(dtype)
    keys, values = stored
    copies = allocate(keys.shape, dtype, keys.device)
    if keys.dtype in (dtype, torch.uint8):
        copy_kv(*stored, *copies)
        return copies
    return copies[0].copy_(keys), copies[1].copy_(values)
