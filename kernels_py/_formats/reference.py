"""Any layout's matmul in plain PyTorch, for what no kernel takes. Arguments have been checked."""

import torch
from torch import Tensor

from kernels_py._formats.activations import FP8_ALWAYS, SIXTEEN_BITS, quantize
from kernels_py._formats.common import Slabs
from kernels_py._formats.fusion import NO_FUSION, Fusion


@torch.no_grad()
def dequantize(dense: Tensor, slabs: Slabs, sources: Tensor | None = None) -> Tensor:
    rows = None if sources is None else positions(sources, dense.shape[0])
    for columns, weights in slabs:
        dense[..., columns] = weights if rows is None else weights[rows]
    return dense


@torch.no_grad()
def matmul(
    y: Tensor,
    x: Tensor,
    slabs: Slabs,
    sources: Tensor | None = None,
    fusion: Fusion = NO_FUSION,
    activations: int = SIXTEEN_BITS,
) -> Tensor:
    """Row j of the weights meets column `sources[j]` of x, or zero if there is no such column."""
    wide = x.float().contiguous()  # a copy, so y may be x
    wide, row_scales = quantize(wide) if activations == FP8_ALWAYS else (wide, None)  # never faster here
    wide = gathered(wide, sources)
    bias, residual = (None if each is None else each.float() for each in (fusion.bias, fusion.residual))
    fusion, pair = Fusion(bias, residual, fusion.gate), 2 if fusion.gate else 1  # copies too
    with torch.autocast(x.device.type, enabled=False):  # it would round the weights to 16 bits
        for columns, weights in slabs:
            sums = wide @ weights if row_scales is None else wide @ weights * row_scales
            y[:, columns.start // pair : columns.stop // pair] = fusion.apply(sums, columns)
    return y


def gathered(x: Tensor, sources: Tensor | None) -> Tensor:
    if sources is None:
        return x
    return torch.nn.functional.pad(x, (0, 1)).index_select(1, _or_past_the_end(sources, x.shape[1]))


def positions(sources: Tensor, k: int) -> Tensor:
    """The inverse of `sources`: for each of the K columns of x, the row of the weights that it meets."""
    rows = torch.arange(len(sources), device=sources.device)
    return rows.new_zeros(k + 1).scatter_(0, _or_past_the_end(sources, k), rows)[:k]


def _or_past_the_end(sources: Tensor, k: int) -> Tensor:
    return torch.where((sources >= 0) & (sources < k), sources, k).long()
