"""Bias, residual and gate, which a matmul applies to its fp32 accumulators."""

import pytest
import torch

import kinds
import linears
from kernels_py import QuantLinear, rms_norm
from kernels_py._ops.matmul import awq_gemm, gptq_gemm
from matmul_calls import assert_gated
from support import BF16, FP16, Layer, Recorder, assert_same, each_dtype, each_route, every_plan, refused

GATES = ["silu", "gelu_tanh"]
each_gate = pytest.mark.parametrize("gate", GATES)


def eighths(*shape, like):
    """They keep every sum exact in fp32, so that only a second rounding could change a bit."""
    return (torch.randint(-255, 256, shape, device=like.device) / 8).to(like.dtype)


def with_bias(layer, dtype):
    linear = linears.blank_for(layer, dtype=dtype)
    linear.load_state_dict(linears.checkpoint_of(layer) | {"bias": eighths(layer.n, like=linear.bias)})
    return linear


def assert_fuses(linear, layer, x):
    exact = x.double() @ layer.dense + linear.bias
    residual = eighths(*exact.shape, like=x)
    assert_same(linear(x), exact.to(x.dtype))
    assert_same(linear(x, residual=residual), (exact + residual).to(x.dtype))
    for gate in GATES if layer.n % 2 == 0 else ():
        assert_gated(linear(x, gate=gate), exact, gate)


@each_route
@each_dtype
@kinds.each_layer(
    (linears.KINDS | kinds.TILED, [(1152, 288, 128)]),
    (kinds.only("gemm"), [(576, 4104, 32)]),  # more than the BLAS takes at a time
    (kinds.only("gemv", "decode"), [(256, 37, 128), (256, 34, 128), (256, 36, 128)]),
)
def test_they_are_applied_before_the_only_rounding(route, dtypes, make):
    layer = make(route.device, dtypes[1], exact=True)
    linear = with_bias(layer, dtypes[0])
    with route.taken_by(layer, dtypes[0]):
        for m in 0, 1, 29, 131:
            assert_fuses(linear, layer, layer.small_integers(m, dtypes[0]))


@pytest.mark.parametrize("route", each_route.args[1][1:])
@kinds.each_kind(kinds.only("gemm", "gptq"))  # the two orders of a warp's columns
@pytest.mark.parametrize(("m", "k"), [(3, 1152), (131, 1152), (8500, 384)])
def test_on_every_plan(route, kind, m, k):
    layer = kind(k, 288, 128, "cuda", exact=True)
    linear, x = with_bias(layer, FP16), layer.small_integers(m)
    exact = x.double() @ layer.dense + linear.bias
    residual = eighths(*exact.shape, like=x)
    expected, gated = (exact + residual).half(), linear(x, gate="silu")
    assert_gated(gated, exact, "silu")
    with route.taken_by(layer, FP16):
        wrong = {
            str(plan): (linear(x, residual=residual) != expected).any()
            | (linear(x, gate="silu") != gated).any()
            for plan in every_plan(layer, m, FP16, route.override)
        }
    assert [plan for plan, is_wrong in wrong.items() if is_wrong] == []


@linears.each_kind
def test_a_layer_with_a_bias_is_one_op(device, kind):
    layer = kind(256, 64, 32, device, exact=True)
    linear, x = with_bias(layer, FP16), layer.small_integers(3)
    with Recorder() as recorder:
        linear(x)
    [(_, arguments)] = recorder.calls
    assert any(each is linear.bias for each in arguments)


@each_gate
def test_a_gate_far_from_zero_is_open_or_shut(device, gate):
    values = torch.tensor([-60000, -300, -30, 0, 30, 300, 60000, torch.nan], device=device).half()
    linear = QuantLinear(128, 16, device=device)
    linear.bias.copy_(torch.stack([values, torch.ones_like(values)], 1).flatten())
    y = linear(values.new_zeros(128), gate=gate)
    torch.testing.assert_close(y, values.relu(), rtol=0, atol=0, equal_nan=True)


def test_an_exl2_layer_with_padding_columns(device):
    linear = QuantLinear.from_linear(torch.nn.Linear(128, 34).half(), layout="exl2").to(device)
    x = torch.eye(128, device=device).half()
    exact = (bias := linear.bias).double()
    linear.bias = None
    exact, linear.bias = exact + linear(x), bias
    residual = eighths(128, 34, like=x)
    torch.testing.assert_close(
        linear(x, residual=residual), (exact + residual).half(), rtol=2**-10, atol=2**-13
    )
    assert linear(x, gate="silu").shape == (128, 17)


def test_the_output_may_be_the_residual(device):
    layer = kinds.Gptq(256, 64, 128, device, exact=True)
    x, (qweight, qzeros, scales) = layer.small_integers(5), layer.packed
    out = eighths(5, 64, like=x)
    expected = (x.double() @ layer.dense + out).half()
    gptq_gemm(x, qweight, scales, qzeros, 128, None, out, None, out)
    assert_same(out, expected)


@kinds.each_kind(kinds.only("gemm", "gemv", "decode", "gptq"))
def test_interleaved_layers_give_a_gated_mlp(device, kind):
    layers = [kind(256, 64, 32, device, exact=True) for _ in range(2)]
    gate, up = (with_bias(layer, FP16) for layer in layers)
    x = layers[0].small_integers(6).view(2, 3, 256)
    exact = torch.stack(
        [x.double() @ layers[0].dense + gate.bias, x.double() @ layers[1].dense + up.bias], -1
    )
    both = QuantLinear.interleave(gate, up)
    assert_same(both(x), exact.flatten(-2).half())
    assert_gated(both(x, gate="silu"), exact.flatten(-2), "silu")


