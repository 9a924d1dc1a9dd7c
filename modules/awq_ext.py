"""4-bit matmuls on the AWQ GEMM and GEMV layouts, and dequantization (docs/api.md)."""

import torch

from kernels_py._ops.matmul import awq_dequantize as _dequantize
from kernels_py._ops.matmul import awq_gemm as _gemm
from kernels_py._ops.matmul import awq_gemv as _gemv

__all__ = ["dequantize_weights_cuda", "gemm_forward_cuda", "gemmv2_forward_cuda", "gemv_forward_cuda"]


def gemm_forward_cuda(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, split_k_iters: int, /
) -> torch.Tensor:
    """x [M, K] @ W [K, N] in x's dtype, on any device. `split_k_iters` is ignored."""
    return _gemm(x, qweight, scales, qzeros)


def dequantize_weights_cuda(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    split_k_iters: int,
    thx: int,
    thy: int,
    dbg: bool,
    /,
) -> torch.Tensor:
    """W [K, N] in the scales' dtype, on any device. The last four arguments are ignored.

    With a leading axis of E experts the result is [E, K, N], but [K, N] when E is 1.
    """
    dense = _dequantize(qweight, scales, qzeros)
    return dense.squeeze(0) if dense.dim() == 3 else dense


def gemv_forward_cuda(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int, /
) -> torch.Tensor:
    """x [M, K] @ W [K, N] on the GEMV layout, for any M."""
    return _gemv(x, qweight, scales, qzeros, group_size)


def gemmv2_forward_cuda(
    x: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    group_size: int,
    split_k_iters: int,
    /,
) -> torch.Tensor:
    """The same as `gemv_forward_cuda`, layout included. `split_k_iters` is ignored."""
    return _gemv(x, qweight, scales, qzeros, group_size)
