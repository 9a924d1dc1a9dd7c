import pytest
import torch

from kernels_py import pack
from support import BF16, FP16, Layer, amid_poison, assert_same, dequantize, poison_next_output

each_scale_dtype = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)


@each_scale_dtype
@pytest.mark.parametrize(
    "shape", [(576, 192, 64), (96, 8, 96), (35, 1032, 5), (1, 8, 1), (1024, 2056, 128)], ids=str
)
def test_is_the_exact_product_rounded_once(device, dtype, shape):
    layer = Layer(*shape, device, dtype)
    packed = [amid_poison(tensor) for tensor in layer.packed]
    poison_next_output(layer.k, layer.n, device)
    assert_same(dequantize(*packed), layer.dense.to(dtype))


@each_scale_dtype
def test_every_finite_scale_gives_the_same_bits(device, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    scales = every[every.isfinite()].expand(2, -1)
    codes = (torch.arange(32) % 16)[:, None].expand(-1, scales.shape[1])
    zeros = torch.tensor([[0], [15]]).expand_as(scales)
    expected = ((codes - zeros.repeat_interleave(16, 0)) * scales[0].double()).to(dtype)
    got = dequantize(*(tensor.to(device) for tensor in pack(codes, scales, zeros)))
    assert_same(got.cpu().view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("experts", [1, 3])
def test_experts_gain_an_axis_unless_there_is_one(device, experts):
    layers = [Layer(60, 24, 20, device) for _ in range(experts)]
    stacked = [torch.stack(tensors) for tensors in zip(*(layer.packed for layer in layers), strict=True)]
    expected = torch.stack([layer.dense for layer in layers]) if experts > 1 else layers[0].dense
    assert_same(dequantize(*stacked), expected.half())


def test_no_experts_or_no_columns_give_an_empty_result(device):
    packed = Layer(64, 32, 32, device).packed
    assert dequantize(*(tensor[None][:0] for tensor in packed)).shape == (0, 64, 32)
    assert dequantize(*(tensor[:, :0] for tensor in packed)).shape == (64, 0)
