"""gemm_forward_cuda_prefill is not told the group size."""

import pytest
import torch

import awq_v2_ext
from kernels_py import pack, quantize
from kinds import Prefill, each_kind, only
from support import FP16, assert_same, each_dtype, each_route

# For each K, the sets of group sizes whose tensors have the same shapes.
LOOKALIKES = {
    64: [[32], [64]],
    256: [[32], [64], [128, 256]],
    896: [[32], [64], [128, 224, 448, 896]],
    960: [[32], [64], [160, 192, 240, 320, 480, 960]],
    1024: [[32], [64], [128, 256, 512, 1024]],
    2304: [[32], [64], [128], [144, 192, 256], [288, 384, 576, 768, 1152, 2304]],
    4096: [[32], [64], [128], [256], [512, 1024, 2048, 4096]],
}
SETS = {f"{k}-{sizes[0]}": (k, sizes) for k, sets in LOOKALIKES.items() for sizes in sets}
AMBIGUOUS = {name: case for name, case in SETS.items() if len(case[1]) > 1}


@each_dtype
@pytest.mark.parametrize(("k", "sizes"), SETS.values(), ids=SETS)
def test_the_group_size_is_recovered(device, dtypes, k, sizes):
    for size in sizes:
        layer = Prefill(k, 68, size, device, dtypes[1], exact=True)
        assert layer.possible_group_sizes == sizes
        for m in 2, 70:
            x = layer.small_integers(m, dtypes[0])
            assert_same(layer(x), layer.expected(x), f"G = {size}, M = {m}")


@each_route
@pytest.mark.parametrize("k", [256, 896, 1024, 4096])
def test_recovery_serves_every_main_loop(route, k):
    for size in LOOKALIKES[k][-1]:
        layer = Prefill(k, 96, size, route.device, exact=True)
        x = layer.small_integers(19)
        with route.taken_by(layer, FP16):
            assert_same(layer(x), layer.expected(x), f"G = {size}")


@pytest.mark.parametrize("column", [0, 2500, 4099])
@pytest.mark.parametrize("scale", [0.25, -0.25, 2.0**-24])
def test_one_scale_in_the_last_group_decides_it(device, column, scale):
    """Four groups, then none with a scale, then one scale in the seventh."""
    layer = Prefill(896, 4100, 128, device, exact=True)
    scales = layer.scales.clone()
    scales[4:] = 0
    scales[6, column] = scale
    x = layer.small_integers(3)
    dense = (layer.codes - layer.zeros[layer.group_of_row]) * scales[layer.group_of_row].double()
    others = torch.arange(layer.n, device=device) != column  # its sums need not be exact
    got = layer.bind(*layer.pack(layer.codes, scales, layer.zeros))(x)
    assert_same(got[:, others], (x.double() @ dense).half()[:, others])


def test_a_last_group_without_scales_is_rounded_up_to_a_possible_count(device):
    layer = Prefill(1024, 64, 128, device, exact=True)
    layer.scales[7], layer.dense[896:] = 0, 0
    x = layer.small_integers(3)
    assert_same(layer.bind(*layer.pack(layer.codes, layer.scales, layer.zeros))(x), layer.expected(x))


def test_negative_zeros_are_padding_too(device):
    layer = Prefill(1024, 64, 512, device, exact=True)
    layer.packed.scales[2:] = -0.0
    x = layer.small_integers(3)
    assert_same(layer(x), layer.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "sizes"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_one_captured_graph_serves_every_lookalike(k, sizes):
    layers = [Prefill(k, 96, size, "cuda", exact=True) for size in sizes]
    x, packed = layers[0].small_integers(9), [torch.zeros_like(tensor) for tensor in layers[0].packed]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layers[0].bind(*packed)(x)
    for layer in [*layers, *reversed(layers)]:
        for to, source in zip(packed, layer.packed, strict=True):
            to.copy_(source)
        graph.replay()
        assert_same(y, layer.expected(x), f"G = {layer.group_size}")


@each_kind(only("decode", "prefill"))
@pytest.mark.parametrize("leading", [(), (1, 5), (3, 1), (2, 3, 4), (2, 0)], ids=str)
def test_leading_axes_are_kept(device, kind, leading):
    layer = kind(256, 36, 128, device, exact=True)
    x = torch.randint(-3, 4, (*leading, 256), device=device).half()
    assert_same(layer(x), layer.expected(x))
    if leading:
        assert_same(layer(x.transpose(0, 1)), layer.expected(x).transpose(0, 1))


def test_zero_weights_in_the_last_groups_are_not_taken_for_padding(device):
    weight = torch.zeros(256, 8, device=device)
    weight[:128] = 15
    codes, scales, zeros = quantize(weight, 128)
    packed = pack(codes, scales, zeros, layout="gemv_fast")
    x = torch.ones(1, 256, dtype=torch.float16, device=device)
    assert awq_v2_ext.gemm_forward_cuda_prefill(x, *packed).tolist() == [[15 * 128] * 8]
    scales[1] = 0
    with pytest.raises(ValueError, match="differ from padding, got zeros from row 1 on"):
        pack(codes, scales, zeros, layout="gemv_fast")
