"""Copies keys and values into or out of a cache, encoding or decoding FP8 on the way."""

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_shape,
    expect_size,
    reject,
)
from kernels_py._formats import fp8
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions


def _check(keys: Tensor, values: Tensor, keys_out: Tensor, values_out: Tensor) -> None:
    others = {"values": values, "keys_out": keys_out, "values_out": values_out}
    expect_on_device_of("keys", keys, **others)
    if keys.dim() != 4:
        reject("keys", "shape [B, Hkv, T, D]", list(keys.shape))
    for name, tensor in others.items():
        expect_shape(name, tensor, keys.shape)
    expect_dtype("keys", keys, [*FLOAT_DTYPES_AND_FP32, torch.uint8])
    expect_dtype("values", values, [keys.dtype])
    expect_dtype(
        "keys_out",
        keys_out,
        FLOAT_DTYPES_AND_FP32 if keys.dtype == torch.uint8 else [keys.dtype, torch.uint8],
    )
    expect_dtype("values_out", values_out, [keys_out.dtype])
    batch, heads, length, size = keys.shape
    for name, extent in ("B * Hkv", batch * heads), ("T", length), ("D", size):
        expect_size(name, extent, Limit.WIDTH)


@torch.no_grad()
def _fill(_: None, keys: Tensor, values: Tensor, keys_out: Tensor, values_out: Tensor) -> None:
    for source, destination in (keys, keys_out), (values, values_out):
        if destination.dtype == torch.uint8:
            destination.copy_(fp8.encode(source))
        else:
            destination.copy_(fp8.decode(source) if source.dtype == torch.uint8 else source)


copy_kv = define(
    "copy_kv(Tensor keys, Tensor values, Tensor(a!) keys_out, Tensor(b!) values_out) -> ()",
    extensions["_awq_ft_ext"],
    _check,
    _fill,
)
