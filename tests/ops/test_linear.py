import pytest
import torch
from torch import nn

from kernels_py import QuantLinear, force_main_loop
from support import BF16, FP16, Layer, assert_same, relative_error


def exact_linear(device, dtype=FP16):
    layer = Layer(128, 64, 32, device, exact=True)
    linear = QuantLinear(128, 64, group_size=32, device=device, dtype=dtype)
    linear.load_state_dict({**layer.packed._asdict(), "bias": torch.arange(64) / 4})
    return layer, linear


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (0, 4)], ids=str)
def test_loads_a_checkpoints_layer_and_keeps_leading_axes(device, dtype, leading):
    layer, linear = exact_linear(device, dtype)
    x = torch.randint(-3, 4, (*leading, 128), device=device).to(dtype)
    assert_same(linear(x), layer.expected(x) + linear.bias)


def test_from_linear_is_close_to_the_dense_layer(device):
    dense = nn.Linear(576, 192, device=device, dtype=FP16)
    x = torch.randn(9, 576, device=device, dtype=FP16)
    linear = QuantLinear.from_linear(dense, group_size=64)
    # Sixteen levels over a uniform distribution leave an error of 1/15 of its deviation.
    assert relative_error(linear(x), dense(x).detach()) == pytest.approx(1 / 15, rel=0.1)
    assert linear.bias.data_ptr() != dense.bias.data_ptr()
    assert "group_size=64" in repr(linear)


def test_casting_the_module_keeps_the_scales_bits(device):
    linear = QuantLinear.from_linear(nn.Linear(64, 8), group_size=-1)
    scales = linear.scales.clone()
    nn.Sequential(linear).float().to(device, BF16)
    assert_same(linear.scales, scales.to(device))
    assert linear.bias.dtype == BF16


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_the_gradient_reaches_x(device, dtype):
    layer, linear = exact_linear(device, dtype)
    x = layer.small_integers(6, dtype).view(2, 3, -1).requires_grad_()
    gradient = torch.randint(-1, 2, (2, 3, 64), device=device).to(dtype)
    linear(x).backward(gradient)
    assert relative_error(x.grad, gradient.double() @ layer.dense.T) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float32, FP16], ids=str)
def test_autocast_sets_the_dtype(device, dtype):
    layer, linear = exact_linear(device, BF16)
    x = layer.small_integers(3, dtype)
    with torch.autocast(device.type, BF16):
        assert_same(linear(x), layer.expected(x.to(BF16)) + linear.bias)


def test_compiles_as_one_graph(device):
    layer, linear = exact_linear(device)
    x = layer.small_integers(3)
    assert_same(torch.compile(linear, fullgraph=True, backend="aot_eager")(x), linear(x))


def test_a_move_that_changes_nothing_keeps_the_buffers():
    linear = QuantLinear(128, 8)
    scales = linear.scales
    with torch.inference_mode():
        linear.to("cpu")
    assert linear.scales is scales


def test_bf16_scales_load_unrounded():
    layer, linear = Layer(128, 64, 32, "cpu", BF16), QuantLinear(128, 64, False, group_size=32)
    tiny = layer.packed._replace(scales=layer.scales * 2**-20)
    linear.load_state_dict(tiny._asdict())
    assert_same(linear.scales, tiny.scales)


def test_refusals():
    with pytest.raises(ValueError, match="out_features: expected a positive multiple of 8, got 12"):
        QuantLinear(128, 12)
    with pytest.raises(ValueError, match="group_size: expected -1 or a divisor of K = 576, got 128"):
        QuantLinear(576, 192)
    with pytest.raises(ValueError, match=r"x: expected shape \[\.\.\., 128\], got \[2, 64\]"):
        QuantLinear(128, 8)(torch.zeros(2, 64, dtype=FP16))
    with pytest.raises(ValueError, match="one of wgmma, mma, simt or None, got 'cublas'"):
        force_main_loop("cublas")
