import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernels_py._plans import overriding
from support import FP16, ROOT, Layer, assert_same, dequantize, each_gpu_route, gemm

pytestmark = pytest.mark.gpu
LONG_WAIT_CYCLES = 50_000_000


@each_gpu_route
def test_follows_its_producer_on_a_side_stream_without_a_host_sync(route):
    layer = Layer(1024, 256, 128, "cuda", exact=True)
    sources = [layer.small_integers(5), *layer.packed]
    late = [torch.zeros_like(tensor) for tensor in sources]
    side = torch.cuda.Stream()
    with route.taken_by(layer, FP16), torch.cuda.stream(side):
        torch.cuda.synchronize()
        gemm(*late), dequantize(*late[1:])  # loading a kernel, and growing the allocator, may wait
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        for to, source in zip(late, sources, strict=True):
            to.copy_(source)
        y, dense = gemm(*late), dequantize(*late[1:])
        assert not side.query()
    side.synchronize()
    assert_same((y, dense), (layer.expected(sources[0]), layer.dense.half()))


@each_gpu_route
@pytest.mark.parametrize("m", [1, 32, 200])
def test_a_kernel_that_starts_early_waits_for_its_inputs(route, m):
    """Each matmul reads the one before's output, as its x or as its scales."""
    layer = Layer(2048, 2048, 128, "cuda")
    x, (qweight, scales, qzeros) = layer.normal(m), layer.packed
    small = (scales / 4).half()

    def chain(between):
        y, results = x, []
        for _ in range(4):
            for _ in range(2):
                y = between(gemm(y, qweight, small, qzeros))
            results += [y, between(gemm(x, qweight, y[:1], qzeros[:1]))]
        return results

    with route.taken_by(layer, FP16):
        expected = chain(lambda y: (torch.cuda.synchronize(), y)[1])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain(lambda y: y)
    for _ in range(20):
        for y in results:
            y.fill_(float("nan"))
        graph.replay()
        assert all(map(torch.equal, results, expected))


@each_gpu_route
def test_graph_replay_sees_new_inputs_after_other_calls(route):
    layer, other = (Layer(1024, 256, 64, "cuda", exact=True) for _ in range(2))
    x, packed = layer.small_integers(3), [tensor.clone() for tensor in layer.packed]
    graph = torch.cuda.CUDAGraph()
    with route.taken_by(layer, FP16):
        with torch.cuda.graph(graph):
            y, dense = gemm(x, *packed), dequantize(*packed)
        other(other.small_integers(70))
    for to, source in zip([x, *packed], [other.small_integers(3), *other.packed], strict=True):
        to.copy_(source)
    graph.replay()
    assert_same((y, dense), (other.expected(x), other.dense.half()))


def test_the_very_first_call_can_be_captured():
    script = """
import torch
from support import Layer, assert_same
layer = Layer(1024, 256, 128, "cuda", exact=True)
x, graph = layer.small_integers(3), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = layer(x)
graph.replay()
assert_same(y, layer.expected(x))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", check=True, timeout=120)


@each_gpu_route
def test_threads_on_their_own_streams(route):
    layers = [Layer(2048, 512, 128, "cuda", exact=True) for _ in range(4)]
    inputs = [layer.small_integers(m) for layer, m in zip(layers, [1, 16, 50, 150], strict=True)]
    torch.cuda.synchronize()

    def work(layer, x):
        with overriding(route.override), torch.cuda.stream(torch.cuda.Stream()):
            return [layer(x) for _ in range(200)]

    with route.taken_by(layers[0], FP16), ThreadPoolExecutor(len(layers)) as pool:
        results = list(pool.map(work, layers, inputs))
    torch.cuda.synchronize()
    for layer, x, outputs in zip(layers, inputs, results, strict=True):
        assert (torch.stack(outputs) == layer.expected(x)).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_card_that_is_not_current():
    layer = Layer(256, 64, 64, "cuda:1", exact=True)
    x = layer.small_integers(3)
    assert_same(layer(x), layer.expected(x))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match=r"x: expected the device of qweight \(cuda:1\), got cuda:0"):
        layer(x.to("cuda:0"))
