import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels_py import pack, quantize, unpack
from support import BF16, FP16, assert_same, refused


def test_a_gemm_word_worked_out_on_paper():
    codes = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]])
    qweight, _, qzeros = pack(codes, torch.ones(1, 16, dtype=FP16), codes.flip(1))
    assert qweight.tolist() == [[0x75316420, 0xFDB9ECA8 - 2**32]]
    assert qzeros.tolist() == [[0x8ACE9BDF - 2**32, 0x02461357]]


def test_gemv_words_worked_out_on_paper():
    codes, scales, zeros = (
        torch.arange(16)[:, None],
        torch.tensor([[0.5], [2.0]]).half(),
        torch.tensor([[3], [9]]),
    )
    qweight, scales, qzeros = pack(codes, scales, zeros, layout="gemv")
    assert qweight.tolist() == [[0x76543210, 0xFEDCBA98 - 2**32]]
    assert (scales.tolist(), qzeros.tolist()) == ([[0.5, 2, 0, 0, 0, 0, 0, 0]], [[0x93]])


@pytest.mark.parametrize(
    ("k", "group_size", "padded"),
    [(11008, 128, 88), (320, 64, 16), (1088, 64, 32), (64, 32, 32), (512, 256, 8)],
)
def test_the_gemv_layouts_pad_their_groups(k, group_size, padded):
    zeros = torch.ones(k // group_size, 4).int()
    values = torch.ones(k, 4).int(), zeros.half(), zeros
    assert [t.shape for t in pack(*values, layout="gemv")] == [(4, k // 8), (4, padded), (4, padded // 8)]
    assert [t.shape for t in pack(*values, layout="gemv_fast")] == [(1, k), (padded, 4), (padded, 4)]


def test_gemv_fast_words_worked_out_on_paper():
    codes = torch.zeros(128, 8).int()
    codes[[0, 8, 16, 24], 0] = torch.tensor([1, 2, 3, 12]).int()
    codes[1, 0], codes[39, 1], codes[64 + 32 + 8 + 2, 7] = 5, 6, 7
    scales, zeros = torch.full((1, 8), 1 + 2**-10).half(), torch.full((1, 8), 3)
    qweight, _, qzeros = pack(codes, scales, zeros, layout="gemv_fast")
    assert qweight.dtype == torch.int16
    assert {(row, word): int(qweight[row, word]) for row, word in qweight.nonzero().tolist()} == {
        (0, 0): 0xC321 - 2**16,
        (0, 1): 0x0005,
        (0, 16 + 8 + 7): 0x0006,
        (1, 64 + 48 + 8 + 2): 0x0070,
    }
    # 3 + 3 * 2^-10 is halfway between two float16 numbers, and rounds to the even one.
    assert qzeros.tolist() == [[-3 - 2**-8] * 8] + [[0] * 8] * 7


def test_gptq_words_worked_out_on_paper():
    codes, zeros = torch.arange(16)[:, None].expand(16, 8), torch.tensor([[0, 1, 2, 0, 0, 15, 8, 4]])
    qweight, scales, qzeros = pack(codes, torch.ones(1, 8).half(), zeros, layout="gptq")
    assert qweight.tolist() == [[0x76543210] * 8, [0xFEDCBA98 - 2**32] * 8]
    assert qzeros.tolist() == [[0x37EFF10F]]
    assert unpack(qweight, scales, qzeros, layout="gptq").zeros.tolist() == zeros.tolist()


@given(
    layout=st.sampled_from(["gemv", "gemv_fast", "gptq"]),
    groups=st.sampled_from([2, 6, 10, 34]),
    group_size=st.sampled_from([32, 64, 128, 160]),
    n=st.sampled_from([0, 8, 40]),
    dtype=st.sampled_from([FP16, BF16]),
)
def test_unpack_undoes_pack(layout, groups, group_size, n, dtype):
    codes = torch.randint(16, (groups * group_size, n), dtype=torch.uint8)
    zeros = torch.randint(16, (groups, n), dtype=torch.uint8)
    scales = (torch.rand(zeros.shape) - 2).to(dtype)
    packed = pack(codes, scales, zeros, layout=layout)
    assert_same(unpack(*packed, layout=layout, group_size=group_size), (codes, scales, zeros))


@pytest.mark.parametrize("layout", ["gemv", "gemv_fast"])
def test_unpack_does_not_guess_a_group_size(layout):
    packed = pack(torch.ones(1024, 4).int(), torch.ones(4, 4).half(), torch.ones(4, 4).int(), layout=layout)
    with refused(
        "group_size: expected one of [128, 256, 512, 1024], since the shapes fit each of them, got None"
    ):
        unpack(*packed, layout=layout)
    with pytest.raises(ValueError, match="scales: expected shape"):
        unpack(*packed, layout=layout, group_size=64)
    with pytest.raises(ValueError, match=r"scales: expected a padded .* for each group of K = 1024"):
        unpack(packed.qweight, packed.scales[:3, :3], packed.qzeros, layout=layout)


@pytest.mark.parametrize(
    ("layout", "k", "n", "scale", "message"),
    [
        ("gemv", 12, 8, 1, "codes: expected shape [K, N] with K a positive multiple of 8, got [12, 8]"),
        ("gemv_fast", 32, 8, 1, "with K a positive multiple of 64 and N of 4, got [32, 8]"),
        ("gemv_fast", 64, 6, 1, "with K a positive multiple of 64 and N of 4, got [64, 6]"),
        ("gemv_fast", 64, 8, 5000, "products with the zero points that fit float16, got NaN or infinity"),
        ("gptq", 8, 4, 1, "codes: expected shape [K, N] with K > 0 and both multiples of 8, got [8, 4]"),
        ("exl2", 64, 8, 1, "layout: expected one of gemm, gemv, gemv_fast, gptq, got 'exl2'"),
    ],
)
def test_each_layout_has_its_own_limits(layout, k, n, scale, message):
    with refused(message):
        pack(torch.ones(k, n).int(), torch.full((1, n), scale).half(), torch.full((1, n), 15), layout=layout)


@given(
    experts=st.sampled_from([(), (1,), (3,)]),
    groups=st.integers(1, 4),
    group_size=st.integers(1, 40),
    words=st.integers(0, 5),
)
def test_unpack_undoes_pack_with_experts(experts, groups, group_size, words):
    codes = torch.randint(16, (*experts, groups * group_size, 8 * words), dtype=torch.uint8)
    zeros = torch.randint(16, (*experts, groups, 8 * words), dtype=torch.uint8)
    scales = torch.rand(zeros.shape).half()
    assert_same(unpack(*pack(codes, scales, zeros)), (codes, scales, zeros))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("codes", torch.full((4, 8), 16), "codes: expected values from 0 to 15, got 16 to 16"),
        ("zeros", torch.full((2, 8), -1), "zeros: expected values from 0 to 15"),
        ("codes", torch.zeros(4, 8), "codes: expected an integer dtype, got float32"),
        ("codes", torch.zeros(4, 12).int(), "N a multiple of 8"),
        ("zeros", torch.zeros(1, 8).int(), r"zeros: expected shape \[2, 8\], got \[1, 8\]"),
        ("scales", torch.ones(3, 8).half(), "divides K = 4"),
        ("scales", torch.ones(2, 8), "scales: expected float16 or bfloat16"),
    ],
)
def test_pack_refuses_what_the_layout_cannot_hold(name, value, message):
    good = {
        "codes": torch.zeros(4, 8).int(),
        "scales": torch.ones(2, 8).half(),
        "zeros": torch.zeros(2, 8).int(),
    }
    with pytest.raises(ValueError, match=message):
        pack(**good | {name: value})


@given(
    group_size=st.sampled_from([1, 16, 64, -1]),
    size=st.sampled_from([1e-9, 1e-5, 0.02, 300.0]),
    shift=st.sampled_from([0, 5, -5]),
    scale_dtype=st.sampled_from([FP16, BF16]),
)
def test_quantize_moves_no_weight_more_than_half_a_step(group_size, size, shift, scale_dtype):
    weight = (torch.randn(24, 128).T + shift) * size
    weight[5] = 0
    before = weight.clone()
    codes, scales, zeros = quantize(weight, group_size, scale_dtype=scale_dtype)
    step, zero = (t.double().repeat_interleave(128 // len(t), 0) for t in (scales, zeros))
    restored = (codes - zero) * step
    assert ((restored - weight).abs() <= step * (0.5 + 2**-19)).all()  # the quotient is rounded to fp32
    assert (restored[5] == 0).all()
    assert_same(weight, before)


def test_quantize_uses_all_sixteen_levels():
    column = torch.arange(-5.0, 11.0) / 4
    codes, scales, zeros = quantize(torch.stack([column, torch.zeros(16)], 1), 16)
    assert (codes.T.tolist(), scales.tolist(), zeros.tolist()) == (
        [list(range(16)), [0] * 16],
        [[0.25, 2**-24]],
        [[5, 0]],
    )


@pytest.mark.parametrize(
    ("weight", "group_size", "message"),
    [
        (torch.ones(576, 8), 128, "group_size: expected -1 or a divisor of K = 576, got 128"),
        (torch.ones(8, 8), 0, "group_size"),
        (torch.ones(8), 8, "a floating-point matrix"),
        (torch.ones(8, 8).int(), 8, "a floating-point matrix"),
        (torch.tensor([[1.0], [float("nan")]]), 2, "finite values"),
        (torch.full((8, 8), 1e7), 8, "values that round within float16"),
        (torch.full((8, 8), 65504.0), 8, "values that round within float16"),
        (torch.full((8, 8), -2e5), 8, "values that round within float16"),
    ],
)
def test_quantize_refuses(weight, group_size, message):
    with pytest.raises(ValueError, match=message):
        quantize(weight, group_size)
