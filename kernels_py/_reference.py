"""The ops in plain PyTorch, for every device but CUDA. Arguments have been checked."""

from collections.abc import Iterator

import torch

from kernels_py._awq_gemm import unpack_words

# Weights expanded at a time: bounds the extra memory, and keeps the passes over them in cache.
SLAB_WEIGHTS = 1 << 20


def _slabs(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Runs of columns of W in float32, which holds them exactly."""
    rows = max(1, qweight.shape[:-1].numel())
    step = max(16, SLAB_WEIGHTS // (8 * rows))
    for start in range(0, qweight.shape[-1], step):
        words, columns = slice(start, start + step), slice(8 * start, 8 * (start + step))
        codes = unpack_words(qweight[..., words]).unflatten(-2, (scales.shape[-2], -1))
        codes -= unpack_words(qzeros[..., words]).unsqueeze(-2)
        yield columns, codes.float().mul_(scales[..., None, columns].float()).flatten(-3, -2)


@torch.no_grad()
def awq_dequantize(
    dense: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> torch.Tensor:
    for columns, weights in _slabs(qweight, scales, qzeros):
        dense[..., columns] = weights
    return dense


@torch.no_grad()
def awq_gemm(
    y: torch.Tensor, x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> torch.Tensor:
    wide = x.float().contiguous()
    with torch.autocast(x.device.type, enabled=False):  # it would round the weights to 16 bits
        for columns, weights in _slabs(qweight, scales, qzeros):
            y[:, columns] = wide @ weights
    return y
