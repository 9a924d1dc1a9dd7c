import itertools

import pytest
import torch

import packers
from kernels_py import pack
from kinds import IRREGULAR, KINDS, LAYOUTS, ONE_WIDTH, PIPELINES, TILED, each_kind, each_layer, only
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    amid_poison,
    assert_same,
    each_dtype,
    each_route,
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
    (200, 37, 40),  # an odd N; rows of a GEMV qweight that are not aligned
    (384, 37, 128),
    (192, 36, 64),
    (128, 30, 128),  # rounded up to 8, these two would pass for multiples of 32
    (128, 60, 128),
    (320, 64, 128),  # a short last group
    (200, 32, 64),
    (192, 32, 8),
]


@each_route
@each_dtype
@each_layer(
    (LAYOUTS, LAYERS),
    (only("int8"), [(960, 64, 96), (1000, 288, 1000), (77, 64, 77), (35, 24, 5), (320, 64, 128)]),
    (only("int3", "fp8", "mxfp4", "nvfp4"), [(160, 96, 32), (48, 40, 16)]),
    (KINDS, [(576, 192, 64), (768, 72, 128)]),
    (only("act-order", "uneven", "gptq-v2"), [(320, 64, 128), (200, 32, 64), (96, 40, 16), (960, 64, 96)]),
)
def test_exact_products_match_bit_for_bit(route, dtypes, make):
    layer = make(route.device, dtypes[1], exact=True)
    matmul = layer.bind(*map(amid_poison, layer.packed))
    rows = layer.small_integers(329, dtypes[0])
    expected = layer.expected(rows)
    with route.taken_by(layer, dtypes[0]):
        for m in 1, 7, 16, 17, 33, 64, 100, 129, 329:
            x = amid_poison(rows[-m:])
            poison_next_output(m, layer.n, route.device)
            assert_same(matmul(x), expected[-m:], f"M = {m}")


@each_route
@each_dtype
@each_layer(
    (LAYOUTS, [(256, 288, 32), (384, 288, 64)]),
    (PIPELINES | IRREGULAR, [(768, 288, 128)]),
    (ONE_WIDTH, [(256, 96, 32), (256, 96, 128)]),
)
def test_identity_reproduces_the_dequantized_weights(route, dtypes, make):
    layer = make(route.device, dtypes[1])
    eye = torch.eye(layer.k, dtype=dtypes[0], device=route.device)
    expected = layer.dense.float().to(dtypes[0])  # only an 8-bit weight can be too long for fp32
    with route.taken_by(layer, dtypes[0]):
        for rows in 8, 32, layer.k:
            assert_same(torch.cat([layer(x) for x in eye.split(rows)]), expected, f"M = {rows}")


@each_route
@each_dtype
@each_kind(LAYOUTS | TILED)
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
def test_error_against_float64(route, dtypes, kind, m, k, n, group_size):
    layer = kind(k, n, group_size, route.device, dtypes[1])
    x = layer.normal(m, dtypes[0])
    with route.taken_by(layer, x.dtype):
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[x.dtype]


@each_kind(only("gemm", "gemv", "gptq"))
def test_error_in_bf16_when_few_weights_differ(device, kind):
    """Rounding so few to bf16 would take about one layer in fourteen past the limit."""
    for _ in range(100):
        layer = kind(8, 8, 8, device)
        x = layer.normal(512, BF16)
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[BF16]


@each_kind(only("exl2-2bit", "exl2-3bit"))
@pytest.mark.parametrize("k", [32, 1024])
def test_error_in_bf16_when_many_columns_share_one_groups_scales(device, kind, k):
    """Rounding the weights would take one layer in five, or in eleven, past the limit."""
    for _ in range(60):
        layer = kind(k, 64, k, device)
        x = layer.normal(300, BF16)
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[BF16]


@each_dtype
@each_kind(only("gemm", "gemv", "decode", "gptq"))
def test_error_when_x_has_a_mean(device, dtypes, kind):
    """Sums of codes and of zero points that were kept apart would now cancel."""
    layer = kind(2048, 512, 128, device, dtypes[1])
    for m in 8, 130:
        x = layer.normal(m, dtypes[0]) + 4
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[x.dtype]


@each_route
@each_kind(PIPELINES)
def test_bf16_never_passes_through_fp16(route, kind):
    layer = kind(1024, 1024, 128, route.device)
    with route.taken_by(layer, BF16):
        for m, size in itertools.product([4, 40, 200], [1e5, 1e-12]):
            x = layer.normal(m, BF16) * size
            assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[BF16], (m, size)


