"""The samples' matmuls with FP8 activations, through their ops."""

from collections.abc import Sequence

import torch

from kernels_py._formats.fusion import NO_FUSION
from kernels_py._nn.activations import FP8_LAYOUTS
from kernels_py._ops import matmul, tiled
from kernels_py._ops.matrices import GptqMatrix
from kernels_py._tools.harness.samples import SAMPLES, Gemm, Gptq, Matmul, Sample

FP8_SAMPLES = {name: kind for name, kind in SAMPLES.items() if kind.layout.name in FP8_LAYOUTS}
# Of the norm, on Gaussian data. E4M3's step is at most an eighth of a value, and rounding errs evenly in it.
MOST_ERROR = 2**-3 / 12**0.5


def bind(sample: Sample, mode: int, *tensors: torch.Tensor) -> Matmul:
    """On copies of `sample.tensors`. `mode` is the ops' `activations`."""
    weights, options = sample.weights, (*NO_FUSION, mode)
    if isinstance(sample, Gemm):
        return lambda x: matmul.awq_gemm(x, *tensors, *options)
    if isinstance(sample, Gptq):
        return _bind_gptq(tensors, options)
    sizes = tiled.NUMBERS.index(sample.layout.name), weights.k, weights.group_size
    return lambda x: tiled.tiled_gemm(x, *tensors, *sizes, None, *options)


def _bind_gptq(tensors: Sequence[torch.Tensor], options: Sequence[object]) -> Matmul:
    qweight, qzeros, scales, g_idx = tensors
    w = GptqMatrix(qweight, scales, qzeros, g_idx)

    def multiply(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), w.n)
        matmul.gptq_gemm(x, w.qweight, w.scales, w.qzeros, w.group_size, w.sources, out, *options)
        return out

    return multiply
