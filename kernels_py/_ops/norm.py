"""RMSNorm, alone or after adding to the residual stream."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_same_device,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._ops.define import define
from kernels_py._runtime import cpu
from kernels_py._runtime.native import extensions

FP16_SATURATION = 64512.0


def _check(x: Tensor, weight: Tensor, eps: float, out: Tensor, adds_one: bool = False) -> None:
    expect_on_device_of("x", x, weight=weight, out=out)
    expect_dtype("x", x, FLOAT_DTYPES_AND_FP32)
    if x.dim() == 0:
        reject("x", "shape [..., C]", [])
    expect_tensor("weight", weight, x.dtype, x.shape[-1:])
    expect_tensor("out", out, x.dtype, x.shape)
    expect_size("C", x.shape[-1], Limit.WIDTH)
    expect_size("rows", math.prod(x.shape[:-1]), Limit.ROWS)


def _fill_by_cpu_kernel(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor, adds_one: bool = False
) -> None:
    if x.numel() == 0:
        return
    width, outputs = x.shape[-1], [out] if residual is None else [out, residual]
    is_direct = all(each.is_contiguous() for each in outputs) and cpu.are_apart(
        (*outputs, x, weight), len(outputs)
    )
    staged = outputs if is_direct else [each.clone(memory_format=torch.contiguous_format) for each in outputs]
    rows = [each.reshape(-1, width) for each in (x, *staged)]
    views = rows[1], None if residual is None else rows[2], rows[0], weight
    cpu.call("normalize", views, (), *rows[0].shape, eps, adds_one)
    for output, result in zip(outputs, staged, strict=True):
        if output is not result:
            output.copy_(result)


@torch.no_grad()
def _fill(_: None, x: Tensor, weight: Tensor, eps: float, out: Tensor, adds_one: bool = False) -> None:
    if cpu.serves(x):
        return _fill_by_cpu_kernel(x, None, weight, eps, out, adds_one)
    gain = weight.float() + 1 if adds_one else weight.float()
    wide = x.float().contiguous()  # or the order of the sum would depend on the strides
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * gain
    out.copy_(normed.clamp_(-FP16_SATURATION, FP16_SATURATION) if x.dtype == torch.float16 else normed)


def _check_sum(x: Tensor, residual: Tensor, *arguments: Any) -> None:
    _check(x, *arguments)
    expect_same_device("residual", residual, "x", x)
    expect_tensor("residual", residual, x.dtype, x.shape)


@torch.no_grad()
def _fill_sum(_: None, x: Tensor, residual: Tensor, weight: Tensor, *arguments: Any) -> None:
    if cpu.serves(x):
        return _fill_by_cpu_kernel(x, residual, weight, *arguments)
    total = x + residual
    _fill(None, total, weight, *arguments)
    residual.copy_(total)  # last, since the weight may lie in it


rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float eps, Tensor(a!) out, bool adds_one=False) -> ()",
    extensions["_awq_ext"],
    _check,
    _fill,
)
add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor(a!) residual, Tensor weight, float eps, Tensor(b!) out, "
    "bool adds_one=False) -> ()",
    extensions["_awq_ext"],
    _check_sum,
    _fill_sum,
)
