"""Every code and every scale of the tiled layouts' number types, on every main loop."""

import pytest
import torch

from calls import assert_rounded_once, skewed_ids
from kernels_py._formats.numbers import Unpacked
from kernels_py._formats.registry import TILED_LAYOUTS
from kinds import TILED, each_kind
from matmul_calls import TiledExperts, TiledGrouped
from number_types import BITS, Matrix, every_code, random_matrix
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    assert_same,
    each_gpu_route,
    each_route,
    every_plan,
    relative_error,
)

each_16_bit_dtype = pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])


def layer_of(name, matrix, group_size, device):
    layer = TILED[name](*matrix.codes.shape, group_size, device)
    layer.packed, layer.dense = layer.holding(Matrix(*(None if t is None else t.to(device) for t in matrix)))
    return layer


@each_route
@each_16_bit_dtype
@pytest.mark.parametrize("name", BITS)
def test_every_code_decodes_exactly(route, dtype, name):
    layer = layer_of(name, every_code(name, 256, 256, 128), 128, route.device)
    eye, expected = torch.eye(layer.k, dtype=dtype, device=route.device), layer.dense.to(dtype)
    assert_same(expected.double(), layer.dense)
    with route.taken_by(layer, dtype):
        for rows in 16, layer.k:  # scales go to the accumulators, and then to the weights
            assert_same(torch.cat([layer(x) for x in eye.split(rows)]), expected, f"M = {rows}")


@each_route
@each_16_bit_dtype
@each_kind(TILED)
def test_an_identity_gives_the_weights_rounded_once(route, dtype, kind):
    """An 8-bit code times the part of a scale that bfloat16 lacks is rounded too, to 2^-16 of the weight."""
    layer = kind(384, 96, 64, route.device)
    slack = 2.0**-16 * layer.dense.abs()
    if dtype == FP16:  # a subnormal one was rounded to all 11 bits before its column's scale
        slack += 2.0**-26 * (layer.dense.abs() < 2.0**-14)
    with route.taken_by(layer, dtype):
        for rows in 16, layer.k:
            got = torch.cat(
                [layer(x) for x in torch.eye(layer.k, dtype=dtype, device=route.device).split(rows)]
            )
            assert_rounded_once(got, layer.dense, slack)


@each_route
@pytest.mark.parametrize("name", BITS)
@pytest.mark.parametrize(
    ("dtype", "exponent", "x_exponent"), [(FP16, -20, 12), (FP16, 20, -12), (BF16, -80, 0), (BF16, 80, 0)]
)
def test_weights_may_lie_outside_float16s_range(route, name, dtype, exponent, x_exponent):
    matrix = random_matrix(name, 512, 64, 64)
    if name == "mxfp4":
        matrix = matrix._replace(scales=(matrix.scales.int() + exponent).byte())
    else:
        field = "global_scales" if name == "nvfp4" else "scales"
        matrix = matrix._replace(**{field: getattr(matrix, field).float() * 2.0**exponent})
    layer = layer_of(name, matrix, 64, route.device)
    with route.taken_by(layer, dtype):
        for m in 16, 200:
            x = layer.normal(m, dtype) * 2.0**x_exponent
            assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[dtype]


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("fp8", "codes", 0x7F, "weights hold FP8's NaN"),
        ("fp8", "codes", 0xFF, "weights hold FP8's NaN"),
        ("fp8", "scales", float("inf"), "NaN or infinity"),
        ("int8", "scales", float("nan"), "NaN or infinity"),
        ("mxfp4", "scales", 0xFF, "NaN or infinity"),
        ("nvfp4", "scales", 0x7F, "FP8's NaN"),
        ("nvfp4", "scales", 0x81, "negative"),
        ("nvfp4", "global_scales", float("inf"), "NaN or infinity"),
    ],
)
def test_what_is_no_number_is_refused(name, field, value, message):
    matrix = random_matrix(name, 128, 16, 32)
    getattr(matrix, field).view(-1)[-3] = value
    with pytest.raises(ValueError, match=message):
        TILED_LAYOUTS[name].encode(Unpacked(*matrix))


@each_gpu_route
@each_16_bit_dtype
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_one_group_for_all_of_k_on_every_plan(route, dtype, name):
    """A rank's share of one group keeps scales other than 1."""
    layer = TILED[name](704, 288, 704, "cuda", exact=True)
    qweight, scales, column_scales = layer.packed
    exponents = torch.arange(layer.n, device="cuda").int() % 3
    matmul = layer.bind(qweight, scales + (exponents << 23), column_scales / 2**exponents)
    x = layer.small_integers(300, dtype)
    with route.taken_by(layer, dtype):
        for plan in every_plan(layer, len(x), dtype, route.override):
            assert_same(matmul(x), layer.expected(x), str(plan))


@each_gpu_route
@each_16_bit_dtype
@each_kind(TILED)
def test_experts_on_every_plan(route, dtype, kind):
    """K ends inside a stage, as gpt-oss's 2,880 does."""
    experts = TiledExperts(kind, 5, 704, 160, 64, "cuda", exact=True)
    call = TiledGrouped(experts, skewed_ids(70, 2, 5), dtype)
    with route.taken_by(experts, dtype):
        expected = call.exact_gemm(**call.arguments)[0].to(dtype)
        for plan in every_plan(experts, 140, dtype, route.override):
            assert_same(call.run(call.arguments)[0].flatten(0, 1), expected, str(plan))
