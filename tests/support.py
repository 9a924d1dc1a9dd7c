"""Cases and oracles. Expected values come from the unpacked integers, never from the code under test."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import awq_ext
import packers
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import Override, Problem, overriding

ROOT = Path(__file__).resolve().parents[1]
NO_GPU_REASON = "needs a CUDA GPU"
LONG_WAIT_CYCLES = 50_000_000
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

FP16, BF16 = torch.float16, torch.bfloat16
ERROR_LIMITS = {FP16: 6e-4, BF16: 2.6e-3}
UNIT_ROUNDOFF = {FP16: 2.0**-11, BF16: 2.0**-8}
NONE = torch.empty((1, 1), device="meta")  # how the ExLlama interfaces spell an absent tensor
DTYPES = {"fp16": (FP16, FP16), "bf16-fp16": (BF16, FP16), "bf16": (BF16, BF16)}  # x, scales
each_dtype = pytest.mark.parametrize("dtypes", DTYPES.values(), ids=DTYPES)

# The Ampere path has no clusters, so its K splits go through a workspace.
GPU_PATHS = {
    "wgmma": Override("wgmma"),
    "mma": Override("mma"),
    "mma-as-ampere": Override("mma", as_ampere=True),
    "simt": Override("simt"),
    "blas": Override("blas"),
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


def can_run(layout, device="cuda"):
    """A 7.5 GPU, or a build for one alone, cannot have awq_v2_ext."""
    if layout != "gemv_fast" or torch.device(device).type != "cuda":
        return True
    return extension_of_layout[layout].is_built and torch.cuda.get_device_capability() >= (8, 0)


def skip_unless_it_can_run(layout, device="cuda"):
    if not can_run(layout, device):
        pytest.skip("awq_v2_ext needs a GPU and code of compute capability 8.0 or later")


class Layer:
    """Random weights in the AWQ GEMM layout; kinds.py has the others.

    With `exact`, scales are powers of two, so that matmuls with `small_integers` sum without rounding in
    fp32 and any order of summation gives the same bits.
    """

    layout = "gemm"
    pack = staticmethod(packers.gemm)
    # The tensors that every call reads where they lie, and the axis along which each holds columns.
    live = (("qweight", 1), ("scales", 1), ("qzeros", 1))

    def __init__(self, k, n, group_size, device, scale_dtype=FP16, exact=False):
        assert self.holds(k, n, group_size)
        skip_unless_it_can_run(self.layout, device)
        self.k, self.n, self.group_size, self.device = k, n, group_size, torch.device(device)
        self.scale_dtype, self.exact = scale_dtype, exact
        self.packed, self.dense = self.draw(exact)

    @classmethod
    def holds(cls, k, n, group_size):
        return k % group_size == 0 and n % 8 == 0

    def draw(self, exact):
        """The packed tensors, and W in float64."""
        self.codes = torch.randint(16, (self.k, self.n), device=self.device)
        self.zeros = torch.randint(16, (-(-self.k // self.group_size), self.n), device=self.device)
        if exact:
            scales = 1 / (16 << torch.randint_like(self.zeros, 4))
        else:
            scales = torch.empty(self.zeros.shape, device=self.device).uniform_(0.002, 0.02)
        self.scales = scales.to(self.scale_dtype)
        self.group_of_row = self.draw_groups()
        dense = (self.codes - self.zeros[self.group_of_row]) * self.scales[self.group_of_row].double()
        return self.pack(self.codes, self.scales, self.zeros), dense

    def draw_groups(self):
        return torch.arange(self.k, device=self.device) // self.group_size

    def bind(self, *packed):
        """x -> x @ W through the public module, on tensors like `self.packed`."""
        return lambda x: gemm(x, *packed)

    def bind_bare(self, *packed):
        """The same, with no kernel of the test's own before the matmul's."""
        return self.bind(*packed)

    @functools.cached_property
    def matmul(self):
        return self.bind(*self.packed)

    def __call__(self, x):
        return self.matmul(x)

    def move_packed(self, device):
        """Before the first call. W stays where it is."""
        self.device = torch.device(device)
        self.packed = self.packed._make(tensor.to(device) for tensor in self.packed)

    def with_live(self, change):
        """`self.packed`, with `change(tensor, column_axis)` in place of each live tensor."""
        return self.packed._replace(
            **{name: change(getattr(self.packed, name), at) for name, at in self.live}
        )

    def problem(self, m, dtype):
        return Problem(self.device, m, self.k, self.n, self.group_size, dtype, self.scale_dtype, self.layout)

    def small_integers(self, m, dtype=FP16):
        return torch.randint(-3, 4, (m, self.k), device=self.dense.device).to(dtype)

    def normal(self, m, dtype=FP16):
        return torch.randn(m, self.k, device=self.dense.device).to(dtype)

    def expected(self, x):
        return (x.double() @ self.dense).to(x.dtype)


def gemm(x, qweight, scales, qzeros):
    return awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8)


def dequantize(qweight, scales, qzeros):
    return awq_ext.dequantize_weights_cuda(qweight, scales, qzeros, 0, 0, 0, False)


def assert_same(got, expected, context=""):
    if torch.is_tensor(got) and got.dtype == expected.dtype and torch.equal(got, expected):
        return  # with one sync, where assert_close makes several
    torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=lambda text: f"{context}\n{text}")


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def amid_poison(tensor, offset=64):
    """A copy whose neighbours in memory, `offset` elements on each side, are NaN or all ones."""
    buffer = tensor.new_full(
        (tensor.numel() + 2 * offset,), float("nan") if tensor.is_floating_point() else -1
    )
    return buffer[offset:-offset].view(tensor.shape).copy_(tensor)


def spread_past_2_to_the_31(tensor):
    """A copy whose last row starts more than 2^31 elements after its first."""
    stride = (2**31 // max(1, len(tensor) - 1) // 16 + 1) * 16
    return tensor.new_empty_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


def poison_next_output(m, n, device, partials=1):
    """torch's allocator hands the freed blocks to the next requests of their sizes.

    In a workspace of `partials`, an earlier plan's split-K partials could stand in for missing ones.
    """
    output = torch.full((m, n), -1, dtype=torch.int16, device=device)
    if partials > 1:
        output.new_full((partials, m, n), -1, dtype=torch.int32)


@contextlib.contextmanager
def refused(message):
    """Expects a ValueError whose text ends with `message`."""
    with pytest.raises(ValueError, match=re.escape(message) + "$"):
        yield


@contextlib.contextmanager
def forbidding_syncs(device):
    """torch's own ops raise within this block if they wait for the GPU."""
    if torch.device(device).type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Recorder(TorchDispatchMode):
    """Notes the calls that reach this package's dispatcher ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "awq_kernels":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def compile_whole(function, device):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )


def every_gpu_path(layer, dtype):
    """Forces each main loop that can run the layer in turn."""
    for override in GPU_PATHS.values():
        with overriding(override):
            if not layer.problem(1, dtype).obstacles()[override.loop]:
                yield override


def every_plan(layer, m, dtype, override):
    """Forces each candidate plan in turn."""
    with overriding(override):
        plans = layer.problem(m, dtype).candidates()
    for index, plan in enumerate(plans):
        with overriding(override._replace(candidate=index)):
            assert layer.problem(m, dtype).plan() == plan
            yield plan
