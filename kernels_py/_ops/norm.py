"""RMSNorm, alone or after adding to the residual stream."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_same_device,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._ops.define import define
from kernels_py._runtime import cpu
from kernels_py._runtime.native import extensions

FP16_SATURATION = 64512.0


def _check_inputs(x: Tensor, weight: Tensor) -> None:
    expect_same_device("weight", weight, "x", x)
    expect_dtype("x", x, FLOAT_DTYPES_AND_FP32)
    if x.dim() == 0:
        reject("x", "shape [..., C]", [])
    expect_tensor("weight", weight, x.dtype, x.shape[-1:])
    expect_size("C", x.shape[-1], Limit.WIDTH)
    expect_size("rows", math.prod(x.shape[:-1]), Limit.ROWS)


def _expect_like_x(name: str, tensor: Tensor, x: Tensor) -> None:
    expect_same_device(name, tensor, "x", x)
    expect_tensor(name, tensor, x.dtype, x.shape)


def _check(x: Tensor, weight: Tensor, eps: float, out: Tensor, adds_one: bool = False) -> None:
    _check_inputs(x, weight)
    _expect_like_x("out", out, x)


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
    _normalize(x, weight.float() + 1 if adds_one else weight.float(), eps, out)


def _normalize(x: Tensor, gain: Tensor, eps: float, out: Tensor) -> None:
    wide = x.float().contiguous()  # or the order of the sum would depend on the strides
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * gain
    out.copy_(normed.clamp_(-FP16_SATURATION, FP16_SATURATION) if out.dtype == torch.float16 else normed)


def _check_sum(x: Tensor, residual: Tensor, *arguments: Any) -> None:
    _check(x, *arguments)
    _expect_like_x("residual", residual, x)


@torch.no_grad()
def _fill_sum(_: None, x: Tensor, residual: Tensor, weight: Tensor, *arguments: Any) -> None:
    if cpu.serves(x):
        return _fill_by_cpu_kernel(x, residual, weight, *arguments)
    total = x + residual
    _fill(None, total, weight, *arguments)
    residual.copy_(total)  # last, since the weight may lie in it


def _norm_and_sum(
    x: Tensor, second: Tensor, third: Tensor | None, weight: Tensor, eps: float, gives_sum: bool
) -> tuple[Tensor, Tensor]:
    _check_inputs(x, weight)
    _expect_like_x("second", second, x)
    if third is not None:
        _expect_like_x("third", third, x)
    return x.new_empty(x.shape), x.new_empty(x.shape if gives_sum else 0)


@torch.no_grad()
def _fill_norm_and_sum(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    second: Tensor,
    third: Tensor | None,
    weight: Tensor,
    eps: float,
    gives_sum: bool,
) -> tuple[Tensor, Tensor]:
    total = x.float() + second + (0 if third is None else third)
    _normalize(total, weight.float(), eps, outputs[0])
    if gives_sum:
        outputs[1].copy_(total)
    return outputs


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
# The sum is normalized before any rounding. The second result is that sum, rounded, or else empty.
rms_norm_of_sum = define(
    "rms_norm_of_sum(Tensor x, Tensor second, Tensor? third, Tensor weight, float eps, bool gives_sum) "
    "-> (Tensor, Tensor)",
    extensions["_awq_ext"],
    _norm_and_sum,
    _fill_norm_and_sum,
)
