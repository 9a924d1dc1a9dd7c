"""4-bit matmuls on the AWQ GEMM and GEMV layouts, and the small layers around them (docs/reference/api.md).

Arguments are positional, and tensors may be on any device. A matmul has the dtype of x, which is float16 with
float16 scales, or bfloat16 with float16 or bfloat16 scales. docs/reference/format.md defines the layouts.

The norm, the rotary embedding and the activation write into their arguments. The floating-point tensors of
one call are all float16, all bfloat16 or all float32, and the arithmetic is fp32, rounded once. On CUDA they
work through a copy if a tensor's last axis is strided, if its leading axes have no common stride, or if an
input lies within an output's span. The norm in place needs no copy.

In an MoE, each of T tokens goes to k of E experts. A slot is one such choice, numbered t * k + j, and there
are S = T * k of them.
"""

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
    """Returns x [M, K] @ W [K, N] on the GEMM layout. `split_k_iters` is ignored."""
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
    """Returns the GEMM layout's W [K, N] in the scales' dtype: the exact product, rounded once.

    With a leading axis of E experts the result is [E, K, N], but [K, N] when E is 1. The last four arguments
    are ignored.
    """
    dense = _dequantize(qweight, scales, qzeros)
    return dense.squeeze(0) if dense.dim() == 3 else dense


def gemv_forward_cuda(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int, /
) -> torch.Tensor:
    """Returns x [M, K] @ W [K, N] on the GEMV layout, for any M. `group_size` divides K, and is never -1."""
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
    """RMSNorm, despite its name: out = x * rsqrt(mean(x^2) + eps) * weight, with the mean over the last axis.

    x and `out` are [..., C], and `weight` is [C]. float16 results saturate at +-64512, and NaN stays NaN.
    """
    _rms_norm(x, weight, eps, out)


def rotary_embedding_neox(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    /,
) -> None:
    """Rotates every head of `query` and `key` in place.

    - `positions` is int64 of any shape, with an element for each of T tokens.
    - `query` and `key` have leading axes that multiply to T, and then [H, head_size] or [H * head_size]. They
      may differ in H and may be slices of one projection, but must share no element.
    - `cos_sin_cache` is [P, R]: for each position, R/2 cosines and then R/2 sines. R is even and at most
      `head_size`.

    For i < R/2, the pair (a, b) of elements i and i + R/2 becomes (a * cos - b * sin, b * cos + a * sin).
    Elements from R on are left alone. A position outside 0..P-1 raises on the CPU. On a GPU, where that would
    need a sync, its token's rotated elements become NaN.
    """
    _rotary_neox(positions, query, key, head_size, cos_sin_cache)


def silu_and_mul(out: torch.Tensor, x: torch.Tensor, /) -> None:
    """Writes silu(x[..., :d]) * x[..., d:] to out [..., d], for x [..., 2d]. The output comes first."""
    _silu_and_mul(x, out)


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    /,
) -> None:
    """Chooses each token's k best experts from the float32 logits `gating_output` [T, E], with k <= E.

    It fills the first three arguments, which are [T, k]:

    - `topk_weights`, float32, gets the chosen experts' shares of a softmax over all E, not renormalized. They
      are NaN if the row has NaN or +inf, or is all -inf.
    - `topk_ids`, int32, gets the experts by falling logit. Ties go to the lower expert, and NaN comes first.
      A row's ids are always distinct and in range.
    - `token_expert_indices`, int32, gets j * T + t at [t, j].
    """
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
    """Sorts the S slots of `topk_ids` into blocks of `block_size` positions, each for one expert.

    `topk_ids` is int32 or int64 of any shape, and `num_experts` (E) is 1 to 4096. A slot whose id is outside
    0..E-1 gets no position. No routing needs more than B blocks:

        B = min(S, (S + E * (block_size - 1)) // block_size)

    It fills the last three arguments, which are 1-D int32:

    - `sorted_token_ids`, at least B * block_size long, gets each expert's slots in ascending order, from the
      start of a new block. An expert without slots has no block.
    - `expert_ids`, at least B long, gets each block's expert.
    - `num_tokens_post_pad`, of length 1, gets the number of blocks used, times `block_size`.

    Padding and unused tails are not written. Fill `sorted_token_ids` with S before each call, so that padding
    names no slot.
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
    """Returns each slot's row of x times its expert's W, as [T, k, N]. `split_k_iters` is ignored.

    - x is [T, 1, K], shared by a token's experts, or [T, k, K], with a row for each slot.
    - `qweight`, `scales` and `qzeros` are in the GEMM layout, with a leading axis of E. The values of an
      expert without slots do not matter.
    - `topk_weights` is float32 [T, k]. With `mul_weights`, each multiplies its slot's fp32 accumulators
      before they are rounded.
    - The three routing tensors come from `moe_alig_block_size`, with a `block_size` of 16.

    No routing causes an access out of bounds. A position is ignored if it lies at or past the count, the end
    of either tensor or 16 * B (see `moe_alig_block_size`), or if its slot or its block's expert is out of
    range. A slot that no remaining position names gets zeros. One that is named twice gets an unspecified mix
    of its experts' results, which may differ between calls.

    Off CUDA the routing is read on the host, to skip the experts without slots.
    """
    routing = sorted_token_ids, expert_ids, num_tokens_post_padded
    return _grouped_gemm(x, qweight, scales, qzeros, topk_weights, *routing, mul_weights)
