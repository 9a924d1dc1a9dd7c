import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels_py import pack_exl2
from support import FP16, assert_same, refused

WIDTHS = (2, 3, 4, 5, 6, 8)


def read(packed):
    """W and each weight's scale in float64, from the format's definition, with each stream a Python int."""
    widths, starts = packed.q_groups.view(-1, 2).T.tolist()
    units = (packed.q_scale_max / 256).tolist()
    columns = []
    for n, words in enumerate(packed.q_weight.T.tolist()):
        column = []
        for group, (bits, start, end) in enumerate(
            zip(widths, starts, [*starts[1:], len(words)], strict=True)
        ):
            stream = sum(word % 2**32 << 32 * i for i, word in enumerate(words[start:end]))
            scale = ((int(packed.q_scale[group, n // 8]) >> 4 * (n % 8)) % 16 + 1) ** 2 * units[group]
            codes = [(stream >> shift) % 2**bits for shift in range(0, 32 * (end - start), bits)]
            column += [((code - 2 ** (bits - 1)) * scale, scale) for code in codes]
        columns.append(column)
    return torch.tensor(columns, dtype=torch.float64).permute(2, 1, 0)[:, packed.q_invperm.cpu()]


def test_a_matrix_worked_out_on_paper(device):
    ramp = torch.arange(32.0, device=device) % 8 - 4
    ramp[7] = 3.5  # the most that 3 bits reach with a scale of 1
    packed = pack_exl2(torch.stack([ramp, ramp / 4], 1), [3])
    # Codes 0 to 7 are the 24 bits 0xFAC688, four times over. The padding's code 4 is 0x924924.
    ramp_words, padding_words = [0x88FAC688, 0xC688FAC6, 0xFAC688FA], [0x24924924, 0x49249249, 0x92492492]
    assert (packed.q_weight.T.long() % 2**32).tolist() == [ramp_words] * 2 + [padding_words] * 30
    assert packed.q_scale.tolist() == [[0xFFFFFF7F - 2**32, -1, -1, -1]]
    assert (packed.q_scale_max.tolist(), packed.q_groups.tolist()) == ([1], [3, 0])
    assert packed.q_invperm.tolist() == list(range(32))
    assert {name: tensor.dtype for name, tensor in packed._asdict().items()} == {
        "q_weight": torch.int32,
        "q_invperm": torch.int32,
        "q_scale": torch.int32,
        "q_scale_max": FP16,
        "q_groups": torch.int16,
    }
    assert {tensor.device for tensor in packed} == {ramp.device}


@given(
    bits=st.lists(st.sampled_from(WIDTHS), min_size=1, max_size=4),
    sizes=st.tuples(*[st.sampled_from([32, 64, 128])] * len(WIDTHS)),
    n=st.sampled_from([1, 9, 32]),
    size=st.sampled_from([0, 1e-9, 1e-4, 0.02, 10.0]),
    shuffles=st.booleans(),
)
def test_no_weight_moves_more_than_half_a_step(bits, sizes, n, size, shuffles):
    group_size = dict(zip(WIDTHS, sizes, strict=True))
    k = sum(group_size[width] for width in bits)
    weight = torch.randn(n, k).T * torch.rand(n) * size
    weight[5] = 0
    before = weight.clone()
    packed = pack_exl2(weight, bits, group_size=group_size, order=torch.randperm(k) if shuffles else None)
    restored, step = read(packed)
    assert restored.shape == (k, 32)
    # The quotient is rounded to fp32, and may be as large as 128.
    assert ((restored[:, :n] - weight).abs() <= step[:, :n] * (0.5 + 2**-15)).all()
    assert not restored[5].any()
    assert not restored[:, n:].any()
    assert packed.q_groups[::2].tolist() == sorted(bits, reverse=True)
    assert_same(weight, before)


def test_widths_follow_the_rows_in_the_given_order():
    order = torch.arange(160).flip(0)
    packed = pack_exl2(torch.randn(160, 8), [4, 8, 2], group_size={2: 128, 4: 32, 8: 64}, order=order)
    assert packed.q_groups.tolist() == [8, 0, 4, 16, 2, 20]
    assert len(packed.q_weight) == 24
    assert packed.q_invperm.argsort().tolist() == [
        *range(127, 63, -1),
        *range(159, 127, -1),
        *range(63, -1, -1),
    ]


def test_one_width_serves_every_group():
    assert pack_exl2(torch.randn(320, 8), 5).q_groups.tolist() == [5, 0, 5, 20, 5, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": [4, 7]}, "bits: expected widths of 2, 3, 4, 5, 6 or 8, got 7"),
        ({"bits": [4]}, "bits: expected a width for each group of K = 192, got 1, for 128 rows"),
        ({"bits": [4, 4, 4]}, "got 3, for 384 rows"),
        ({"bits": []}, "got 0, for 0 rows"),
        ({"bits": [3, 4]}, "bits: expected the narrowest width, 3, for a short last group, got 4"),
        ({"group_size": 48}, "group_size: expected a positive multiple of 32 for 4 bits, got 48"),
        ({"group_size": {4: 128}}, "for 3 bits, got None"),
        (
            {"order": torch.arange(192) // 2},
            "order: expected a permutation of 0 to 191, got indices without 96",
        ),
        ({"weight": torch.ones(200, 8)}, "K a multiple of 32, up to 65536, got [200, 8]"),
        ({"weight": torch.ones(192, 8).int()}, "with K > 0, got int32 [192, 8]"),
        ({"weight": torch.full((192, 8), float("nan"))}, "expected finite values, got NaN or infinity"),
        ({"weight": torch.full((192, 8), 500.0)}, "that 3 bits reach with a scale below 128, got 500.0"),
    ],
)
def test_refusals(options, message):
    with refused(message):
        pack_exl2(**{"weight": torch.ones(192, 8), "bits": [4, 3]} | options)
