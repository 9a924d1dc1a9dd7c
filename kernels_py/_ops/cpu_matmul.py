"""The matmul that every layout's op runs outside CUDA: a CPU's kernels where they can, or plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._formats import reference
from kernels_py._formats.activations import FP8_ALWAYS, SIXTEEN_BITS
from kernels_py._formats.common import Slabs
from kernels_py._formats.fusion import NO_FUSION, Fusion
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._runtime import cpu

_WIDEST_STRIP = 128
_ROWS_FOR_DENSE = 32  # with fewer, expanding the weights costs more than the faster instructions save
_SLAB_WEIGHTS = 1 << 20  # for each thread


class Matrix(NamedTuple):
    """Checked tensors. `slabs` is a generator, which costs nothing unless plain PyTorch reads it."""

    layout: str
    tensors: tuple[Tensor, Tensor, Tensor]  # as Matrix in awq_ext/cpu/kernels.h has them
    k: int
    n: int
    group_size: int
    slabs: Slabs


def matmul(
    y: Tensor,
    x: Tensor,
    matrix: Matrix,
    sources: Tensor | None = None,
    fusion: Fusion = NO_FUSION,
    activations: int = SIXTEEN_BITS,
) -> Tensor:
    """As `reference.matmul`."""
    if cpu.serves(x) and activations != FP8_ALWAYS:
        tensors = codes, scales, _ = [tensor.contiguous() for tensor in matrix.tensors]
        weights = (
            *(matrix.layout, cpu.widest(), *map(Tensor.data_ptr, tensors)),
            *(codes.shape[0], *scales.shape[:2], matrix.k, matrix.n, min(matrix.group_size, matrix.k)),
            scales.dtype == torch.bfloat16,
        )
        x, bias, residual = cpu.apart(x, y), cpu.apart(fusion.bias, y), cpu.apart(fusion.residual, y)
        if _suits_dense(y, matrix, fusion):
            is_done = _by_dense_slabs(y, reference.gathered(x, sources), matrix, weights, bias)
        else:
            order = None if sources is None else sources.contiguous()
            sizes = fusion.gate, *x.shape, 0 if order is None else order.data_ptr()
            is_done = cpu.call("multiply", (y, x, bias, residual), (*tensors, order), weights, *sizes)
        if is_done:
            return y
    return reference.matmul(y, x, matrix.slabs, sources, fusion, activations)


def _suits_dense(y: Tensor, matrix: Matrix, fusion: Fusion) -> bool:
    """torch rounds its sums, so a gate or a residual after it would round twice."""
    return (
        cpu.multiplies_bfloat16
        and y.shape[0] >= _ROWS_FOR_DENSE
        and y.dtype == torch.bfloat16
        and matrix.n >= _WIDEST_STRIP
        and matrix.layout in INT4_LAYOUTS
        and fusion.residual is None
        and not fusion.gate
    )


@torch.no_grad()
def _by_dense_slabs(y: Tensor, x: Tensor, matrix: Matrix, weights: object, bias: Tensor | None) -> bool:
    assert cpu.module
    x = x.contiguous()
    strips = min(matrix.n, torch.get_num_threads() * _SLAB_WEIGHTS // matrix.k) // _WIDEST_STRIP
    width = max(1, strips) * _WIDEST_STRIP
    slab = x.new_empty(matrix.k, width)
    with torch.autocast("cpu", enabled=False):
        for start in range(0, matrix.n, width):
            count = min(width, -((start - matrix.n) // _WIDEST_STRIP) * _WIDEST_STRIP)
            columns = slice(first := min(start, matrix.n - count), first + count)
            dense = slab.view(-1)[: matrix.k * count].view(matrix.k, count)
            if not cpu.module.expand(weights, first, count, dense.data_ptr()):
                return False
            y[:, columns] = x @ dense if bias is None else torch.addmm(bias[columns], x, dense)
    return True
