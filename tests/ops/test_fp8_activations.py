"""The matmuls with FP8 activations. On the CPU, these tests hold the simulation to the same oracle."""

import pytest
import torch

import kinds
from calls import TINY, assert_rounded_once, bits_of
from fp8_calls import (
    ALWAYS,
    ERROR_OF_THE_SUMS,
    KINDS,
    LAST_PLACE,
    LEAST_ERROR,
    LOST_PLACES,
    MOST_ERROR,
    WHERE_FASTER,
    Fp8Weights,
    assert_within_the_bound,
    exact_rows,
    has_fp8,
    number_of,
    op_of,
    quantized,
    simulated,
    skip_without_fp8,
)
from kernels_py import find_solutions, force_main_loop, force_solution
from matmul_calls import assert_gated
from number_types import Matrix, every_code, power_of_two
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    Layer,
    amid_poison,
    assert_same,
    each_dtype,
    poison_next_output,
    refused,
    relative_error,
)
from views import VIEWS

SHAPES = [  # K, N and the group size
    (1024, 256, 128),
    (352, 96, 32),
    (576, 288, 64),
    (480, 160, 96),
    (768, 32, 256),
    (640, 416, 640),
    (200, 64, 200),
    (328, 96, 128),  # a short last group
]
each_kind = kinds.each_kind(KINDS)
each_x_dtype = pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])


@pytest.fixture
def device(device):
    skip_without_fp8(device)
    return device


@pytest.fixture
def hopper():
    skip_without_fp8("cuda")
    return torch.device("cuda")


def on_every_plan(multiply, x, **fusion):
    """Gives each one's description and result."""
    if not x.is_cuda:
        yield "the simulation", multiply(x, **fusion)
        return
    plans, shape = find_solutions(multiply, x, **fusion), multiply(x, **fusion).shape
    assert plans
    for index, plan in enumerate(plans):
        with force_solution(index):
            poison_next_output(*shape, x.device)
            y = multiply(x, **fusion)
        yield f"M = {len(x)}: {plan}", y


def holding(kind, codes, scales, zeros, device):
    """A layer with these very weights, in equal groups."""
    (k, n), size = codes.shape, len(codes) // len(scales)
    layer, (codes, scales, zeros) = kind(k, n, size, device), (t.to(device) for t in (codes, scales, zeros))
    layer.scales, layer.packed = scales, layer.pack(codes, scales, zeros)
    layer.dense = (codes - zeros[layer.group_of_row]) * scales[layer.group_of_row].double()
    return layer


def holding_fp8(matrix, device):
    layer = Fp8Weights(*matrix.codes.shape, len(matrix.codes) // len(matrix.scales), device)
    layer.packed, layer.dense = layer.holding(Matrix(matrix.codes.to(device), matrix.scales.to(device)))
    return layer


@each_dtype
@kinds.each_layer((KINDS, SHAPES))
def test_exact_sums_on_every_plan(device, make, dtypes):
    layer = make(device, dtypes[1], exact=True)
    multiply = op_of(layer)
    for m in 1, 131, 300:
        x = amid_poison(exact_rows(layer, m, dtypes[0]))
        expected = layer.expected(x)
        for plan, y in on_every_plan(multiply, x):
            assert_same(y, expected, plan)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("m", "k", "n"), [(2100, 512, 4128), (260, 8192, 544)], ids=["waves", "deep"])
def test_exact_sums_over_several_waves_and_splits(hopper, kind, m, k, n):
    layer = kind(k, n, 128, hopper, exact=True)
    expected = layer.expected(x := exact_rows(layer, m))
    for plan, y in on_every_plan(op_of(layer), x):
        assert_same(y, expected, plan)


def test_uneven_groups_are_padded_with_zeros(device):
    layer = kinds.Uneven(512, 64, 64, device, exact=True)
    expected = layer.expected(x := exact_rows(layer, 70))
    for plan, y in on_every_plan(op_of(layer), x):
        assert_same(y, expected, plan)