@each_route
@each_kind(only("gemm", "gemv", "decode", "gptq"))
@pytest.mark.parametrize("m", [1, 200])
def test_every_fp16_scale_reaches_bf16_unrounded(route, kind, m):
    """Subnormal and negative ones too, against every code."""
    bits = torch.arange(0x7C00, dtype=torch.int16, device=route.device)
    scales = torch.cat([bits.view(FP16), -bits.view(FP16)])[None]
    codes = (torch.arange(64, device=route.device) % 16)[:, None].expand(-1, scales.shape[1])
    layer = kind(64, 32, 64, route.device)
    matmul = layer.bind(*kind.pack(codes, scales, torch.zeros_like(codes[:1])))
    expected = (codes * scales.double()).to(BF16)
    with route.taken_by(layer, BF16):
        for first in range(0, 16, m):
            rows = (first + torch.arange(m, device=route.device)) % 16
            assert_same(matmul(torch.eye(64, dtype=BF16, device=route.device)[rows]), expected[rows])


@each_route
@each_dtype
@pytest.mark.parametrize("group_size", [32, 128])
def test_gemv_fast_adds_any_stored_offset(route, dtypes, group_size):
    """It need not be near a multiple of the scale, which may even be 0."""
    layer = KINDS["decode"](256, 64, group_size, route.device, dtypes[1], exact=True)
    scales = layer.scales * torch.randint_like(layer.scales, 2)
    offsets = torch.randint_like(scales, -100, 100) / 256
    matmul = layer.bind(*packers.gemv_fast(layer.codes, scales, offsets))
    dense = layer.codes * scales[layer.group_of_row].double() + offsets[layer.group_of_row]
    eye = torch.eye(layer.k, dtype=dtypes[0], device=route.device)
    with route.taken_by(layer, dtypes[0]):
        for rows in 8, 256:
            assert_same(torch.cat([matmul(x) for x in eye.split(rows)]), dense.to(dtypes[0]), f"M = {rows}")


@each_layer((only("act-order-v2", "exl2"), [(32768 + 128, 8, 128), (65536, 32, 128)]))
def test_int16_indices_are_unsigned(device, make):
    layer = make(device, exact=True)
    x = layer.small_integers(3)
    assert_same(layer(x), layer.expected(x))


@each_route
@each_kind(PIPELINES | only("uneven"))
def test_a_nan_stays_in_its_own_row(route, kind):
    layer = kind(576, 192, 64, route.device, exact=True)
    with route.taken_by(layer, FP16):
        for m in 5, 50, 150:
            layer(layer.normal(256).fill_(float("nan")))  # leaves NaN behind in shared memory
            x = layer.small_integers(m)
            x[3, 70] = float("nan")
            y, clean = layer(x), torch.arange(m, device=route.device) != 3
            assert y[3].isnan().all()
            assert_same(y[clean], layer.expected(x[clean]))


@each_route
def test_gemv_fast_scales_and_offsets_from_all_over_float16(route):
    """Every magnitude of scale meets every magnitude of offset, zero and subnormals included."""
    magnitudes = torch.tensor([0, *(2.0**exponent for exponent in range(-24, 16, 3)), 2.0**14])
    scales, offsets = torch.cartesian_prod(magnitudes, -magnitudes).T.mul(1.5).half()[:, None]
    codes = torch.randint(16, (128, scales.numel())).where(scales < 2**12, torch.arange(128)[:, None] % 2)
    layer = KINDS["decode"](128, scales.numel(), 128, route.device)
    qweight = pack(codes, torch.ones_like(scales), torch.zeros_like(codes[:1]), layout="gemv_fast").qweight
    padded = (torch.nn.functional.pad(rows, (0, 0, 0, 7)) for rows in (scales, offsets))
    matmul = layer.bind(*(tensor.to(route.device) for tensor in (qweight, *padded)))
    expected = (codes * scales.double() + offsets.double()).half()
    # No checkpoint has an offset with bits below 2^-15 of its scale. Those are rounded off, and no others.
    spacing = scales.double() / 1.5 * 2**-15
    allowed = torch.where(offsets.double().fmod(spacing).nan_to_num(0) == 0, 0, spacing / 2)
    assert (allowed == 0).sum() > 180
    eye = torch.eye(128, dtype=FP16, device=route.device)
    with route.taken_by(layer, FP16):
        for m in 8, 32, 128:
            got = torch.cat([matmul(rows) for rows in eye.split(m)]).cpu()
            assert ((got.double() - expected).abs() <= allowed).all(), f"M = {m}"
