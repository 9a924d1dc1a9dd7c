"""The plug-in's Inductor pass changes a graph only where the result stays the same. It needs no vLLM."""

import pytest
import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import kernels_py
from kernels_py._vllm.fusion import FuseSteps
from support import relative_error

MATMUL = torch.ops.awq_kernels.awq_gemm.default
NORM_OF_SUM = torch.ops.awq_kernels.rms_norm_of_sum.default
each_tracing_mode = pytest.mark.parametrize("tracing_mode", ["fake", "symbolic"])


def gated(activation):
    def compute(y):
        gate, up = (y.reshape(1, y.shape[0], -1)[..., first::2] for first in (0, 1))
        return [activation(gate.float()).half() * up]

    return compute


def rounded_to_fp8(x):
    return functional.silu(x).to(torch.float8_e5m2).float()


GATES = {  # with the matmul's gate, if it is fused
    "silu": (gated(functional.silu), 1),
    "gelu_tanh": (gated(lambda x: functional.gelu(x, approximate="tanh")), 2),
    "exact gelu": (gated(functional.gelu), None),
    "clamped": (gated(lambda x: functional.silu(x.clamp(max=30))), None),
    "rounded to fp8": (gated(rounded_to_fp8), None),
    "halves": (lambda y: [functional.silu(y[:, :32]) * y[:, 32:]], None),
    "gate that is used again": (lambda y: [*gated(functional.silu)(y), y], None),
}