@each_kind
@each_x_dtype
def test_bias_residual_and_gates_come_after_the_scale_of_the_row(device, kind, dtype):
    layer = kind(512, 160, 128, device, exact=True)
    multiply, x = op_of(layer), exact_rows(layer, 150, dtype)
    bias, residual = (torch.randint(-8, 9, (*rows, layer.n)).to(x) for rows in ([], [len(x)]))
    sums = x.double() @ layer.dense
    for fusion in {"bias": bias}, {"residual": residual}, {"bias": bias, "residual": residual}:
        expected = (sums + sum(fusion.values())).to(dtype)
        for plan, y in on_every_plan(multiply, x, **fusion):
            assert_same(y, expected, f"{list(fusion)}, {plan}")
    for gate, name in enumerate(["silu", "gelu_tanh"], 1):
        for _, y in on_every_plan(multiply, x / 16, bias=bias, gate=gate):
            assert_gated(y, sums / 16 + bias, name)


@each_dtype
@each_kind
def test_every_code_and_zero_point(device, kind, dtypes):
    rows, columns = torch.arange(256)[:, None], torch.arange(64)
    if kind is Fp8Weights:
        layer = holding_fp8(every_code("fp8", 256, 64, 128), device)
    else:
        scales = 2.0 ** -((rows[:2] + columns) % 5)
        codes, zeros = (rows + 3 * columns + rows // 16) % 16, (5 * rows[:2] + columns) % 16
        layer = holding(kind, codes, scales.to(dtypes[1]), zeros, device)
    x = 7 * torch.eye(256, dtype=dtypes[0], device=device)
    assert_same(op_of(layer)(x), layer.expected(x))


@each_x_dtype
@pytest.mark.parametrize("name", ["gemm", "gptq", "fp8"])
def test_x_gets_the_oracles_codes(device, name, dtype):
    """One value of each row meets a weight of 1. The row's largest lies in another group, and meets 0."""
    is_first, ones = (torch.arange(256) < 128).long()[:, None].expand(256, 32), torch.ones(2, 32)
    if name == "fp8":
        layer = holding_fp8(Matrix((0x38 * is_first).byte(), ones), device)
    else:
        layer = holding(KINDS[name], 8 + is_first, ones.half(), 8 * ones.long(), device)
    largest = 64 + 4000 * torch.rand(8192)
    values = largest * (2 * torch.rand(8192) - 1) * 2.0 ** -torch.randint(18, [8192])
    # Every tie between two codes: the odd multiples of half a step.
    ties = torch.arange(1, 32, 2) * 2.0 ** torch.arange(-10, 5)[:, None]
    ties = ties[ties < 448]
    values[: len(ties)], largest[: len(ties)] = ties, 448
    x, rows = torch.zeros(8192, 256), torch.arange(8192)
    x[rows, rows % 128], x[rows, 128 + rows * 5 % 128] = values, largest * (1 - 2 * (rows % 2))
    x = x.to(device, dtype)
    codes, scales = quantized(x)
    expected = (codes[:, :128].sum(1, keepdim=True) * scales).float().to(dtype)
    assert_same(op_of(layer)(x), expected.expand(-1, 32))


@each_dtype
@each_kind
@pytest.mark.parametrize(("k", "group_size"), [(576, 64), (2048, 32), (4096, 128), (4096, 4096)])
def test_gaussian_data(device, kind, dtypes, k, group_size):
    layer = kind(k, 96, group_size, device, dtypes[1])
    y = op_of(layer)(x := layer.normal(150, dtypes[0]))
    assert_within_the_bound(y, layer, x)
    errors = relative_error(y, simulated(layer, x)), relative_error(y, x.double() @ layer.dense)
    print("from the simulation {:.2e}, from the true product {:.2e}".format(*errors))
    assert errors[0] < ERROR_LIMITS[x.dtype] + ERROR_OF_THE_SUMS[number_of(layer)]
    assert LEAST_ERROR < errors[1] < MOST_ERROR


@each_kind
def test_a_long_sum_of_one_sign_does_not_stall(device, kind):
    """Left to the tensor cores, the sum would soon outgrow its terms by more than their 13 bits."""
    k = 2**16
    if kind is Fp8Weights:
        layer = holding_fp8(Matrix(torch.full((k, 32), 0x38).byte(), torch.full((1, 32), 2.0**-8)), device)
    else:
        scales = torch.full((1, 32), 2.0**-8).half()
        layer = holding(kind, torch.full((k, 32), 9), scales, torch.full((1, 32), 8), device)
    x = torch.ones(3, k, dtype=FP16, device=device)
    x[:, 0] = 7
    for plan, y in on_every_plan(op_of(layer), x):
        assert_same(y, layer.expected(x), plan)


@each_dtype
@pytest.mark.parametrize("name", ["gemm", "gptq"])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_any_run_of_scales_leaves_the_largest_sums_in_range(device, name, dtypes, group_size):
    """Every code is as far from its zero point, and every x as large, as can be. Each warp has one course."""
    groups = torch.arange(2048 // group_size)[:, None]
    courses = [
        groups * 0,
        -(groups % 6),
        -groups % 6 - 5,
        -(groups % 2) * 5,
        -(groups // 3 % 2) * 2,
        -(groups // 5 % 2) * 6,
    ]
    scales = (2.0 ** (torch.cat(courses, 1) - 8)).repeat(1, 3)
    scales[:, 6:12] *= 1 - 2 * (groups % 2)
    scales[:, 12:] *= groups % 3 > 0
    scales = scales.repeat_interleave(32, 1).to(dtypes[1])
    layer = holding(
        KINDS[name], torch.full((2048, 576), 15), scales, torch.zeros(scales.shape).long(), device
    )
    x = torch.full((130, 2048), 7, dtype=dtypes[0], device=device)
    for plan, y in on_every_plan(op_of(layer), x):
        assert y.isfinite().all(), plan
        slack = (LOST_PLACES["int4"] - 1024) * LAST_PLACE  # the products have too few bits to lose any
        assert_rounded_once(y, x.double() @ layer.dense, slack * x.double() @ layer.dense.abs())


@pytest.mark.parametrize(("dtype", "span"), [(FP16, (-24, 1)), (BF16, (-130, 112))], ids=["fp16", "bf16"])
def test_a_group_keeps_its_bits_beside_any_other_scale(device, dtype, span):
    """Each row of x meets one group, so the others add nothing."""
    scales = (power_of_two(torch.randint(*span, (16, 64))) * (1 + torch.rand(16, 64))).to(dtype)
    layer = holding(Layer, torch.randint(16, (1024, 64)), scales, torch.randint(16, (16, 64)), device)
    x = layer.normal(160, dtype) * (layer.group_of_row == torch.arange(160, device=device)[:, None] % 16)
    y, expected = op_of(layer)(x), simulated(layer, x)
    codes, row_scales = quantized(x)
    size = (codes * row_scales).abs().sum(1, keepdim=True) * scales.to(device)[
        torch.arange(160) % 16
    ].double()
    assert_rounded_once(y, expected, LOST_PLACES["int4"] * LAST_PLACE * size + TINY)


@pytest.mark.parametrize("growth", [2, 16])
def test_scales_that_grow_steadily_erase_no_group(device, growth):
    scales = (2.0**-14 * growth ** torch.arange(8.0))[:, None].expand(8, 32).half()
    layer = holding(Layer, torch.full((1024, 32), 9), scales, torch.full((8, 32), 8), device)
    x = torch.zeros(3, 1024, dtype=FP16, device=device)
    x[:, 0] = 7
    for plan, y in on_every_plan(op_of(layer), x):
        assert_same(y, layer.expected(x), plan)


@each_kind
@each_x_dtype
def test_outliers_and_tokens_of_zeros(device, kind, dtype):
    layer = kind(512, 64, 128, device)
    x = layer.normal(140, dtype)
    x[0::4, 5], x[1::8, 300], x[2::4] = 60000, -60000, 0
    y = op_of(layer)(x)
    assert y.isfinite().all()
    assert not y[2::4].any()
    assert_within_the_bound(y, layer, x)


@each_kind
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(BF16, [-130, -110, -100, -90, -40, 40, 100, 110]), (FP16, [-24, -18, -10, 8])],
    ids=["bf16", "fp16"],
)
def test_tiny_and_huge_rows(device, kind, dtype, exponents):
    layer = kind(256, 64, 128, device)
    sizes = power_of_two(torch.tensor(exponents, device=device)).repeat(4)[:, None]
    y = op_of(layer)(x := (layer.normal(len(sizes), torch.float64) * sizes).to(dtype))
    assert y.isfinite().all()
    assert_within_the_bound(y, layer, x)


@each_kind
@each_x_dtype
def test_infinity_or_nan_spoils_its_own_row_alone(device, kind, dtype):
    layer = kind(256, 64, 128, device, exact=True)
    expected = layer.expected(x := exact_rows(layer, 140, dtype))
    x[3, 0], x[64, 255], x[139, 100] = torch.inf, torch.nan, -torch.inf
    expected[[3, 64, 139]] = torch.nan
    torch.testing.assert_close(op_of(layer)(x), expected, rtol=0, atol=0, equal_nan=True)


@each_kind
@pytest.mark.parametrize("mode", [WHERE_FASTER, ALWAYS])
def test_no_rows(device, kind, mode):
    layer = kind(256, 64, 128, device)
    assert op_of(layer)(layer.normal(0), mode).shape == (0, 64)


@each_kind
def test_few_rows_keep_the_bits_of_16_bit_activations(device, kind):
    layer = kind(1024, 512, 128, device)
    multiply = op_of(layer)
    for m in (1, 12, 32) if device.type == "cuda" else (1, 300):  # FP8 is never faster on a CPU
        plain = multiply(x := layer.normal(m), 0)
        assert_same(multiply(x, WHERE_FASTER), plain)
        assert not multiply(x, ALWAYS).equal(plain)


@pytest.mark.gpu
@each_kind
def test_many_rows_take_fp8(hopper, kind):
    layer = kind(4096, 4096, 128, hopper)
    multiply, x = op_of(layer), layer.normal(2048)
    plain, y = multiply(x, 0), multiply(x, WHERE_FASTER)
    assert_same(y, multiply(x, ALWAYS))
    assert not y.equal(plain)
    assert_same(multiply(x, 0), plain)  # no mode takes another's plan from the cache


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("n", "group_size", "loop"), [(72, 128, None), (64, 16, None), (64, 128, "mma")])
def test_what_the_kernel_cannot_take_stays_in_16_bits_or_is_refused(hopper, kind, n, group_size, loop):
    layer = kind(256, n, group_size, hopper)
    multiply, x = op_of(layer), layer.normal(1000)
    with force_main_loop(loop):
        assert_same(multiply(x, WHERE_FASTER), multiply(x, 0))
        with pytest.raises(ValueError, match=r"FP8|activations"):
            multiply(x, ALWAYS)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("mode", [WHERE_FASTER, ALWAYS])
def test_another_gpu_refuses_it(kind, mode):
    if has_fp8("cuda"):
        pytest.skip("needs a GPU without wgmma")
    layer = kind(256, 64, 128, "cuda")
    with pytest.raises(ValueError, match="FP8 activations need a Hopper GPU"):
        op_of(layer)(layer.normal(1), mode)


def test_the_simulation_takes_any_shape():
    layer = Layer(100, 24, 20, "cpu")
    assert_within_the_bound(op_of(layer)(x := layer.normal(5)), layer, x)


@each_kind
@pytest.mark.parametrize("mode", [-1, 3, 2**32 + 1])
def test_another_mode_is_refused_last(device, kind, mode):
    layer = kind(256, 64, 128, device)
    with refused(f"activations: expected 0, 1 or 2, got {mode}"):
        op_of(layer)(layer.normal(2), mode)
    with refused("gate: expected 0, 1 or 2, got 3"):
        op_of(layer)(layer.normal(2), mode, gate=3)


@pytest.mark.parametrize("name", [name for name in kinds.TILED if name != "fp8"])
def test_other_number_types_are_refused(device, name):
    layer = kinds.TILED[name](256, 64, 128, device)
    for mode, expected in (1, "0, for this number type"), (2, "0, for this number type"), (3, "0, 1 or 2"):
        with refused(f"activations: expected {expected}, got {mode}"):
            op_of(layer)(layer.normal(2), mode)


@each_kind
def test_reruns_and_strided_x_give_the_same_bits(device, kind):
    layer = kind(1024, 160, 128, device)
    multiply, x = op_of(layer), layer.normal(140)
    for (plan, first), (_, second) in zip(*(list(on_every_plan(multiply, x)) for _ in range(2)), strict=True):
        assert_same(first, second, plan)
    before, y = x.clone(), multiply(x)
    for name, view in VIEWS.items():
        assert_same(multiply(view(x)), y, name)
    assert_same(bits_of(x), bits_of(before))


@pytest.mark.gpu
@each_kind
def test_a_graph_of_dependent_calls_follows_its_input(hopper, kind):
    """Each call quantizes what the one before has just written, into scratch memory that it has just read."""
    layer = kind(1024, 1024, 128, hopper)
    multiply, x = op_of(layer), layer.normal(300, BF16)

    def chain(x, between=lambda: None):
        for _ in range(6):
            x = multiply(x)
            between()
        return x

    chain(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(x)
    for _ in range(5):
        expected = chain(x.normal_(), torch.cuda.synchronize)
        graph.replay()
        assert_same(y, expected)
        assert_same(chain(x), expected)
