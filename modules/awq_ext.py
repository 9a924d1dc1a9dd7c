"""4-bit matmul and dequantization on the AWQ GEMM layout (docs/api.md)."""

import torch

from kernels_py._ops import awq_dequantize as _dequantize
from kernels_py._ops import awq_gemm as _gemm

__all__ = ["dequantize_weights_cuda", "gemm_forward_cuda"]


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
