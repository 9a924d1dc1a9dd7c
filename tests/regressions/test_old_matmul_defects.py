"""Matmuls and dequantizations that version 0.0.9 got wrong, refused, or crashed on."""

import pytest
import torch

import awq_ext
import exl_ext
from attention_cases import padded, spaced, swapped
from calls import Experts, Grouped, memory_of, uniform_ids
from kinds import FUNCTIONS, ONE_WIDTH, Decode, Exl2, Exl2Uneven, Gemv, Gptq, GptqV2, Prefill, each_kind, only
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    Layer,
    amid_poison,
    assert_same,
    dequantize,
    poison_next_output,
    relative_error,
)

VIEWS = {"sliced": lambda t: padded(t, -1, 8), "spaced": spaced, "transposed": lambda t: swapped(t, -1, -2)}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
each_scale_dtype = pytest.mark.parametrize("scale_dtype", [FP16, BF16], ids=["fp16-scales", "bf16-scales"])


def each_shape(*shapes):
    """(K, N, group size)."""
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "x".join(map(str, shape)))


def assert_exact(layer, matmul=None):
    """0.0.9 changed kernels at 8, 32 and 50 rows."""
    for m in 1, 8, 32, 33, 50, 51:
        x = layer.small_integers(m)
        poison_next_output(m, layer.n, layer.device)
        assert_same((matmul or layer)(x), layer.expected(x), f"M = {m}")


@pytest.mark.parametrize("m", range(1, 8))
def test_decode_computes_each_batch_that_autoawq_sends_it(device, m):
    layer = Decode(1024, 256, 128, device, exact=True)
    x = layer.small_integers(m)[:, None]
    assert_same(layer(x), layer.expected(x))


@each_view
@each_kind(FUNCTIONS)
def test_a_matmul_reads_strided_tensors(device, kind, view):
    layer = kind(256, 128, 128, device, exact=True)
    x, matmul = layer.small_integers(5), layer.bind(*layer.with_live(lambda tensor, _: view(tensor)))
    assert_same([layer(view(x)), matmul(x)], [layer.expected(x)] * 2)


@each_view
@pytest.mark.parametrize("name", ["x", "qweight", "scales", "qzeros"])
def test_a_grouped_gemm_reads_strided_tensors(device, view, name):
    call = Grouped(Experts(4, 256, 64, 128, device), uniform_ids(5, 2, 4), shared=False)
    call.verify(**{name: view(call[name])})


@each_scale_dtype
@each_kind(FUNCTIONS)
def test_a_matmul_keeps_the_range_of_bf16(device, kind, scale_dtype):
    layer = kind(256, 128, 128, device, scale_dtype, exact=True)
    x = layer.small_integers(5, BF16) * 2**20
    assert_same(layer(x), layer.expected(x))


@each_scale_dtype
def test_a_grouped_gemm_keeps_the_range_of_bf16(device, scale_dtype):
    call = Grouped(Experts(4, 256, 64, 128, device, scale_dtype), uniform_ids(5, 2, 4), BF16)
    call.verify(x=call["x"] * 2**20)


def test_dequantize_takes_bf16_scales(device):
    layer = Layer(256, 128, 128, device, BF16)
    assert_same(dequantize(*layer.packed), layer.dense.to(BF16))


@each_kind(only("gptq", "act-order", "gptq-v2", "exl2"))
def test_a_long_sum_repeats_and_is_more_accurate_than_one_in_fp16(device, kind):
    layer = kind(11008, 512 if device.type == "cuda" else 96, 128, device)
    x = layer.normal(50)
    for m in 1, 50:
        outputs = torch.stack([layer(x[:m]) for _ in range(20 if x.is_cuda else 2)])
        assert (outputs == outputs[0]).all(), f"M = {m}"
    assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[FP16]


@pytest.mark.parametrize("group_size", [32, 96, 256, 768])
def test_gemv_takes_groups_other_than_64_and_128(device, group_size):
    assert_exact(Gemv(768, 128, group_size, device, exact=True))


