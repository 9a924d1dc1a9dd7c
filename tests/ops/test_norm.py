import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import FP32, INF, NAN, Norm, NormOfSum, SummedNorm, each_float
from kernels_py import rms_norm
from support import BF16, FP16, assert_same

VECTOR_WIDTHS = [8, 64, 128, 256, 264, 576, 1024, 2056, 3584, 4096, 5120, 8192, 8200, 16384, 28672, 32776]
RAGGED_WIDTHS = [1, 2, 3, 4, 7, 12, 31, 33, 100, 255, 1023, 1025, 4097, 4100, 8191, 16387]
VERY_WIDE = [65536, 65537, 70000, 2**18 + 8]


@each_float
@pytest.mark.parametrize(
    "widths", [VECTOR_WIDTHS, RAGGED_WIDTHS, VERY_WIDE], ids=["vector", "ragged", "wide"]
)
@pytest.mark.parametrize("call", [Norm, SummedNorm, NormOfSum])
def test_every_width(device, dtype, widths, call):
    for width in widths:
        for rows in 1, 3:
            call(device, (1, rows, width), dtype).verify()


@each_float
@pytest.mark.parametrize("add_one", [False, True])
def test_the_public_function_with_and_without_a_residual(device, dtype, add_one):
    x, residual, weight, eps, _ = SummedNorm(device, (2, 3, 520), dtype).arguments.values()
    total = x + residual
    y = rms_norm(x, weight, eps, residual=residual, add_one=add_one)
    assert_same(residual, total)
    Norm.check([y], total, weight.float() + add_one, None, eps)
    assert_same(rms_norm(total, weight, eps, add_one=add_one), y)


def test_one_is_added_to_the_weight_before_any_rounding(device):
    """In bfloat16, 1 + 2^-9 would be 1."""
    x = torch.linspace(1, 2, 4096, device=device).to(BF16)
    weight = torch.full_like(x, 2**-9)
    Norm.check([rms_norm(x, weight, 0.0, add_one=True)], x, weight.double() + 1, None, 0.0)


@each_float
@pytest.mark.parametrize("changes", [{"third": None}, {"gives_sum": False}], ids=str)
def test_a_sum_of_two_and_one_that_is_not_kept(device, dtype, changes):
    NormOfSum(device, (70, 520), dtype, **changes).verify()


def test_the_residual_may_be_x(device):
    x, _, weight, eps, _ = SummedNorm(device, (3, 520)).arguments.values()
    doubled = 2 * x
    assert_same(rms_norm(x, weight, eps, residual=x), rms_norm(doubled, weight, eps))
    assert_same(x, doubled)


@each_float
@pytest.mark.parametrize("shape", [(70001, 8), (66000, 3), (4099, 128), (1201, 520), (531, 4096)], ids=str)
def test_many_rows(device, dtype, shape):
    Norm(device, shape, dtype).verify()


@pytest.mark.parametrize("shape", [(96,), (5, 96), (2, 3, 4, 5, 16), (3, 0), (0,)], ids=str)
def test_any_rank(device, shape):
    Norm(device, shape).verify()


@each_float
@pytest.mark.parametrize("width", [8, 100, 520, 4096, 8200, 65544, 70001])
def test_every_element_counts_once(device, dtype, width):
    """One element is lost in the rounding of a wide row, unless it is the only one."""
    edges = [edge + side for edge in (0, width, *(2**power for power in range(2, 17))) for side in (-1, 0)]
    places = sorted({place for place in edges if 0 <= place < width})
    call = Norm(device, (len(places), width), dtype)
    call["x"].zero_()[range(len(places)), places] = 3
    call.verify()


@each_float
@pytest.mark.parametrize("eps", [0.0, 1e-12, 1e-5, 0.5, 2])
def test_eps_is_added_under_the_root(device, dtype, eps):
    call = Norm(device, (4, 256), dtype, eps)
    call["x"].mul_(1e-3)
    call["x"][2] = 0  # NaN without eps, and otherwise zeros
    call.verify()


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 6e4), (FP16, 1e-6), (BF16, 1e15), (BF16, 1e-15)], ids=str)
def test_squares_outside_the_range_of_fp16(device, dtype, size):
    call = Norm(device, (3, 1024), dtype, 0.0)
    call["x"].uniform_(-1, 1).mul_(size)
    call.verify()


@each_float
@pytest.mark.parametrize("width", [128, 101])
def test_only_fp16_saturates(device, dtype, width):
    call = Norm(device, (4, width), dtype)
    call["weight"].fill_(60000)
    [out] = call.verify()
    if dtype == FP16:
        assert (out.min(), out.max()) == (-64512, 64512)
    else:
        assert min(-out.min(), out.max()) > 100000


@each_float
@pytest.mark.parametrize("width", [8, 37, 4096])
def test_nan_and_infinity_stay_in_their_rows(device, dtype, width):
    call = Norm(device, (6, width), dtype)
    call["x"][1, -1], call["x"][4, 0] = NAN, -INF
    [out] = call.verify()
    assert out.isnan().sum(1).tolist() == [0, width, 0, 0, 1, 0]


@each_float
@pytest.mark.parametrize("shape", [(3, 128), (40, 4096), (5, 1001), (2, 70000)], ids=str)
def test_out_may_be_x(device, dtype, shape):
    call = Norm(device, shape, dtype)
    x = call["x"].clone()
    call.verify(x=x, out=x)


@pytest.mark.parametrize("shift", [-5 * 256, -8, 1, 8, 256, 5 * 256])
def test_out_may_overlap_x(device, shift):
    rows = 20000 if device.type == "cuda" else 20  # some blocks end before others start
    call = Norm(device, (rows, 256))
    memory = torch.randn((rows + 10) * 256, device=device).half()
    x, out = (memory[5 * 256 + start :][: rows * 256].view(rows, 256) for start in (0, shift))
    call.verify(x=x, out=out)


def test_out_may_hold_the_weight(device):
    call = Norm(device, (20000 if device.type == "cuda" else 20, 256))
    out = torch.randn_like(call["x"])
    call.verify(weight=out[0], out=out)


def test_rows_that_overlap(device):
    call = Norm(device, (9, 128))
    for x in call["x"][:1].expand(9, -1), call["x"].as_strided((9, 128), (8, 1)):
        call.verify(x=x, weight=call["weight"][:1].expand(128))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    rows=st.integers(1, 70),
    units=st.integers(1, 700),
    unit=st.sampled_from([1, 4, 8]),
    dtype=st.sampled_from([FP16, BF16, FP32]),
)
def test_any_shape(where, rows, units, unit, dtype):
    torch.manual_seed(0)
    Norm(where, (rows, units * unit), dtype).verify()
