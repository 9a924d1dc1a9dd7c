"""Each layout's matmuls, and dequantization."""

import functools
import itertools
from collections.abc import Iterator

import torch

import awq_ext
from kernels_py._base.arguments import name_of
from kernels_py._runtime.plans import Problem
from kernels_py._tools.check.cases import DTYPES, Case, loops_of, on_loop
from kernels_py._tools.harness.samples import SAMPLES, Exl2, Gemm, Sample, Weights

# K, N and the group size. Prefill has to read the third one's group size from its scales.
LAYERS = ((576, 192, 64), (1024, 288, 128), (512, 32, 256), (160, 72, 32), (100, 64, 100), (96, 40, 16))
ROWS = (1, 13, 32, 50, 200)


class Exl2OfEveryWidth(Exl2):
    widths = Exl2.layout.widths


KINDS = SAMPLES | {"exl2": Exl2OfEveryWidth}


def cases(name: str, kind: type[Sample], device: torch.device) -> Iterator[Case]:
    """Small integers times powers of two make every sum exact, so results must match bit for bit."""
    for (k, n, group_size), (dtype, scale_dtype) in itertools.product(LAYERS, DTYPES):
        if kind.misfit(k, n, group_size):
            continue
        sample = kind(Weights(k, n, group_size, torch.device("cpu"), exact=True), scale_dtype)
        tensors = [tensor.to(device) for tensor in sample.tensors]
        layer = f"K = {k}, N = {n}, group size {group_size}, {name_of(scale_dtype)} scales"
        if kind is Gemm and dtype == scale_dtype:
            qweight, scales, qzeros = tensors
            dequantize = functools.partial(
                awq_ext.dequantize_weights_cuda, qweight, scales, qzeros, 0, 0, 0, False
            )
            yield Case("gemm, dequantize_weights_cuda", layer, dequantize, sample.dense.to(dtype))

        x = sample.weights.draw(7, max(ROWS), k).double() - 3
        expected, x = (x @ sample.dense.double()).to(dtype), x.to(device, dtype)
        loops = loops_of(kind.problem(Problem(device, 1, k, n, group_size, dtype, scale_dtype)))
        for function in kind.functions:
            matmul = sample.bind(function, *tensors)
            for loop, m in itertools.product(loops, ROWS):
                yield Case(
                    f"{name}, {function} ({loop or 'CPU'})",
                    f"{name_of(dtype)} x, M = {m}, {layer}",
                    functools.partial(on_loop, loop, matmul, x[-m:]),
                    expected[-m:],
                )
