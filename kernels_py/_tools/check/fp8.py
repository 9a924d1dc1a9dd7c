"""The matmuls with FP8 activations."""

import functools
import itertools
from collections.abc import Iterator

import torch

from kernels_py._base.arguments import name_of
from kernels_py._formats.activations import FP8_ALWAYS
from kernels_py._tools.check.cases import DTYPES, Case
from kernels_py._tools.harness import fp8
from kernels_py._tools.harness.samples import Weights

LAYERS = ((576, 96, 64), (1024, 288, 128))  # K, N and the group size
ROWS = (1, 200)
SPACING = 103  # between a row's values, so that float16 holds every sum


def cases(device: torch.device) -> Iterator[Case]:
    """A row that reaches 7 rounds to small integers, whose sums are exact. So results match bit for bit."""
    for (name, kind), (k, n, group_size), (dtype, scale_dtype) in itertools.product(
        fp8.FP8_SAMPLES.items(), LAYERS, DTYPES
    ):
        sample = kind(Weights(k, n, group_size, torch.device("cpu"), exact=True), scale_dtype)
        matmul = fp8.bind(sample, FP8_ALWAYS, *(tensor.to(device) for tensor in sample.tensors))
        is_used = (torch.arange(k) - torch.arange(max(ROWS))[:, None]) % SPACING == 0
        integers = (2 * sample.weights.draw(2, max(ROWS), k).double() - 1) * is_used
        integers[:, 0] = 7
        expected = (integers @ sample.dense.double()).to(dtype)
        x = integers.where(integers == 7, integers * (1 + 2**-6))  # 16 bits would keep the difference
        layer = f"K = {k}, N = {n}, group size {group_size}, {name_of(scale_dtype)} scales"
        for m in ROWS:
            call = functools.partial(matmul, x[-m:].to(device, dtype))
            yield Case(
                f"{name} with FP8 activations", f"{name_of(dtype)} x, M = {m}, {layer}", call, expected[-m:]
            )
