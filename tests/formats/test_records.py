"""What every layout's record must get right. A new row of the manifest joins these by itself."""

import pytest
import torch

import kernels_py
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.weights import can_join, column_share, join_columns, row_share
from number_types import BLOCKS
from support import ERROR_LIMITS, FP16, assert_same, compile_whole, relative_error

K, N = 512, 256
# Uniform weights on 2^b integer levels are off by 1 / (2^b - 1), and floats by about their coarsest step.
ROUNDING_ERRORS = {"int8": 0.005, "int3": 0.16, "int2": 0.36, "fp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.11}
each_layout = pytest.mark.parametrize("name", LAYOUTS)
each_int4_layout = pytest.mark.parametrize("name", INT4_LAYOUTS)


def rounded(name, group_size=64):
    group_size = BLOCKS.get(name, group_size)
    dense = torch.nn.Linear(K, N, dtype=FP16)
    return dense, kernels_py.QuantLinear.from_linear(dense, layout=name, group_size=group_size)


def matrix_of(weights):
    layer = kernels_py.QuantLinear._holding(weights.copied_to(torch.device("cpu")))
    return layer._storage.dense(FP16, *layer._storage.operands(layer))


@each_layout
def test_blank_weights_are_zero_and_take_a_rounded_layers_state(name):
    (_, layer), x = rounded(name), torch.randn(3, K, dtype=FP16)
    blank = kernels_py.QuantLinear(K, N, layout=name, group_size=BLOCKS.get(name, 64))
    assert not blank(x).any()
    blank.load_state_dict(layer.state_dict())
    assert_same(blank(x), layer(x))


@each_layout
def test_its_op_multiplies_by_the_rounded_matrix(name, device):
    (dense, layer), x = rounded(name), torch.randn(3, K, dtype=FP16)
    matrix = matrix_of(layer._weights())
    assert relative_error(matrix, dense.weight.detach().T) < ROUNDING_ERRORS.get(name, 0.1)
    layer.bias = None
    y = layer.to(device)(x.to(device))
    # `matrix` has been rounded to float16 too.
    assert relative_error(y.cpu(), x.double() @ matrix.double()) < 2 * ERROR_LIMITS[FP16]
    assert_same(compile_whole(layer, device)(x.to(device)), y)


@each_int4_layout
@pytest.mark.parametrize("group_size", [32, 128, K])
def test_unpacking_and_converting_keep_every_value(name, group_size):
    values = kernels_py.quantize(torch.randn(K, N), group_size)
    packed = kernels_py.pack(*values, layout=name)
    assert tuple(tensor.shape for tensor in packed) == INT4_LAYOUTS[name].shapes(K, N, group_size)
    assert all(map(torch.equal, kernels_py.unpack(*packed, layout=name, group_size=group_size), values))
    for target in INT4_LAYOUTS:
        converted = kernels_py.convert(*packed, source=name, target=target, group_size=group_size)
        assert all(map(torch.equal, converted, kernels_py.pack(*values, layout=target)))


@each_layout
def test_shares_of_columns_hold_those_columns_and_join_again(name):
    whole = rounded(name)[1]._weights()
    shares = [column_share(whole, index, 2) for index in range(2)]
    assert_same(torch.cat([matrix_of(share) for share in shares], 1), matrix_of(whole))
    assert can_join(shares) == (name != "exl2")
    if can_join(shares):
        assert_same(join_columns(shares).tensors, whole.tensors)


@pytest.mark.parametrize("name", INT4_LAYOUTS | TILED_LAYOUTS)
@pytest.mark.parametrize("group_size", [64, -1])
def test_shares_of_rows_hold_those_rows(name, group_size):
    whole = rounded(name, group_size)[1]._weights()
    shares = [row_share(whole, index, 2) for index in range(2)]
    assert_same(torch.cat([matrix_of(share) for share in shares]), matrix_of(whole))
