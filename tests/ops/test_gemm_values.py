import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels_py import pack
from support import (
    BF16,
    DTYPES,
    FP16,
    Layer,
    amid_poison,
    assert_same,
    each_dtype,
    each_route,
    gemm,
    poison_next_output,
    relative_error,
)

LAYERS = [
    (576, 192, 64),  # SmolLM2's k_proj
    (512, 1440, 128),
    (160, 96, 32),
    (1024, 256, 256),
    (960, 64, 96),  # groups that straddle stages
    (800, 32, 160),
    (1000, 288, 1000),  # one group, ending inside a chunk
    (77, 64, 77),  # rows of x that are not aligned
    (1, 32, 1),
    (256, 8, 64),
    (384, 328, 128),  # rows of qweight that are not aligned
    (96, 40, 16),
    (35, 24, 5),
]
ERROR_LIMITS = {FP16: 6e-4, BF16: 2.6e-3}
UNIT_ROUNDOFF = {FP16: 2.0**-11, BF16: 2.0**-8}


@each_route
@each_dtype
@pytest.mark.parametrize("shape", LAYERS, ids=str)
def test_exact_products_match_bit_for_bit(route, dtypes, shape):
    layer = Layer(*shape, route.device, dtypes[1], exact=True)
    packed = [amid_poison(tensor) for tensor in layer.packed]
    with route.taken_by(layer, dtypes[0]):
        for m in 1, 7, 16, 17, 33, 64, 100, 129, 329:
            x = amid_poison(layer.small_integers(m, dtypes[0]))
            poison_next_output(m, layer.n, route.device)
            assert_same(gemm(x, *packed), layer.expected(x), f"M = {m}")


@each_route
@each_dtype
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_identity_reproduces_the_dequantized_weights(route, dtypes, group_size):
    layer = Layer(256, 288, group_size, route.device, dtypes[1])
    eye = torch.eye(layer.k, dtype=dtypes[0], device=route.device)
    with route.taken_by(layer, dtypes[0]):
        for rows in 8, 32, 256:
            assert_same(
                torch.cat([layer(x) for x in eye.split(rows)]), layer.dense.to(dtypes[0]), f"M = {rows}"
            )


@each_route
@each_dtype
@pytest.mark.parametrize(
    ("m", "k", "n", "group_size"),
    [
        (1, 4096, 4096, 128),
        (24, 2048, 512, 32),
        (64, 14336, 256, 128),
        (300, 576, 1536, 64),
        (512, 4096, 512, 256),
    ],
)
def test_error_against_float64(route, dtypes, m, k, n, group_size):
    layer = Layer(k, n, group_size, route.device, dtypes[1])
    x = layer.normal(m, dtypes[0])
    with route.taken_by(layer, x.dtype):
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[x.dtype]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    m=st.integers(1, 140),
    groups=st.integers(1, 7),
    group_size=st.sampled_from([1, 3, 16, 32, 64, 96, 128, 200, 256]),
    words=st.integers(1, 12).flatmap(lambda words: st.sampled_from([words, 4 * words])),
    dtypes=st.sampled_from(list(DTYPES.values())),
)
def test_every_element_is_within_the_rounding_bound(where, m, groups, group_size, words, dtypes):
    torch.manual_seed(0)
    layer = Layer(groups * group_size, 8 * words, group_size, where, dtypes[1])
    x = layer.normal(m, dtypes[0])
    exact, magnitude = x.double() @ layer.dense, x.double().abs() @ layer.dense.abs()
    # Each weight is rounded at most once, each fp32 addition may truncate, and the sum is rounded once.
    unit = UNIT_ROUNDOFF[x.dtype]
    before_rounding = (unit + layer.k * 2.0**-23) * magnitude
    bound = before_rounding + unit * (exact.abs() + before_rounding) + 2.0**-25
    assert ((layer(x) - exact).abs() <= bound).all()


@each_route
@pytest.mark.parametrize("m", [4, 40, 200])
@pytest.mark.parametrize("size", [1e5, 1e-12])
def test_bf16_never_passes_through_fp16(route, m, size):
    layer = Layer(1024, 1024, 128, route.device)
    x = layer.normal(m, BF16) * size
    with route.taken_by(layer, BF16):
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[BF16]


@each_route
@pytest.mark.parametrize("m", [1, 200])
def test_every_fp16_scale_reaches_bf16_unrounded(route, m):
    """Subnormal and negative ones too, against every code."""
    bits = torch.arange(0x7C00, dtype=torch.int16, device=route.device)
    scales = torch.cat([bits.view(FP16), -bits.view(FP16)])[None]
    codes = (torch.arange(32, device=route.device) % 16)[:, None].expand(-1, scales.shape[1])
    packed = pack(codes, scales, torch.zeros_like(codes[:1]))
    expected = (codes * scales.double()).to(BF16)
    with route.taken_by(Layer(32, 32, 32, route.device), BF16):
        for first in range(0, 16, m):
            rows = (first + torch.arange(m, device=route.device)) % 16
            assert_same(gemm(torch.eye(32, dtype=BF16, device=route.device)[rows], *packed), expected[rows])


@each_route
def test_a_nan_stays_in_its_own_row(route):
    layer = Layer(576, 192, 64, route.device, exact=True)
    with route.taken_by(layer, FP16):
        for m in 5, 50, 150:
            layer(layer.normal(256).fill_(float("nan")))  # leaves NaN behind in shared memory
            x = layer.small_integers(m)
            x[3, 70] = float("nan")
            y, clean = layer(x), torch.arange(m, device=route.device) != 3
            assert y[3].isnan().all()
            assert_same(y[clean], layer.expected(x[clean]))


def test_autocast_does_not_round_the_arithmetic(device):
    layer = Layer(256, 64, 64, device)
    x = layer.normal(5)
    with torch.autocast(device.type, BF16):
        y = layer(x)
    assert_same(y, layer(x))
