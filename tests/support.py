"""Cases and oracles. Expected values come from the unpacked integers, never from the code under test."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import awq_ext
from kernels_py import pack
from kernels_py._plans import Override, Problem, overriding

ROOT = Path(__file__).resolve().parents[1]
NO_GPU_REASON = "needs a CUDA GPU"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

FP16, BF16 = torch.float16, torch.bfloat16
DTYPES = {"fp16": (FP16, FP16), "bf16-fp16": (BF16, FP16), "bf16": (BF16, BF16)}  # x, scales
each_dtype = pytest.mark.parametrize("dtypes", DTYPES.values(), ids=DTYPES)

# The Ampere path has no clusters, so its K splits go through a workspace.
GPU_PATHS = {
    "wgmma": Override("wgmma"),
    "mma": Override("mma"),
    "mma-as-ampere": Override("mma", as_ampere=True),
    "simt": Override("simt"),
}


@dataclass(frozen=True)
class Route:
    """A device and, on a GPU, a forced main loop."""

    device: str
    override: Override

    @contextlib.contextmanager
    def taken_by(self, layer, dtype):
        with overriding(self.override):
            if self.override.loop and (obstacle := layer.problem(1, dtype).obstacles()[self.override.loop]):
                pytest.skip(f"not {self.override.loop}, because {obstacle}")
            yield


GPU_ROUTES = [pytest.param(Route("cuda", o), id=name, marks=pytest.mark.gpu) for name, o in GPU_PATHS.items()]
each_gpu_route = pytest.mark.parametrize("route", GPU_ROUTES)
each_route = pytest.mark.parametrize("route", [pytest.param(Route("cpu", Override()), id="cpu"), *GPU_ROUTES])


class Layer:
    """Random weights. With `exact`, scales are powers of two, so that products with `small_integers` sum
    without rounding in fp32 and any order of summation gives the same bits."""

    def __init__(self, k, n, group_size, device, scale_dtype=FP16, exact=False):
        self.k, self.n, self.group_size, self.device = k, n, group_size, torch.device(device)
        codes = torch.randint(16, (k, n), device=device)
        zeros = torch.randint(16, (k // group_size, n), device=device)
        if exact:
            scales = 1 / (16 << torch.randint(4, zeros.shape, device=device))
        else:
            scales = torch.empty(zeros.shape, device=device).uniform_(0.002, 0.02)
        self.scales = scales.to(scale_dtype)
        self.packed = pack(codes, self.scales, zeros)
        group = torch.arange(k, device=device) // group_size
        self.dense = (codes - zeros[group]) * self.scales[group].double()

    def problem(self, m, dtype):
        return Problem(self.device, m, self.k, self.n, self.group_size, dtype, self.scales.dtype)

    def small_integers(self, m, dtype=FP16):
        return torch.randint(-3, 4, (m, self.k), device=self.device).to(dtype)

    def normal(self, m, dtype=FP16):
        return torch.randn(m, self.k, device=self.device).to(dtype)

    def expected(self, x):
        return (x.double() @ self.dense).to(x.dtype)

    def __call__(self, x):
        return gemm(x, *self.packed)


def gemm(x, qweight, scales, qzeros):
    return awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8)


def dequantize(qweight, scales, qzeros):
    return awq_ext.dequantize_weights_cuda(qweight, scales, qzeros, 0, 0, 0, False)


def assert_same(got, expected, context=""):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=lambda text: f"{context}\n{text}")


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def amid_poison(tensor, offset=64):
    """A copy whose neighbours in memory, `offset` elements on each side, are NaN or all ones."""
    buffer = tensor.new_full(
        (tensor.numel() + 2 * offset,), float("nan") if tensor.is_floating_point() else -1
    )
    return buffer[offset:-offset].view(tensor.shape).copy_(tensor)


def poison_next_output(m, n, device):
    """torch's allocator hands the freed block to the next request of its size."""
    torch.full((m, n), -1, dtype=torch.int16, device=device)


def every_plan(layer, m, dtype, override):
    """Forces each candidate plan in turn."""
    with overriding(override):
        plans = layer.problem(m, dtype).candidates()
    for index, plan in enumerate(plans):
        with overriding(override._replace(candidate=index)):
            assert layer.problem(m, dtype).plan() == plan
            yield plan
