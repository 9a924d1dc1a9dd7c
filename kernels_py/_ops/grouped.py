"""The grouped GEMM of an MoE layer: each slot's row times its own expert's packed matrix."""

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_scales_for,
    expect_size,
    reject,
)
from kernels_py._formats import awq_gemm as gemm
from kernels_py._formats import reference
from kernels_py._ops.define import define
from kernels_py._ops.routing import expect_count, expect_indices, most_blocks
from kernels_py._runtime.native import extensions

BLOCK_SIZE = 16
_NO_EXPERT = -1


def _output(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_weights: bool,
) -> Tensor:
    expect_on_device_of(
        "qweight",
        qweight,
        x=x,
        topk_weights=topk_weights,
        sorted_token_ids=sorted_token_ids,
        expert_ids=expert_ids,
        num_tokens_post_padded=num_tokens_post_padded,
    )
    if qweight.dim() != 3 or qweight.shape[0] == 0 or qweight.shape[1] == 0:
        reject("qweight", "shape [E, K, N/8] with E > 0 and K > 0", list(qweight.shape))
    gemm.check(qweight, scales, qzeros, allow_experts=True)
    expect_dtype("x", x, FLOAT_DTYPES)
    expect_scales_for(x, "scales", scales.dtype)
    expect_dtype("topk_weights", topk_weights, [torch.float32])
    if topk_weights.dim() != 2:
        reject("topk_weights", "shape [T, k]", list(topk_weights.shape))
    (tokens, top), k = topk_weights.shape, qweight.shape[1]
    if list(x.shape) not in ([tokens, 1, k], [tokens, top, k]):
        reject("x", f"shape [{tokens}, 1, {k}] or [{tokens}, {top}, {k}]", list(x.shape))
    expect_indices("sorted_token_ids", sorted_token_ids)
    expect_indices("expert_ids", expert_ids)
    expect_count("num_tokens_post_padded", num_tokens_post_padded)
    expect_size("T * k", tokens * top, Limit.WIDTH)
    return x.new_empty(tokens, top, scales.shape[2])


def _expert_of_each_slot(
    slots: int, experts: int, sorted_token_ids: Tensor, expert_ids: Tensor, count: Tensor
) -> Tensor:
    blocks = expert_ids[: most_blocks(slots, experts, BLOCK_SIZE)]
    named = sorted_token_ids[: BLOCK_SIZE * len(blocks)].long()
    positions = torch.arange(len(named), device=named.device)
    owners = blocks[positions // BLOCK_SIZE]
    is_valid = (positions < count) & (named >= 0) & (named < slots) & (owners >= 0) & (owners < experts)
    return owners.new_full([slots + 1], _NO_EXPERT).scatter_(0, named.where(is_valid, slots), owners)[:slots]


@torch.no_grad()
def _fill(
    y: Tensor,
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    count: Tensor,
    mul_weights: bool,
) -> Tensor:
    owners = _expert_of_each_slot(topk_weights.numel(), len(qweight), sorted_token_ids, expert_ids, count)
    owners, rows = owners.view(topk_weights.shape), x.expand(-1, y.shape[1], -1)
    y.zero_()
    # This waits for the routing, which costs far less than expanding the experts that have no slots.
    for expert in owners[owners != _NO_EXPERT].unique().tolist():
        slots = (owners == expert).nonzero(as_tuple=True)
        accumulator = y.new_empty(len(slots[0]), y.shape[2], dtype=torch.float32)
        reference.matmul(
            accumulator, rows[slots], gemm.slabs(qweight[expert], scales[expert], qzeros[expert])
        )
        y[slots] = (accumulator * topk_weights[slots].unsqueeze(1) if mul_weights else accumulator).to(
            y.dtype
        )
    return y


awq_grouped_gemm = define(
    "awq_grouped_gemm(Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, Tensor topk_weights, "
    "Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_padded, bool mul_weights) -> Tensor",
    extensions["_awq_ext"],
    _output,
    _fill,
)