@pytest.mark.parametrize(("k", "group_size", "splits"), [(384, 128, 8), (576, 64, 8), (512, 128, 3)])
def test_gemmv2_reads_nothing_past_x_when_the_splits_do_not_divide_k(device, k, group_size, splits):
    layer = Gemv(k, 128, group_size, device, exact=True)
    assert_exact(
        layer, lambda x: awq_ext.gemmv2_forward_cuda(amid_poison(x, k), *layer.packed, group_size, splits)
    )


@pytest.mark.parametrize("n", [8, 56, 96, 1440])
def test_dequantize_writes_all_of_an_n_that_is_no_multiple_of_64(device, n):
    layer = Layer(256, n, 128, device)
    poison_next_output(256, n, device)
    assert_same(dequantize(*layer.packed), layer.dense.half())


@pytest.mark.parametrize("n", [8, 56, 96, 1440])
def test_a_grouped_gemm_writes_all_of_an_n_that_is_no_multiple_of_64(device, n):
    Grouped(Experts(4, 256, n, 128, device), uniform_ids(9, 2, 4)).verify()


@each_shape((1024, 128, 32), (1024, 128, 64), (1024, 128, 256), (1024, 128, 1024))
def test_prefill_takes_groups_other_than_128(device, shape):
    assert_exact(Prefill(*shape, device, exact=True))


@each_shape((512, 64, 128), (512, 200, 128), (384, 128, 128), (1152, 128, 128))
def test_prefill_takes_an_n_or_a_k_that_ends_within_a_tile(device, shape):
    assert_exact(Prefill(*shape, device, exact=True))


@each_kind(only("act-order", "gptq-v2", "act-order-v2", "exl2") | ONE_WIDTH)
def test_weights_saved_after_making_a_handle_are_still_right(device, kind):
    layer = kind(768, 64, 128, device, exact=True)
    before = [tensor.clone() for tensor in layer.packed]
    assert_exact(layer)
    saved = [tensor.clone() for tensor in layer.packed]
    assert_same(saved, before)
    assert_exact(layer, layer.bind(*saved))


@each_kind(only("act-order", "act-order-v2", "uneven", "uneven-v2"))
def test_g_idx_may_lie_on_either_device_with_equal_or_unequal_groups(device, kind):
    layer = kind(512, 64, 128, device, exact=True)
    for place in {"cpu", device.type}:
        layer.g_idx = layer.g_idx.to(place)
        assert_exact(layer, layer.bind(*layer.packed))


@each_kind(only("gptq", "act-order"))
@pytest.mark.parametrize("threshold", [0, 8])
def test_q4_matmul_needs_no_prepared_buffers(device, kind, threshold):
    exl_ext.cleanup_buffers_cuda()
    exl_ext.set_tuning_params(threshold, False, False)
    assert_exact(kind(512, 64, 128, device, exact=True))


@each_shape((256, 8, 128), (256, 72, 128), (320, 64, 128), (328, 40, 128))
def test_q4_matmul_takes_an_n_that_is_no_multiple_of_32_and_a_short_last_group(device, shape):
    assert_exact(Gptq(*shape, device, exact=True))


@each_shape((256, 64, 8), (256, 64, 16), (960, 64, 96), (800, 64, 160))
def test_exlv2_takes_gptq_groups_below_32_or_that_are_no_power_of_two(device, shape):
    assert_exact(GptqV2(*shape, device, exact=True))


@pytest.mark.parametrize(
    ("kind", "k"), [(Exl2Uneven, 608), (Exl2, 672)], ids=["sizes-by-width", "short-last"]
)
def test_exl2_takes_groups_of_several_sizes_and_writes_nothing_around_its_weights(device, kind, k):
    layer = kind(k, 64, 128, device, exact=True)
    assert len({rows for _, rows in layer.groups}) > 1
    q_weight = amid_poison(layer.packed.q_weight, 4096)
    before = memory_of(q_weight).clone()
    assert_exact(layer, layer.bind(*layer.packed._replace(q_weight=q_weight)))
    assert_same(memory_of(q_weight), before)
