import pytest
import torch

from support import FP16, Layer, assert_same, dequantize, each_gpu_route, gemm

pytestmark = pytest.mark.gpu


@pytest.fixture
def roomy_card():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    yield
    torch.cuda.empty_cache()


@each_gpu_route
@pytest.mark.parametrize("m", [1, 64, 2048])
def test_no_copy_of_the_weights_is_made_or_kept(route, m):
    layer = Layer(4096, 4096, 128, "cuda")
    x = layer.normal(m)
    with route.taken_by(layer, FP16):
        plan = layer.problem(m, FP16).plan()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        y = layer(x)
    workspace = 4 * plan.splits * y.numel() if plan.splits > 1 and not plan.cluster else 0
    after = torch.cuda.memory_stats()
    assert after["requested_bytes.all.peak"] - before == y.nbytes + workspace
    assert after["requested_bytes.all.current"] - before == y.nbytes


@each_gpu_route
@pytest.mark.usefixtures("roomy_card")
def test_x_and_y_past_2_to_the_31_elements(route):
    layer = Layer(256, 256, 128, "cuda", exact=True)
    block = layer.small_integers(1009)
    with route.taken_by(layer, FP16):
        y = layer(block.repeat(8400, 1))
    assert y.numel() > 2**31
    assert (y.view(8400, 1009, 256) == layer.expected(block)).all()


@each_gpu_route
@pytest.mark.usefixtures("roomy_card")
def test_qweight_past_2_to_the_31_words(route):
    layer, repeats = Layer(4096, 288, 128, "cuda", exact=True), 15100
    packed = [tensor.repeat(1, repeats) for tensor in layer.packed]
    assert packed[0].numel() > 2**31
    x = layer.small_integers(2)
    with route.taken_by(layer, FP16):
        assert (gemm(x, *packed).view(2, repeats, -1) == layer.expected(x)[:, None]).all()


@pytest.mark.usefixtures("roomy_card")
def test_dequantize_past_2_to_the_32_elements():
    layer = Layer(1152, 1032, 128, "cuda")
    dense = dequantize(*(tensor.repeat(3700, 1, 1) for tensor in layer.packed))
    assert dense.numel() > 2**32
    assert (dense == layer.dense.half()).all()


def test_running_out_of_memory_is_an_error_that_passes():
    layer = Layer(32, 4096, 32, "cuda", exact=True)
    x = layer.small_integers(1)
    with pytest.raises(
        RuntimeError, match=r"CUDA out of memory: could not allocate float16 \[1073741824, 4096\]"
    ):
        layer(x.expand(2**30, -1))
    with pytest.raises(ValueError, match=r"M: expected at most 2\^30, got 1073741825"):
        layer(x.expand(2**30 + 1, -1))
    assert_same(layer(x), layer.expected(x))
