"""The grouped GEMM of an MoE layer: each slot's row times its own expert's packed matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
from kernels_py._formats.fusion import Fusion
from kernels_py._ops import cpu_matmul
from kernels_py._ops.define import define
from kernels_py._ops.matmul import gemm_matrix
from kernels_py._ops.routing import expect_count, expect_indices, most_blocks
from kernels_py._runtime.native import extensions

BLOCK_SIZE = 16
SCHEMA = (
    "Tensor topk_weights, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_padded, "
    "bool mul_weights, int gate=0"
)
_NO_EXPERT = -1


class Slots(NamedTuple):
    """The arguments that follow the weights, in every layout's op."""

    topk_weights: Tensor
    sorted_token_ids: Tensor
    expert_ids: Tensor
    num_tokens_post_padded: Tensor
    mul_weights: bool
    gate: int = 0  # as in Fusion

    def expect_on_device_of(self, x: Tensor, qweight: Tensor) -> None:
        expect_on_device_of("qweight", qweight, x=x, **dict(zip(self._fields, self[:4], strict=False)))

    def output(self, x: Tensor, k: int, n: int) -> Tensor:
        expect_dtype("topk_weights", self.topk_weights, [torch.float32])
        if self.topk_weights.dim() != 2:
            reject("topk_weights", "shape [T, k]", list(self.topk_weights.shape))
        tokens, top = self.topk_weights.shape
        if list(x.shape) not in ([tokens, 1, k], [tokens, top, k]):
            reject("x", f"shape [{tokens}, 1, {k}] or [{tokens}, {top}, {k}]", list(x.shape))
        expect_indices("sorted_token_ids", self.sorted_token_ids)
        expect_indices("expert_ids", self.expert_ids)
        expect_count("num_tokens_post_padded", self.num_tokens_post_padded)
        expect_size("T * k", tokens * top, Limit.WIDTH)
        width = Fusion(gate=self.gate).check(x, n)
        if self.gate and self.mul_weights:
            reject("mul_weights", "False, with a gate", "True")
        return x.new_empty(tokens, top, width)

    @torch.no_grad()
    def fill(
        self, y: Tensor, x: Tensor, experts: int, matrix_of: Callable[[int], cpu_matmul.Matrix]
    ) -> Tensor:
        owners, rows = self._owners(experts), x.expand(-1, y.shape[1], -1)
        y.zero_()
        # This waits for the routing, which costs far less than multiplying by the experts that have no slots.
        for expert in owners[owners != _NO_EXPERT].unique().tolist():
            slots = (owners == expert).nonzero(as_tuple=True)
            total = y.new_empty(len(slots[0]), y.shape[2], dtype=torch.float32)
            cpu_matmul.matmul(total, rows[slots], matrix_of(expert), None, Fusion(gate=self.gate))
            y[slots] = (total * self.topk_weights[slots].unsqueeze(1) if self.mul_weights else total).to(
                y.dtype
            )
        return y

    def _owners(self, experts: int) -> Tensor:
        """Each slot's expert."""
        slots = self.topk_weights.numel()
        blocks = self.expert_ids[: most_blocks(slots, experts, BLOCK_SIZE)]
        named = self.sorted_token_ids[: BLOCK_SIZE * len(blocks)].long()
        positions = torch.arange(len(named), device=named.device)
        owners = blocks[positions // BLOCK_SIZE]
        is_valid = (positions < self.num_tokens_post_padded) & (named >= 0) & (named < slots)
        is_valid &= (owners >= 0) & (owners < experts)
        scattered = owners.new_full([slots + 1], _NO_EXPERT).scatter_(0, named.where(is_valid, slots), owners)
        return scattered[:slots].view(self.topk_weights.shape)


def _output(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, *slots: Any) -> Tensor:
    Slots(*slots).expect_on_device_of(x, qweight)
    if qweight.dim() != 3 or qweight.shape[0] == 0 or qweight.shape[1] == 0:
        reject("qweight", "shape [E, K, N/8] with E > 0 and K > 0", list(qweight.shape))
    gemm.check(qweight, scales, qzeros, allow_experts=True)
    expect_dtype("x", x, FLOAT_DTYPES)
    expect_scales_for(x, "scales", scales.dtype)
    return Slots(*slots).output(x, qweight.shape[1], scales.shape[2])


def _fill(y: Tensor, x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, *slots: Any) -> Tensor:
    return Slots(*slots).fill(y, x, len(qweight), lambda e: gemm_matrix(qweight[e], scales[e], qzeros[e]))


awq_grouped_gemm = define(
    f"awq_grouped_gemm(Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, {SCHEMA}) -> Tensor",
    extensions["_awq_ext"],
    _output,
    _fill,
)
