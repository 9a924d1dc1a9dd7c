"""A shape at which a public report found 4 bits slower than 16."""

import functools

import pytest
import torch

import awq_ext
from kernels_py._runtime.plans import Problem
from kernels_py._tools.harness import timing
from support import ERROR_LIMITS, FP16, Layer, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
K, N = 5120, 13824


def time_us(matmul, weights):
    count = timing.copies_past_l2(sum(tensor.nbytes for tensor in weights))
    copies = [[tensor.clone() for tensor in weights] for _ in range(count)]
    return timing.device_us([functools.partial(matmul, *copy) for copy in copies])


@pytest.mark.parametrize("m", [32, 256])
def test_a_batch_is_no_slower_than_in_dense_fp16(m):
    """AutoAWQ 106."""
    if obstacle := Problem(torch.device("cuda"), m, K, N, 128).obstacles()["wgmma"]:
        pytest.skip(f"measured on Hopper's wgmma loop only, and {obstacle}")
    layer = Layer(K, N, 128, "cuda")
    x = layer.normal(m)
    assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[FP16]
    quantized_us = time_us(lambda *packed: awq_ext.gemm_forward_cuda(x, *packed, 8), layer.packed)
    dense_us = time_us(functools.partial(torch.nn.functional.linear, x), [layer.dense.half().T.contiguous()])
    assert quantized_us <= dense_us
