"""Unusual input is served; bad input is refused in the same words on every device."""

import pytest
import torch

import awq_ext
import awq_v2_ext
from kinds import FUNCTIONS, KINDS, LAYOUTS, PIPELINES, Decode, Gemv, HandleLayer, each_kind, each_layer, only
from packers import AwqTensors
from support import BF16, FP16, Layer, assert_same, dequantize, each_route, gemm, refused


@each_route
@each_kind(only("gptq", "act-order", "exl2"))
@pytest.mark.parametrize("shift", [0, 8, 5 * 1024])
def test_out_may_overlap_x(route, kind, shift):
    layer = kind(1024, 1024, 128, route.device, exact=True)
    with route.taken_by(layer, FP16):
        for m in 6, 2500 if route.device == "cuda" else 40:  # some tiles end before others start
            memory = layer.small_integers(m + 5).flatten()
            x, out = (memory[start:][: m * 1024].view(m, 1024) for start in (0, shift))
            expected = layer.expected(x)
            layer.into(x, layer.handle, out)
            assert_same(out, expected, f"M = {m}")


@each_route
@each_kind(PIPELINES)
def test_rows_that_overlap(route, kind):
    layer = kind(128, 64, 64, route.device, exact=True)
    source = layer.small_integers(4)
    with route.taken_by(layer, FP16):
        for x in source[:1].expand(9, -1), source.as_strided((9, 128), (8, 1)):
            assert_same(layer(x), layer.expected(x))


@each_route
@each_layer((only("gemm"), [(77, 64, 77)]), (PIPELINES, [(72, 64, 72), (160, 64, 32), (192, 64, 64)]))
def test_nan_just_past_a_ragged_k_is_not_read(route, make):
    layer = make(route.device, exact=True)
    x = torch.full((9, 256), float("nan"), dtype=FP16, device=route.device)[:, : layer.k]
    x.copy_(layer.small_integers(9))
    with route.taken_by(layer, FP16):
        assert_same(layer(x), layer.expected(x))


@each_kind(LAYOUTS | only("prefill"))
def test_no_columns_give_an_empty_result(device, kind):
    layer = kind(256, 64, 128, device)
    x = layer.normal(2)
    assert_same(layer.bind(*layer.with_live(lambda t, axis: t.narrow(axis, 0, 0)))(x), x.new_empty(2, 0))


@pytest.mark.parametrize("hint", [1, 8, 0, -3])
def test_the_split_hint_changes_nothing(device, hint):
    layer = Layer(256, 64, 64, device)
    x = layer.normal(3)
    assert_same(awq_ext.gemm_forward_cuda(x, *layer.packed, hint), layer(x))
    layer = Gemv(256, 64, 64, device)
    assert_same(awq_ext.gemmv2_forward_cuda(x, *layer.packed, 64, hint), layer(x))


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
    with refused(message):
        gemm(**good | {name: spoil(good[name])})
    assert_same(gemm(**good), layer.expected(good["x"]))


def test_dequantize_checks_the_expert_axis(device):
    qweight, scales, qzeros = (tensor.expand(3, -1, -1) for tensor in Layer(64, 32, 32, device).packed)
    with refused("scales: expected shape [3, 2, 32], got [2, 2, 32]"):
        dequantize(qweight, scales[:2], qzeros)
    with refused("qweight: expected shape [K, N/8] or [E, K, N/8] with K > 0, got [1, 3, 64, 4]"):
        dequantize(qweight[None], scales[None], qzeros[None])


def cases(kind, *rows):
    return [pytest.param(kind, *row, id=f"{kind}: {row[-1]}") for row in rows]


