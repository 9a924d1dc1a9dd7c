"""Repacks a matrix of each expert for the grouped GEMM."""

import torch
from torch import Tensor

from kernels_py._formats.layout import Tensors
from kernels_py._formats.weights import Weights, in_layout
from kernels_py._ops.matrices import GptqMatrix
from kernels_py._vllm.matrix import Matrix

_WEIGHTS_PER_PASS = 1 << 26  # repacked at once, which takes several bytes for each


def stacked(matrix: Matrix, tensors: Tensors, orders: Tensor | None) -> list[Tensors]:
    """The grouped GEMM's operands: once, or once for each part that has an act-order of its own."""
    experts, stacks = len(tensors[matrix.format.codes]), list[Tensors]()
    step = max(1, _WEIGHTS_PER_PASS // (matrix.rows * sum(matrix.widths))) if orders is None else 1
    for start in range(0, experts, step):
        run, axes = slice(start, start + step), {name: matrix.slots[name].n_axis or 0 for name in tensors}
        side_by_side = {
            name: tensors[name][run].movedim(0, axis).flatten(axis, axis + 1) for name, axis in axes.items()
        }
        for number, part in enumerate(matrix.read(side_by_side, None if orders is None else orders[start])):
            packed = in_layout(part, "gemm").tensors if orders is None else _sorted(part)
            count = min(step, experts - start)
            own = {name: t.unflatten(-1, (count, -1)).movedim(-2, 0) for name, t in packed.items()}
            if start == 0:
                stacks.append({name: t.new_empty(experts, *t.shape[1:]) for name, t in own.items()})
            for name, tensor in own.items():
                stacks[number][name][run] = tensor
    return stacks


def _sorted(weights: Weights) -> Tensors:
    """With its groups in order, and the `sources` of its rows."""
    matrix = GptqMatrix(**weights.tensors)  # type: ignore[arg-type]
    if matrix.has_uneven_groups or matrix.group_size != weights.group_size:
        raise ValueError("an expert's g_idx gives groups of uneven sizes")
    in_order = {"qweight": matrix.qweight, "scales": matrix.scales, "qzeros": matrix.qzeros}
    sources = (
        torch.arange(weights.k, device=matrix.device) if matrix.sources is None else matrix.sources.long()
    )
    return in_layout(weights._replace(tensors=in_order), "gemm").tensors | {"sources": sources}
