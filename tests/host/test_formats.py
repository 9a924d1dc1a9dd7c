import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels_py import pack, quantize, unpack
from support import BF16, FP16, assert_same


def test_a_word_worked_out_on_paper():
    codes = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]])
    qweight, _, qzeros = pack(codes, torch.ones(1, 16, dtype=FP16), codes.flip(1))
    assert qweight.tolist() == [[0x75316420, 0xFDB9ECA8 - 2**32]]
    assert qzeros.tolist() == [[0x8ACE9BDF - 2**32, 0x02461357]]


@given(
    experts=st.sampled_from([(), (1,), (3,)]),
    groups=st.integers(1, 4),
    group_size=st.integers(1, 40),
    words=st.integers(0, 5),
)
def test_unpack_undoes_pack(experts, groups, group_size, words):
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
        [[0.25, 0]],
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
