"""An MoE's experts as grouped GEMMs on stacks of their matrices. Nothing here waits for the GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernels_py._formats.weights import Weights
from kernels_py._ops.grouped import BLOCK_SIZE, awq_grouped_gemm
from kernels_py._ops.routing import sort_slots
from kernels_py._ops.tiled import NUMBERS, tiled_grouped_gemm


def through_experts(
    stacks: Sequence[Weights],
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate: int,
    activate: Callable[[Sequence[Tensor]], Tensor],
) -> Tensor:
    """Each slot's result [T, k, N], not yet weighted. A slot that names no expert gets zeros.

    The last stack follows `activate`, which takes the others' outputs. A lone one's epilogue stands in for
    that if `gate` is not 0.
    """
    *first, down = stacks
    experts = down.tensors["qweight"].shape[0]
    # Before the kernels, whose launches overlap only while nothing comes between them.
    has_tables = any("sources" in each.tensors or "bias" in each.tensors for each in stacks)
    places = chosen.clamp(0, experts - 1) if has_tables else chosen
    routing = sort_slots(chosen, experts, BLOCK_SIZE)

    def multiply(stack: Weights, rows: Tensor, gate: int = 0) -> Tensor:
        held = stack.tensors
        if "sources" in held:  # each expert has its rows in an order of its own
            rows = rows.expand(-1, chosen.shape[1], -1).gather(2, held["sources"][places])
        rows, slots = padded_for(stack, rows), (shares, *routing, False, gate)
        if stack.layout == "gemm":
            return awq_grouped_gemm(rows, held["qweight"], held["scales"], held["qzeros"], *slots)
        sizes = NUMBERS.index(stack.layout), stack.k, stack.group_size
        return tiled_grouped_gemm(
            rows, held["qweight"], held["scales"], held["column_scales"], *sizes, *slots
        )

    rows = x.unsqueeze(1)
    if gate and len(first) == 1 and "bias" not in first[0].tensors:
        inner = multiply(first[0], rows, gate)
    else:
        outputs = [multiply(stack, rows) for stack in first]
        for index, stack in enumerate(first):
            if "bias" in stack.tensors:
                outputs[index] = outputs[index] + stack.tensors["bias"][places]
        inner = activate(outputs)
    y = multiply(down, inner)
    if "bias" not in down.tensors:
        return y
    return torch.addcmul(y, down.tensors["bias"][places], (places == chosen).unsqueeze(2))


def padded_for(stack: Weights, rows: Tensor) -> Tensor:
    """A short last group has been filled up."""
    missing = stack.k - rows.shape[-1]
    return torch.nn.functional.pad(rows, (0, missing)) if missing else rows


def gate_and_factor(outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From two stacks, or from one that has their columns in turn."""
    if len(outputs) == 1:
        return outputs[0][..., 0::2], outputs[0][..., 1::2]
    return outputs[0], outputs[1]
