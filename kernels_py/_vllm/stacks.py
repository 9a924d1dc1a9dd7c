"""Repacks a matrix of each expert for the grouped GEMM."""

from torch import Tensor

from kernels_py._formats.layout import Tensors
from kernels_py._formats.stackable import fit_of
from kernels_py._formats.stacks import as_a_stack, blank_stack, interleave_halves, overwrite, part_of, passes
from kernels_py._formats.weights import Weights
from kernels_py._vllm.matrix import Matrix


def stacked(matrix: Matrix, tensors: Tensors, orders: Tensor | None, bias: Tensor | None) -> list[Weights]:
    """One, with a gate's columns and its factors' in turn; or one for each part that has its own order."""
    experts, stacks = len(tensors[matrix.format.codes]), list[Weights]()
    runs = list(passes(experts, matrix.rows * sum(matrix.widths)))
    if orders is not None or matrix.format.repacks:
        runs = [slice(expert, expert + 1) for expert in range(experts)]
    axes = {name: matrix.slots[name].n_axis or 0 for name in tensors}
    for run in runs:
        side_by_side = {
            name: tensors[name][run].movedim(0, axis).flatten(axis, axis + 1) for name, axis in axes.items()
        }
        for number, part in enumerate(
            matrix.read(side_by_side, None if orders is None else orders[run.start])
        ):
            fit = fit_of(part)
            if fit is None or (fit.depth, fit.kind.group_size) != (part.k, part.group_size):
                raise ValueError("an expert's g_idx gives groups of uneven sizes")
            own = as_a_stack(fit.apply(part, part.k, orders is not None), run.stop - run.start)
            if run.start == 0:
                stacks.append(blank_stack(experts, own))
            overwrite(part_of(stacks[number], run), own)
    if bias is not None:
        biases = bias.chunk(len(stacks), 1)
        stacks = [stack.with_tensor("bias", own.clone()) for stack, own in zip(stacks, biases, strict=True)]
    if len(stacks) < len(matrix.widths):
        interleave_halves(stacks[0])
    return stacks
