"""4-bit matmuls on the AWQ GEMM and GEMV layouts, and the small layers around them (docs/api.md)."""

import torch

from kernels_py._ops.activation import silu_and_mul as _silu_and_mul
from kernels_py._ops.grouped import awq_grouped_gemm as _grouped_gemm
from kernels_py._ops.matmul import awq_dequantize as _dequantize
from kernels_py._ops.matmul import awq_gemm as _gemm
from kernels_py._ops.matmul import awq_gemv as _gemv
from kernels_py._ops.norm import rms_norm as _rms_norm
from kernels_py._ops.rotary import rotary_neox as _rotary_neox
from kernels_py._ops.routing import moe_align as _moe_align
from kernels_py._ops.routing import topk_softmax as _topk_softmax

__all__ = [
    "dequantize_weights_cuda",
    "gemm_forward_cuda",
    "gemmv2_forward_cuda",
    "gemv_forward_cuda",
    "grouped_gemm_forward",
    "layernorm_forward_cuda",
    "moe_alig_block_size",
    "rotary_embedding_neox",
    "silu_and_mul",
    "topk_softmax",
]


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


def layernorm_forward_cuda(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, eps: float, /) -> None:
    """RMSNorm over the last axis, into `out`. float16 results saturate at +-64512."""
    _rms_norm(x, weight, eps, out)


def rotary_embedding_neox(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    /,
) -> None:
    """Rotates `query` and `key` in place. A position past the table raises, or on a GPU gives NaN."""
    _rotary_neox(positions, query, key, head_size, cos_sin_cache)


def silu_and_mul(out: torch.Tensor, x: torch.Tensor, /) -> None:
    """out [..., d] = silu(x[..., :d]) * x[..., d:]."""
    _silu_and_mul(x, out)


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    /,
) -> None:
    """Fills the first three, each [T, k], with every token's best experts. Weights are not renormalized."""
    _topk_softmax(gating_output, topk_weights, topk_ids, token_expert_indices)


def moe_alig_block_size(
    topk_ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: torch.Tensor,
    expert_ids: torch.Tensor,
    num_tokens_post_pad: torch.Tensor,
    /,
) -> None:
    """Sorts the flat indices of `topk_ids` into blocks that each belong to one expert.

    Padding is not written: fill `sorted_token_ids` with `topk_ids.numel()` first.
    """
    _moe_align(topk_ids, num_experts, block_size, sorted_token_ids, expert_ids, num_tokens_post_pad)


def grouped_gemm_forward(
    x: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    topk_weights: torch.Tensor,
    sorted_token_ids: torch.Tensor,
    expert_ids: torch.Tensor,
    num_tokens_post_padded: torch.Tensor,
    mul_weights: bool,
    split_k_iters: int,
    /,
) -> torch.Tensor:
    """Each row of x [T, 1 or k, K] times its expert's W, as [T, k, N]. `split_k_iters` is ignored.

    The routing comes from `moe_alig_block_size` with a block size of 16.
    """
    routing = sorted_token_ids, expert_ids, num_tokens_post_padded
    return _grouped_gemm(x, qweight, scales, qzeros, topk_weights, *routing, mul_weights)
