"""Repacks a matrix of each expert for the grouped GEMM."""

import torch
from torch import Tensor

from kernels_py._formats.layout import Tensors
from kernels_py._formats.registry import TILED_LAYOUTS
from kernels_py._formats.weights import Weights, in_layout
from kernels_py._ops.matrices import GptqMatrix
from kernels_py._vllm.matrix import Matrix

_WEIGHTS_PER_PASS = 1 << 26  # repacked at once, which takes several bytes for each


def stacked(matrix: Matrix, tensors: Tensors, orders: Tensor | None) -> list[Weights]:
    """With a leading axis of experts: once, or once for each part that has an act-order of its own."""
    experts, stacks = len(tensors[matrix.format.codes]), list[Weights]()
    goes_one_by_one = orders is not None or matrix.format.repacks
    step = 1 if goes_one_by_one else max(1, _WEIGHTS_PER_PASS // (matrix.rows * sum(matrix.widths)))
    for start in range(0, experts, step):
        run, axes = slice(start, start + step), {name: matrix.slots[name].n_axis or 0 for name in tensors}
        side_by_side = {
            name: tensors[name][run].movedim(0, axis).flatten(axis, axis + 1) for name, axis in axes.items()
        }
        for number, part in enumerate(matrix.read(side_by_side, None if orders is None else orders[start])):
            packed, count = _for_the_grouped_gemm(part, orders is not None), min(step, experts - start)
            own = {name: t.unflatten(-1, (count, -1)).movedim(-2, 0) for name, t in packed.tensors.items()}
            if start == 0:
                blanks = {name: t.new_empty(experts, *t.shape[1:]) for name, t in own.items()}
                stacks.append(packed._replace(n=packed.n // count, tensors=blanks))
            for name, tensor in own.items():
                stacks[number].tensors[name][run] = tensor
    return stacks


def _for_the_grouped_gemm(weights: Weights, has_order: bool) -> Weights:
    """With its groups in order, and the `sources` of its rows if it `has_order`."""
    held, sources = dict(weights.tensors), None
    if weights.layout in TILED_LAYOUTS:
        sources = order if len(order := held.pop("order")) else None
    elif has_order:
        matrix = GptqMatrix(**held)  # type: ignore[arg-type]
        if matrix.has_uneven_groups or matrix.group_size != weights.group_size:
            raise ValueError("an expert's g_idx gives groups of uneven sizes")
        held = {"qweight": matrix.qweight, "scales": matrix.scales, "qzeros": matrix.qzeros}
        sources = matrix.sources
    weights = weights._replace(tensors=held)
    weights = weights if weights.layout in TILED_LAYOUTS else in_layout(weights, "gemm")
    if not has_order:
        return weights
    in_order = torch.arange(weights.k, device=held["qweight"].device)
    return weights.with_tensor("sources", in_order if sources is None else sources.long())
