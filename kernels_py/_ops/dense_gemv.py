"""A dense matrix times one token: a model's head, or an MoE's router."""

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._formats.common import slab_slices
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions


def _output(x: Tensor, weight: Tensor, is_wide: bool) -> Tensor:
    expect_on_device_of("weight", weight, x=x)
    expect_dtype("weight", weight, FLOAT_DTYPES)
    if weight.dim() != 2:
        reject("weight", "shape [N, K]", list(weight.shape))
    n, k = weight.shape
    expect_size("N", n, Limit.WIDTH)
    expect_size("K", k, Limit.DEPTH)
    expect_tensor("x", x, weight.dtype, [k])
    return x.new_empty(n, dtype=torch.float32 if is_wide else x.dtype)


@torch.no_grad()
def _fill(y: Tensor, x: Tensor, weight: Tensor, is_wide: bool) -> Tensor:
    for rows in slab_slices(len(weight), len(x), weight.device):
        y[rows] = (weight[rows].float().contiguous() * x.float()).sum(1)
    return y


dense_gemv = define(
    "dense_gemv(Tensor x, Tensor weight, bool is_wide) -> Tensor", extensions["_awq_ft_ext"], _output, _fill
)