def test_act_order_layers_interleave_if_their_order_is_the_same(device):
    layer, linear = linears.loaded(kinds.ActOrder, device)
    x = layer.small_integers(3)
    assert_same(QuantLinear.interleave(linear, linear)(x), linear(x).repeat_interleave(2, -1))
    with pytest.raises(ValueError, match="can be interleaved"):
        QuantLinear.interleave(linear, linears.loaded(kinds.ActOrder, device)[1])


@pytest.mark.parametrize("layout", ["gemm", "gemv", "gemv_fast", "gptq"])
def test_blank_layers_interleave(layout):
    blank, wide = (QuantLinear(256, n, layout=layout) for n in (64, 128))
    assert_same(QuantLinear.interleave(blank, blank)(x := torch.ones(1, 256).half()), wide(x))


def test_offsets_that_are_no_zero_points_interleave(device):
    linear = QuantLinear.from_linear(torch.nn.Linear(256, 64).to(device, FP16), layout="gemv_fast")
    linear.qzeros[:2] += 0.0007
    x = torch.eye(256, dtype=FP16, device=device)[::50]
    assert_same(QuantLinear.interleave(linear, linear).qzeros, linear.qzeros.repeat_interleave(2, -1))
    assert torch.allclose(QuantLinear.interleave(linear, linear)(x)[:, 1::2], linear(x), rtol=0, atol=2e-4)


def test_autocast_leaves_an_fp32_residual_its_range(device):
    layer = Layer(256, 64, 32, device, exact=True)
    linear, x = with_bias(layer, FP16), layer.small_integers(3)
    residual = torch.full((3, 64), 1e5, device=device)
    with torch.autocast(device.type, FP16):
        assert_same(linear(x.float(), residual=residual), linear(x).float() + residual)


@pytest.mark.parametrize(
    "other", [{"out_features": 128}, {"bias": False}, {"layout": "gptq"}, {"group_size": 64}], ids=str
)
def test_unlike_layers_are_not_interleaved(other):
    with pytest.raises(ValueError, match="can be interleaved"):
        QuantLinear.interleave(QuantLinear(256, 64), QuantLinear(256, **{"out_features": 64} | other))


@pytest.mark.parametrize("gate", [None, *GATES])
def test_gradients_flow_to_x_the_bias_and_the_residual(device, gate):
    layer = Layer(256, 64, 32, device, exact=True)
    linear = with_bias(layer, FP16)
    x = layer.small_integers(3) / 16
    given = [x, linear.bias.div_(32), *[eighths(3, 64, like=x)] * (gate is None)]
    wide = [each.double().requires_grad_() for each in given]
    exact = wide[0] @ layer.dense + sum(wide[1:])
    if gate:
        activation = {"silu": torch.nn.SiLU(), "gelu_tanh": torch.nn.GELU("tanh")}[gate]
        exact = activation(exact[:, 0::2]) * exact[:, 1::2]
    exact.sum().backward()
    for each in given:
        each.requires_grad_()
    linear(x, gate=gate, residual=None if gate else given[2]).sum().backward()
    for each, reference in zip(given, wide, strict=True):
        assert (each.grad - reference.grad).norm() < 2e-3 * reference.grad.norm()


def test_a_bias_of_another_dtype_is_added_before_the_gate(device):
    layer = Layer(256, 64, 32, device, exact=True)
    linear, x = with_bias(layer, torch.float32), layer.small_integers(3, BF16)
    assert_gated(linear(x, gate="silu"), layer.expected(x).double() + linear.bias, "silu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: (y[0, :8], None, 0), "bias: expected shape [64], got [8]"),
        (lambda y: (y[0].float(), None, 0), "bias: expected float16, got float32"),
        (lambda y: (None, y[:2], 0), "residual: expected shape [3, 64], got [2, 64]"),
        (lambda y: (None, y.bfloat16(), 0), "residual: expected float16, got bfloat16"),
        (lambda y: (None, y, 1), "residual: expected None, with a gate, got a tensor"),
        (lambda _: (None, None, 3), "gate: expected 0, 1 or 2, got 3"),
        (lambda _: (None, None, -1), "gate: expected 0, 1 or 2, got -1"),
    ],
)
def test_the_op_refuses(device, change, message):
    layer = Layer(256, 64, 32, device)
    x = layer.normal(3)
    with refused(message):
        awq_gemm(x, *layer.packed, *change(layer(x)))


@pytest.mark.parametrize("trains", [False, True])
def test_the_layer_refuses(device, trains):
    linear = QuantLinear(128, 37, layout="gemv", device=device)
    x = torch.zeros(2, 3, 128, dtype=FP16, device=device, requires_grad=trains)
    with refused("gate: expected one of (None, 'silu', 'gelu_tanh'), got 'gelu'"):
        linear(x, gate="gelu")
    with refused("gate: expected an even N, got N = 37"):
        linear(x, gate="silu")
    with refused("residual: expected shape [2, 3, 37], got [3, 2, 37]"):
        linear(x, residual=x.new_zeros(3, 2, 37))
    with refused("residual: expected float16, got float32"):
        linear(x, residual=x.new_zeros(2, 3, 37).float())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("bias_dtype", [FP16, torch.float32])
def test_a_gated_mlp_compiles_as_one_graph(device, trains, bias_dtype):
    up, down = (with_bias(Layer(k, n, 32, device), bias_dtype) for k, n in [(64, 256), (128, 64)])
    weight = torch.ones(64, dtype=FP16, device=device)

    def mlp(x):
        return down(up(x if trains else rms_norm(x, weight, 1e-5), gate="silu") / 64, residual=x)

    torch.compiler.reset()
    x = (eighths(3, 64, like=weight) / 32).requires_grad_(trains)
    got, expected = torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x)
    assert expected.isfinite().all()
    assert_same(got, expected)
    if trains:
        assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))