def fused_graph(after, tracing_mode, activations=0, others=()):
    """Of `after(y, other, *others)`, for a matmul's y. It must give what it gave before."""
    packed = kernels_py.pack(*kernels_py.quantize(torch.randn(128, 64).half(), 32))
    x, other = torch.randn(5, 128).half(), 8 * torch.randn(5, 64).half()

    def model(x, other, *others):
        for each in other, *others:
            torch._check(each.shape[0] == x.shape[0])
        return after(MATMUL(x, *packed, None, None, 0, activations), other.reshape(x.shape[0], 64), *others)

    traced = make_fx(model, select_decomp_table(), tracing_mode=tracing_mode, _allow_non_fake_inputs=True)(
        x, other, *others
    )
    view_to_reshape(traced)
    FuseSteps()(traced.graph)
    traced.graph.lint()
    traced.recompile()
    for got, expected in zip(traced(x, other, *others), model(x, other, *others), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert relative_error(got, expected) < 1e-3
    return traced.graph


@each_tracing_mode
@pytest.mark.parametrize("activations", [0, 2], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("name", GATES)
def test_it_fuses_only_the_gates_that_the_epilogue_computes(name, activations, tracing_mode):
    after, gate = GATES[name]
    graph = fused_graph(lambda y, _: after(y), tracing_mode, activations)
    [matmul] = graph.find_nodes(op="call_function", target=MATMUL)
    assert matmul.args[6:7] in ([(gate,)] if gate else [(), (0,)])


# These two have the names of vLLM's, whose own are in test_models.py.
@torch.library.custom_op("vllm_ir::rms_norm", mutates_args=())
def norm(x: Tensor, weight: Tensor, eps: float, variance_size: int | None = None) -> Tensor:
    return (x * (x[..., :variance_size].float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(
        x.dtype
    )


@torch.library.custom_op("vllm_ir::fused_add_rms_norm", mutates_args=())
def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return norm(x + residual, weight, eps), x + residual


norm.register_fake(lambda x, *_: torch.empty_like(x))
add_and_norm.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))
GAIN = torch.linspace(-2, 2, 64).half(), 1e-5


def stream(count, step, keeps_each_sum=False):
    def compute(y, total):
        outputs = []
        for _ in range(count):
            y, total = step(y, total)
            outputs += [total] * keeps_each_sum
        return [*outputs, y, total]

    return compute


def in_the_norm(y, total):
    return add_and_norm(y, total, *GAIN)


def before_the_norm(y, total):
    total = total.reshape(1, y.shape[-2], 64) + y.reshape(1, y.shape[-2], 64)
    return norm(total, *GAIN), total


NORMS = {  # with the terms of each norm that is replaced, and whether it stores their sum
    "one": (stream(1, in_the_norm), [(2, True)]),
    "the last": (lambda y, other: [in_the_norm(y, other)[0]], [(2, False)]),
    "a block": (stream(2, in_the_norm), [(2, False), (3, True)]),
    "a block whose first sum is used": (stream(2, in_the_norm, True), [(2, True), (3, True)]),
    "a block from transformers": (stream(2, before_the_norm), [(2, False), (3, True)]),
    "a third sum, left to Inductor": (stream(3, in_the_norm), [(2, False), (3, True)]),
    "a sum that is used before": (lambda y, other: [(s := y + other) * 2, norm(s, *GAIN)], [(2, False)]),
    "a sum with itself": (lambda y, other: [norm(y + y, *GAIN)], [(2, False)]),
    "no sum": (lambda y, other: [norm(y, *GAIN)], []),
    "no norm": (lambda y, other: [y + other], []),
    "another's sum": (lambda y, other: [y, *in_the_norm(2 * other, other)], []),
    "a scaled sum": (lambda y, other: [norm(torch.add(other, y, alpha=2), *GAIN)], []),
    "a sum that broadcasts": (lambda y, other: [norm(y + other[:1], *GAIN)], []),
    "a sum with a number": (lambda y, other: [norm(y + 1, *GAIN)], []),
    "a residual in float32": (lambda y, other: [norm(y + other.float(), GAIN[0].float(), 1e-5)], []),
    "a gain in float32": (lambda y, other: [norm(y + other, GAIN[0].float(), 1e-5)], []),
    "a variance of some columns": (lambda y, other: [norm(y + other, *GAIN, 32)], []),
}


@each_tracing_mode
@pytest.mark.parametrize("name", NORMS)
def test_it_replaces_only_plain_norms_of_a_matmuls_sum(name, tracing_mode):
    after, expected = NORMS[name]
    norms = fused_graph(after, tracing_mode).find_nodes(op="call_function", target=NORM_OF_SUM)
    assert [(2 + (node.args[2] is not None), node.args[5]) for node in norms] == expected


def by_halves(heads, cos, sin):
    a, b = heads.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_neighbours(heads, cos, sin):
    a, b = heads[..., 0::2], heads[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def half_of_each_head(heads, cos, sin):
    return torch.cat([by_halves(heads[..., :8], cos[..., :4], sin[..., :4]), heads[..., 8:]], -1)


def rotation(turn=by_halves, prepare=lambda heads: heads, key_shift=0):
    table = torch.linspace(-1, 1, 144).view(9, 16).half()

    def compute(y, _, positions):
        q, k, v = y.split([32, 16, 16], -1)

        def turned(heads, angles):
            return turn(prepare(heads).reshape(y.shape[0], -1, 16), *angles.unsqueeze(1).chunk(2, -1))

        angles = table.index_select(0, positions)
        of_keys = table[positions + key_shift] if key_shift else angles
        return [turned(q, angles).flatten(1), turned(k, of_keys), v]

    return compute


ROTATIONS = {
    "by halves": (rotation(), 1),
    "in float32": (rotation(lambda *each: by_halves(*(t.float() for t in each)).half()), 1),
    "with a float32 result": (rotation(lambda *each: by_halves(*(t.float() for t in each))), 0),
    "by neighbours": (rotation(by_neighbours), 0),
    "backwards": (rotation(lambda heads, cos, sin: by_halves(heads, cos, -sin)), 0),
    "of half of each head": (rotation(half_of_each_head), 0),
    "after a clamp": (rotation(prepare=lambda heads: heads.clamp(-100, 100)), 0),
    "after a norm": (rotation(prepare=lambda heads: heads / heads.norm(dim=-1, keepdim=True)), 0),
    "of other rows": (rotation(prepare=lambda heads: heads.flip(0)), 0),
    "with keys at other positions": (rotation(key_shift=1), 0),
}


@each_tracing_mode
@pytest.mark.parametrize("name", ROTATIONS)
def test_it_replaces_only_whole_rotations_by_halves(name, tracing_mode):
    after, count = ROTATIONS[name]
    graph = fused_graph(after, tracing_mode, others=(torch.tensor([3, 0, 7, 7, 1]),))
    assert (
        len(graph.find_nodes(op="call_function", target=torch.ops.awq_kernels.rotate_joined.default)) == count
    )
