"""4-bit matmuls on the AWQ GEMV-fast layout (docs/reference/api.md). GPUs need compute capability 8.0.

Arguments are positional, and tensors may be on any device. The result has the dtype of x, which is float16
with float16 scales, or bfloat16 with float16 or bfloat16 scales.
"""

import math as _math

import torch

from kernels_py._base.arguments import Limit as _Limit
from kernels_py._base.arguments import expect_is_tensor as _expect_is_tensor
from kernels_py._base.arguments import expect_size as _expect_size
from kernels_py._base.arguments import reject as _reject
from kernels_py._formats.awq_gemv_fast import read_shape as _read_shape
from kernels_py._ops.matmul import awq_gemv_fast as _gemv_fast

__all__ = ["gemm_forward_cuda_prefill", "gemv_forward_cuda_decode"]


def gemv_forward_cuda_decode(
    x: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    m: int,
    n: int,
    k: int,
    group_size: int,
    /,
) -> torch.Tensor:
    """x [..., K] @ W [K, N], for any number of rows. `m`, `n` and `k` must agree with the tensors."""
    rows = _as_rows(x, qweight)
    if rows.shape != (m, k) or n != 4 * qweight.shape[0]:
        _reject("m, n, k", f"{rows.shape[0]}, {4 * qweight.shape[0]}, {rows.shape[1]}", f"{m}, {n}, {k}")
    return _gemv_fast(rows, qweight, scales, qzeros, group_size).view(*x.shape[:-1], n)


def gemm_forward_cuda_prefill(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, /
) -> torch.Tensor:
    """x [..., K] @ W [K, N]. The group size comes from the shapes, or else from the scales' padding."""
    y = _gemv_fast(_as_rows(x, qweight), qweight, scales, qzeros, None)
    return y.view(*x.shape[:-1], y.shape[1])


def _as_rows(x: torch.Tensor, qweight: torch.Tensor) -> torch.Tensor:
    _expect_is_tensor("x", x)
    _expect_is_tensor("qweight", qweight)
    k, _ = _read_shape(qweight)
    if x.dim() == 0 or x.shape[-1] != k:
        _reject("x", f"shape [..., {k}]", list(x.shape))
    _expect_size("M", _math.prod(x.shape[:-1]), _Limit.ROWS)  # before the reshape, which may copy
    return x.reshape(-1, k)
