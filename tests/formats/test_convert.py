import itertools

import pytest
import torch

import kinds
import packers
from kernels_py import convert, pack
from support import BF16, FP16, assert_same, refused

PACKERS = {"gemm": packers.gemm, "gemv": packers.gemv, "gemv_fast": kinds.Decode.pack, "gptq": packers.gptq}


def draw(k, groups, dtype=FP16, device="cpu"):
    """Every zero point occurs, and 0 has neighbours that a borrow would spoil."""
    zeros = torch.randperm(groups * 24, device=device).view(groups, 24) % 16
    scales = (torch.rand(zeros.shape, device=device) + 0.1) * 0.5 ** (zeros.flip(1) + 4)
    return torch.randint(16, (k, 24), device=device), scales.to(dtype), zeros


def packed_as(layout, values):
    return PACKERS[layout](*values)._asdict()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("k", "group_size"), [(320, 32), (192, 64), (1152, 128), (384, 192), (256, -1)])
def test_every_conversion_is_exact(device, k, group_size, dtype):
    values = draw(k, max(1, k // group_size), dtype, device)
    for source, target in itertools.product(PACKERS, repeat=2):
        tensors = packed_as(source, values)
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        converted = convert(**tensors, source=source, target=target, group_size=group_size)
        assert_same(converted._asdict(), packed_as(target, values), f"{source} to {target}")
        assert_same(tensors, before)
        assert all(tensor.is_contiguous() for tensor in converted)


@pytest.mark.parametrize("source", PACKERS)
def test_shapes_that_decide_the_group_size_need_none(source):
    values = draw(4096, 32)
    assert_same(convert(**packed_as(source, values), source=source, target="gemm"), packers.gemm(*values))


@pytest.mark.parametrize("options", [{"group_size": 96}, {"g_idx": torch.arange(192).int() // 96}], ids=list)
def test_gptq_shapes_with_two_readings_need_one_named(options):
    values = draw(192, 2)
    tensors = packed_as("gptq", values) | {"source": "gptq", "target": "gemm"}
    assert_same(convert(**tensors, **options), packers.gemm(*values))
    with refused("group_size: expected 96 or 128, since the shapes fit both, got None"):
        convert(**tensors)


def test_a_layout_converts_to_itself_whatever_it_holds():
    act_order = kinds.Uneven(320, 8, 128, "cpu")
    tensors = act_order.packed._asdict()
    assert_same(convert(**tensors, source="gptq", target="gptq", g_idx=act_order.g_idx)._asdict(), tensors)
    codes, scales, _ = draw(128, 2)
    fast = packers.gemv_fast(codes, scales, torch.ones_like(scales))
    assert_same(convert(*fast, source="gemv_fast", target="gemv_fast", group_size=64), fast)


def test_offsets_that_no_zero_point_gives_are_refused():
    qweight, scales, offsets = pack(*draw(128, 2), layout="gemv_fast")
    offsets[0, 0], offsets[1, 1], offsets[1, 2] = scales[0, 0], -16 * scales[1, 1], -2.5 * scales[1, 2]
    with refused("for zero points from 0 to 15, got 3 that are not"):
        convert(qweight, scales, offsets, source="gemv_fast", target="gptq", group_size=64)


IN_ORDER = torch.arange(320).int() // 64
SHORT = "expected a divisor of K = 320, as the gemv layout has, got groups of 128 with a last one of 64"


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (3, {}, SHORT),
        (3, {"g_idx": IN_ORDER // 2}, SHORT),
        (4, {"group_size": 96}, "got groups of 96 with a last one of 32"),
        (5, {"g_idx": IN_ORDER.flip(0)}, "as the gemv layout has, got act-order or uneven ones"),
        (5, {"g_idx": IN_ORDER.clamp(max=3)}, "got act-order or uneven ones"),
        (5, {"g_idx": IN_ORDER + 1}, "g_idx: expected values from 0 to 4, got 1 to 5"),
        (5, {"g_idx": IN_ORDER * 0}, "got all zeros"),
        (5, {"g_idx": IN_ORDER, "group_size": 70}, "group_size: expected 64, as in g_idx, got 70"),
        (5, {"group_size": 32}, "scales: expected shape [10, 24], got [5, 24]"),
        (4, {"target": "gemv_fast"}, "expected groups of 32, 64 or at least 128 rows, got 4 groups of 80"),
        (5, {"target": "exl2"}, "target: expected one of gemm, gemv, gemv_fast, gptq, got 'exl2'"),
        (5, {"source": "gemm", "g_idx": IN_ORDER}, "g_idx: expected None for the gemm layout, got a tensor"),
    ],
)
def test_what_the_target_cannot_hold_is_refused(groups, options, message):
    with refused(message):
        convert(**packed_as("gptq", draw(320, groups)) | {"source": "gptq", "target": "gemv"} | options)