X_ROWS = [
    ("x", lambda _: None, "x: expected a tensor, got None"),
    ("x", lambda t: t.float(), "x: expected float16 or bfloat16, got float32"),
]
MATRIX_X_ROWS = [
    *X_ROWS,
    ("x", lambda t: t[:, :96], "x: expected shape [M, 256], got [3, 96]"),
    ("x", lambda t: t[0], "x: expected shape [M, 256], got [256]"),
    ("x", lambda t: t[None], "x: expected shape [M, 256], got [1, 3, 256]"),
]
SCALES_ROWS = [
    *[(name, lambda _: None, f"{name}: expected a tensor, got None") for name in AwqTensors._fields],
    ("scales", lambda t: t.float(), "scales: expected float16 or bfloat16, got float32"),
]
GROUP_SIZE_ROWS = [
    ("group_size", lambda _, size=size: size, f"group_size: expected a divisor of K = 256, got {size}")
    for size in (0, -1, 96, 512, 2**32 + 64)
]
FAST_ROWS = [
    *X_ROWS,
    *SCALES_ROWS,
    ("x", lambda t: t[:, :96], "x: expected shape [..., 256], got [3, 96]"),
    ("qweight", lambda t: t.int(), "qweight: expected int16, got int32"),
    ("qweight", lambda t: t[:, :96], "K a positive multiple of 64, got [16, 96]"),
    ("scales", lambda t: t[:, :60], "scales: expected shape [16, 64], got [16, 60]"),
    ("qzeros", lambda t: t.int(), "qzeros: expected float16, got int32"),
    ("qzeros", lambda t: t.bfloat16(), "qzeros: expected float16, got bfloat16"),
    ("qzeros", lambda t: t[:4], "qzeros: expected shape [16, 64], got [4, 64]"),
]
BAD_GEMV = [
    *cases(
        "gemv",
        *MATRIX_X_ROWS,
        *SCALES_ROWS,
        *GROUP_SIZE_ROWS,
        ("qweight", lambda t: t.long(), "qweight: expected int32, got int64"),
        ("qweight", lambda t: t[None], "qweight: expected shape [N, K/8] with K > 0, got [1, 64, 32]"),
        ("qweight", lambda t: t[:, :0], "qweight: expected shape [N, K/8] with K > 0, got [64, 0]"),
        ("scales", lambda t: t.bfloat16(), "scales: expected float16 when x is float16, got bfloat16"),
        ("scales", lambda t: t[:, :4], "scales: expected shape [64, 16], got [64, 4]"),
        ("qzeros", lambda t: t.half(), "qzeros: expected int32, got float16"),
        ("qzeros", lambda t: t[:, :1], "qzeros: expected shape [64, 2], got [64, 1]"),
        ("group_size", lambda _: 128, "scales: expected shape [64, 8], got [64, 16]"),
    ),
    *cases(
        "decode",
        *FAST_ROWS,
        *GROUP_SIZE_ROWS,
        ("group_size", lambda _: 32, "scales: expected shape [32, 64], got [16, 64]"),
    ),
    *cases(
        "prefill",
        *FAST_ROWS,
        ("scales", lambda t: t[:4], "a padded row for each group of K = 256, got shape [4, 64]"),
        ("scales", lambda t: t[0], "a padded row for each group of K = 256, got shape [64]"),
    ),
]
GEMV_CALLS = {
    "gemv": awq_ext.gemv_forward_cuda,
    "decode": lambda *rest: awq_v2_ext.gemv_forward_cuda_decode(*rest[:4], 3, 64, 256, rest[4]),
    "prefill": lambda *rest: awq_v2_ext.gemm_forward_cuda_prefill(*rest[:4]),
}


@pytest.mark.parametrize(("kind", "name", "spoil", "message"), BAD_GEMV)
def test_bad_arguments_of_the_gemv_layouts_are_named(device, kind, name, spoil, message):
    layer = KINDS[kind](256, 64, 64, device, exact=True)
    good = {"x": layer.small_integers(3), **layer.packed._asdict(), "group_size": 64}
    with refused(message):
        GEMV_CALLS[kind](*(good | {name: spoil(good[name])}).values())
    assert_same(GEMV_CALLS[kind](*good.values()), layer.expected(good["x"]))


@pytest.mark.parametrize("sizes", [(2, 64, 256), (3, 16, 256), (3, 64, 128), (3, 256, 64)], ids=str)
def test_decode_checks_the_sizes_that_it_is_told(device, sizes):
    layer = Decode(256, 64, 64, device)
    with refused(f"m, n, k: expected 3, 64, 256, got {str(sizes)[1:-1]}"):
        awq_v2_ext.gemv_forward_cuda_decode(layer.normal(3), *layer.packed, *sizes, 64)


@each_kind(FUNCTIONS)
def test_fp16_x_needs_fp16_scales(device, kind):
    layer = kind(256, 64, 64, device, BF16)
    with refused("expected float16 when x is float16, got bfloat16"):
        layer(layer.normal(3, FP16))


OUT_ROWS = [
    ("out", lambda _: None, "out: expected a tensor, got None"),
    ("out", lambda t: t.bfloat16(), "out: expected float16, got bfloat16"),
    ("out", lambda t: t[:2], "out: expected shape [3, 64], got [2, 64]"),
    ("out", lambda t: t[:, :56], "out: expected shape [3, 64], got [3, 56]"),
    ("out", lambda t: t[None], "out: expected shape [3, 64], got [1, 3, 64]"),
]


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "message"),
    [case for kind in ("gptq", "act-order-v2", "exl2") for case in cases(kind, *MATRIX_X_ROWS, *OUT_ROWS)],
)
def test_bad_arguments_beside_a_handle_are_named(device, kind, name, spoil, message):
    layer = KINDS[kind](256, 64, 64, device)
    good = {"x": layer.normal(3), "handle": layer.handle, "out": layer.normal(3)[:, :64].zero_()}
    with refused(message):
        layer.into(*(good | {name: spoil(good[name])}).values())
    assert not good["out"].any()


@each_kind(FUNCTIONS)
def test_mixed_devices_are_refused(device, kind):
    layer = kind(64, 32, 32, device)
    x = layer.normal(2)
    for other in {"cpu", "meta"} - {device.type}:
        with pytest.raises(ValueError, match=r"expected the device of q_?weight"):
            layer(x.to(other))
        if isinstance(layer, HandleLayer):
            with pytest.raises(ValueError, match="out: expected the device of x"):
                layer.into(x, layer.handle, x.new_empty(2, 32, device=other))
        else:
            for name, tensor in layer.packed._asdict().items():
                with pytest.raises(ValueError, match="expected the device of qweight"):
                    layer.bind(*layer.packed._replace(**{name: tensor.to(other)}))(x)
