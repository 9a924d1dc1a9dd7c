"""Chooses each token's experts, sorts the choices (slots) into blocks, and adds up their results."""

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_same_device,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions

MAX_EXPERTS = 4096


def most_blocks(slots: int, experts: int, block_size: int) -> int:
    """No routing needs more: every block holds a slot, and only an expert's last block has padding."""
    return min(slots, (slots + experts * (block_size - 1)) // block_size)


def sort_slots(chosen: Tensor, experts: int, block_size: int) -> list[Tensor]:
    """`moe_align`'s three outputs, in one launch."""
    blocks = most_blocks(chosen.numel(), experts, block_size)
    routing = [chosen.new_empty(size, dtype=torch.int32) for size in (block_size * blocks, blocks, 1)]
    moe_align(chosen, experts, block_size, *routing, True)
    return routing


def expect_indices(name: str, tensor: Tensor, least: int = 0) -> None:
    expect_dtype(name, tensor, [torch.int32])
    if tensor.dim() != 1:
        reject(name, "one axis", f"shape {list(tensor.shape)}")
    if tensor.shape[0] < least:
        reject(name, f"at least {least} elements", tensor.shape[0])


def expect_count(name: str, tensor: Tensor) -> None:
    expect_tensor(name, tensor, torch.int32, [1])


def _check_topk(
    gating_output: Tensor, topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor
) -> None:
    indices = {"topk_ids": topk_ids, "token_expert_indices": token_expert_indices}
    expect_on_device_of("gating_output", gating_output, topk_weights=topk_weights, **indices)
    expect_dtype("gating_output", gating_output, [torch.float32])
    if gating_output.dim() != 2:
        reject("gating_output", "shape [T, E]", list(gating_output.shape))
    tokens, experts = gating_output.shape
    expect_dtype("topk_weights", topk_weights, [torch.float32])
    if topk_weights.dim() != 2 or topk_weights.shape[0] != tokens or topk_weights.shape[1] > experts:
        reject("topk_weights", f"shape [{tokens}, k] with k at most {experts}", list(topk_weights.shape))
    for name, tensor in indices.items():
        expect_tensor(name, tensor, torch.int32, topk_weights.shape)
    expect_size("T * k", topk_weights.numel(), Limit.WIDTH)
    expect_size("k * E", topk_weights.shape[1] * experts, Limit.WIDTH)


@torch.no_grad()
def _fill_topk(
    _: None, gating_output: Tensor, topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor
) -> None:
    tokens, k = topk_weights.shape
    # The logits decide, since weights that underflow would tie.
    best = gating_output.argsort(dim=1, descending=True, stable=True)[:, :k]
    topk_weights.copy_(gating_output.softmax(1).gather(1, best))
    topk_ids.copy_(best)
    token_expert_indices.copy_(torch.arange(k * tokens, device=best.device).view(k, tokens).T)


def _check_align(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    _writes_padding: bool = False,
) -> None:
    expect_on_device_of(
        "topk_ids",
        topk_ids,
        sorted_token_ids=sorted_token_ids,
        expert_ids=expert_ids,
        num_tokens_post_pad=num_tokens_post_pad,
    )
    expect_dtype("topk_ids", topk_ids, [torch.int32, torch.int64])
    if not 1 <= num_experts <= MAX_EXPERTS:
        reject("num_experts", f"1 to {MAX_EXPERTS}", num_experts)
    if block_size < 1:
        reject("block_size", "1 or more", block_size)
    expect_size("T * k", topk_ids.numel(), Limit.WIDTH)
    expect_size("block_size", block_size, Limit.WIDTH)
    blocks = most_blocks(topk_ids.numel(), num_experts, block_size)
    expect_size("padded slots", block_size * blocks, Limit.ROWS)
    expect_indices("sorted_token_ids", sorted_token_ids, block_size * blocks)
    expect_indices("expert_ids", expert_ids, blocks)
    expect_count("num_tokens_post_pad", num_tokens_post_pad)


def _write_where(out: Tensor, places: Tensor, values: Tensor, is_wanted: Tensor) -> None:
    """Unwanted values go to a spare element, because a mask's length would have to reach the host."""
    spared = torch.nn.functional.pad(out, (0, 1))
    out.copy_(spared.scatter_(0, places.where(is_wanted, len(out)), values.int())[:-1])


def _fill_align(
    _: None,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    writes_padding: bool = False,
) -> None:
    ids = topk_ids.flatten().long()
    # Slots without an expert gather under one more, which gets no blocks.
    experts, slots = ids.where((ids >= 0) & (ids < num_experts), num_experts).sort(stable=True)
    counts = ids.new_zeros(num_experts + 1).scatter_add_(0, experts, torch.ones_like(experts))
    padding = -counts % block_size
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[experts]
    has_expert, count = experts < num_experts, (counts + padding)[:-1].sum()
    if writes_padding:
        in_use = torch.arange(len(sorted_token_ids), device=ids.device) < count
        sorted_token_ids.masked_fill_(in_use, len(ids))
    _write_where(sorted_token_ids, places, slots, has_expert)
    _write_where(expert_ids, places // block_size, experts, has_expert)
    num_tokens_post_pad.copy_(count)


def _sum_output(slots: Tensor, shares: Tensor, normalizes: bool, residual: Tensor | None) -> Tensor:
    expect_on_device_of("slots", slots, shares=shares)
    expect_dtype("slots", slots, FLOAT_DTYPES)
    if slots.dim() != 3:
        reject("slots", "shape [T, k, N]", list(slots.shape))
    for name, size in zip("TkN", slots.shape, strict=True):
        expect_size(name, size, Limit.WIDTH)
    tokens, top, width = slots.shape
    expect_tensor("shares", shares, torch.float32, [tokens, top])
    if residual is not None:
        expect_same_device("residual", residual, "slots", slots)
        expect_tensor("residual", residual, slots.dtype, [tokens, width])
    return slots.new_empty(tokens, width)


@torch.no_grad()
def _fill_sum(
    out: Tensor, slots: Tensor, shares: Tensor, normalizes: bool, residual: Tensor | None
) -> Tensor:
    total = (slots.contiguous() * shares.contiguous()[:, :, None]).sum(1)
    total = total / shares.contiguous().sum(1, keepdim=True) if normalizes else total
    return out.copy_(total if residual is None else total + residual)


sum_slots = define(
    "sum_slots(Tensor slots, Tensor shares, bool normalizes, Tensor? residual) -> Tensor",
    extensions["_awq_ext"],
    _sum_output,
    _fill_sum,
)
topk_softmax = define(
    "topk_softmax(Tensor gating_output, Tensor(a!) topk_weights, Tensor(b!) topk_ids, "
    "Tensor(c!) token_expert_indices) -> ()",
    extensions["_awq_ext"],
    _check_topk,
    _fill_topk,
)
moe_align = define(
    "moe_align(Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, "
    "Tensor(b!) expert_ids, Tensor(c!) num_tokens_post_pad, bool writes_padding=False) -> ()",
    extensions["_awq_ext"],
    _check_align,
    _fill_align,
)
