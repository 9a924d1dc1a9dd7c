"""The plug-in's Inductor pass changes a graph only where the result stays the same. It needs no vLLM."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import kernels_py
from kernels_py._vllm.fusion import FuseEpilogues
from support import relative_error

MATMUL = torch.ops.awq_kernels.awq_gemm.default


def gated(activation):
    def compute(y, other):
        gate, up = (y.reshape(1, y.shape[0], -1)[..., first::2] for first in (0, 1))
        return [activation(gate.float()).half() * up]

    return compute


def rounded_to_fp8(x):
    return functional.silu(x).to(torch.float8_e5m2).float()


CASES = {  # with the matmul's residual or gate, if it is fused
    "silu": (gated(functional.silu), 1),
    "gelu_tanh": (gated(lambda x: functional.gelu(x, approximate="tanh")), 2),
    "residual": (lambda y, other: [other + y], "residual"),
    "residual of three axes": (lambda y, other: [y.reshape(1, y.shape[0], -1) + other[None]], "residual"),
    "exact gelu": (gated(functional.gelu), None),
    "clamped": (gated(lambda x: functional.silu(x.clamp(max=30))), None),
    "rounded to fp8": (gated(rounded_to_fp8), None),
    "halves": (lambda y, other: [functional.silu(y[:, :32]) * y[:, 32:]], None),
    "gate that is used again": (lambda y, other: [*gated(functional.silu)(y, other), y], None),
    "sum that is scaled": (lambda y, other: [torch.add(other, y, alpha=2)], None),
    "sum that broadcasts": (lambda y, other: [y + other[:1]], None),
    "sum in float32": (lambda y, other: [y + other.float()], None),
    "sum with itself": (lambda y, other: [y + y], None),
    "sum with a number": (lambda y, other: [y + 1], None),
}


@pytest.mark.parametrize("tracing_mode", ["fake", "symbolic"])
@pytest.mark.parametrize("activations", [0, 2], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("name", CASES)
def test_it_fuses_only_what_the_epilogue_computes(name, activations, tracing_mode):
    after, fused = CASES[name]
    packed = kernels_py.pack(*kernels_py.quantize(torch.randn(128, 64).half(), 32))
    x, other = torch.randn(5, 128).half(), torch.randn(5, 64).half()

    def model(x, other):
        torch._check(other.shape[0] == x.shape[0])
        return after(MATMUL(x, *packed, None, None, 0, activations), other.reshape(x.shape[0], 64))

    traced = make_fx(model, select_decomp_table(), tracing_mode=tracing_mode, _allow_non_fake_inputs=True)(
        x, other
    )
    view_to_reshape(traced)
    FuseEpilogues()(traced.graph)
    traced.recompile()
    [matmul] = traced.graph.find_nodes(op="call_function", target=MATMUL)
    residual, gate = matmul.args[5:7] or (None, 0)
    assert ("residual" if residual else gate or None) == fused
    for got, expected in zip(traced(x, other), model(x, other), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert relative_error(got, expected) < 1e-3
