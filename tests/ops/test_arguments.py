"""Unusual input is served; bad input is refused in the same words on every device."""

import re

import pytest
import torch

import awq_ext
from support import FP16, Layer, amid_poison, assert_same, dequantize, each_route, gemm

VIEWS = {
    "first columns": lambda t: torch.cat([t, t.flip(0)], 1)[:, : t.shape[1]],
    "middle columns": lambda t: torch.cat([t[:, :3], t, t[:, :2]], 1)[:, 3:-2],
    "every other column": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "column major": lambda t: t.T.contiguous().T,
    "unaligned": lambda t: amid_poison(t, 1),
}


@each_route
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_and_unaligned_tensors(route, view):
    layer = Layer(256, 96, 64, route.device, exact=True)
    with route.taken_by(layer, FP16):
        for m in 1, 33:
            x = layer.small_integers(m)
            for position in range(4):
                arguments = [x, *layer.packed]
                arguments[position] = view(arguments[position])
                assert_same(gemm(*arguments), layer.expected(x), f"M = {m}, argument {position}")
    assert_same(dequantize(*map(view, layer.packed)), layer.dense.half())


@each_route
def test_rows_that_overlap(route):
    layer = Layer(128, 64, 64, route.device, exact=True)
    source = layer.small_integers(4)
    with route.taken_by(layer, FP16):
        for x in source[:1].expand(9, -1), source.as_strided((9, 128), (8, 1)):
            assert_same(layer(x), layer.expected(x))


@each_route
def test_nan_just_past_a_ragged_k_is_not_read(route):
    layer = Layer(77, 64, 77, route.device, exact=True)
    x = torch.full((9, 80), float("nan"), dtype=FP16, device=route.device)[:, :77].copy_(
        layer.small_integers(9)
    )
    with route.taken_by(layer, FP16):
        assert_same(layer(x), layer.expected(x))


def test_empty_results_leave_the_next_call_working(device):
    layer = Layer(2048, 1408, 128, device, exact=True)
    x = layer.small_integers(2)
    assert_same(layer(x[:0]), x.new_empty(0, 1408))
    assert_same(gemm(x, *(tensor[:, :0] for tensor in layer.packed)), x.new_empty(2, 0))
    assert_same(layer(x), layer.expected(x))


@pytest.mark.parametrize("hint", [1, 8, 0, -3])
def test_the_split_hint_changes_nothing(device, hint):
    layer = Layer(256, 64, 64, device)
    x = layer.normal(3)
    assert_same(awq_ext.gemm_forward_cuda(x, *layer.packed, hint), layer(x))


BAD = [
    *[
        (name, lambda _: None, f"{name}: expected a tensor, got None")
        for name in ("x", "qweight", "scales", "qzeros")
    ],
    ("x", lambda t: t.float(), "x: expected float16 or bfloat16, got float32"),
    ("x", lambda t: t[:, :96], "x: expected shape [M, 128], got [3, 96]"),
    ("x", lambda t: t[0], "x: expected shape [M, 128], got [128]"),
    ("x", lambda t: t[None], "x: expected shape [M, 128], got [1, 3, 128]"),
    ("qweight", lambda t: t.long(), "qweight: expected int32, got int64"),
    ("qweight", lambda t: t[None], "qweight: expected shape [K, N/8] with K > 0, got [1, 128, 8]"),
    ("qweight", lambda t: t[:0], "qweight: expected shape [K, N/8] with K > 0, got [0, 8]"),
    ("qweight", lambda t: t[0, 0], "qweight: expected shape [K, N/8] with K > 0, got []"),
    ("scales", lambda t: t.float(), "scales: expected float16 or bfloat16, got float32"),
    ("scales", lambda t: t.bfloat16(), "scales: expected float16 when x is float16, got bfloat16"),
    ("scales", lambda t: t[:, :56], "scales: expected shape [4, 64], got [4, 56]"),
    ("scales", lambda t: t[:3], "groups that divides K = 128, got shape [3, 64]"),
    ("scales", lambda t: t[:0], "groups that divides K = 128, got shape [0, 64]"),
    ("scales", lambda t: t[0], "groups that divides K = 128, got shape [64]"),
    ("qzeros", lambda t: t.half(), "qzeros: expected int32, got float16"),
    ("qzeros", lambda t: t[:2], "qzeros: expected shape [4, 8], got [2, 8]"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_arguments_are_named(device, name, spoil, message):
    layer = Layer(128, 64, 32, device, exact=True)
    good = {"x": layer.small_integers(3), **layer.packed._asdict()}
    with pytest.raises(ValueError, match=re.escape(message) + "$"):
        gemm(**good | {name: spoil(good[name])})
    assert_same(gemm(**good), layer.expected(good["x"]))


def test_dequantize_checks_the_expert_axis(device):
    qweight, scales, qzeros = (tensor.expand(3, -1, -1) for tensor in Layer(64, 32, 32, device).packed)
    with pytest.raises(ValueError, match=re.escape("scales: expected shape [3, 2, 32], got [2, 2, 32]")):
        dequantize(qweight, scales[:2], qzeros)
    with pytest.raises(ValueError, match=re.escape("qweight: expected shape [K, N/8] or [E, K, N/8]")):
        dequantize(qweight[None], scales[None], qzeros[None])


@pytest.mark.parametrize("name", ["x", "qweight", "scales", "qzeros"])
def test_mixed_devices_are_refused(device, name):
    layer = Layer(64, 32, 32, device)
    good = {"x": layer.normal(2), **layer.packed._asdict()}
    for other in {"cpu", "meta"} - {device.type}:
        with pytest.raises(ValueError, match="expected the device of qweight"):
            gemm(**good | {name: good[name].to(other)})
