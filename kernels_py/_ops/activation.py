"""The gated activation between an MLP's two matmuls."""

import math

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
from kernels_py._runtime.native import extensions


def _check(x: Tensor, out: Tensor) -> None:
    expect_same_device("out", out, "x", x)
    expect_dtype("x", x, FLOAT_DTYPES_AND_FP32)
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        reject("x", "shape [..., 2 * d]", list(x.shape))
    expect_tensor("out", out, x.dtype, [*x.shape[:-1], x.shape[-1] // 2])
    expect_size("d", out.shape[-1], Limit.WIDTH)
    expect_size("rows", math.prod(x.shape[:-1]), Limit.ROWS)


@torch.no_grad()
def _fill(_: None, x: Tensor, out: Tensor) -> None:
    # torch's vector and scalar loops differ in the last bit, and the strides would choose between them.
    gate, up = x.float().contiguous().tensor_split(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


silu_and_mul = define("silu_and_mul(Tensor x, Tensor(a!) out) -> ()", extensions["_awq_ext"], _check, _fill)
