import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernels_py._plans import overriding
from kinds import FUNCTIONS, LAYOUTS, PIPELINES, Gptq, Prefill, each_kind
from support import FP16, ROOT, assert_same, dequantize, each_gpu_route

pytestmark = pytest.mark.gpu
LONG_WAIT_CYCLES = 50_000_000


class Late:
    """A layer's matmul, and dequantize if it has one, on inputs that are zero until `arrive`."""

    def __init__(self, layer, m):
        self.layer, self.x = layer, layer.small_integers(m)
        self.packed = layer.with_live(lambda tensor, _: tensor.clone())
        self.matmul = layer.bind(*self.packed)
        self.late = [self.x, *(getattr(self.packed, name) for name, _ in layer.live)]
        self.sources = [tensor.clone() for tensor in self.late]
        self.expected = [layer.expected(self.x), *[layer.dense.half()] * (layer.layout == "gemm")]
        for tensor in self.late:
            tensor.zero_()

    def arrive(self):
        for to, source in zip(self.late, self.sources, strict=True):
            to.copy_(source)

    def run(self):
        y = self.matmul(self.x)
        return [y, dequantize(*self.packed)] if self.layer.layout == "gemm" else [y]


@each_gpu_route
@each_kind(PIPELINES)
def test_follows_its_producer_on_a_side_stream_without_a_host_sync(route, kind):
    case = Late(kind(1024, 256, 128, "cuda", exact=True), 5)
    side = torch.cuda.Stream()
    with route.taken_by(case.layer, FP16), torch.cuda.stream(side):
        torch.cuda.synchronize()
        case.run()  # loading a kernel, and growing the allocator, may wait
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        case.arrive()
        results = case.run()
        assert not side.query()
    side.synchronize()
    assert_same(results, case.expected)


def assert_replays_match(chain, scratch=()):
    """`chain(between)` passes every intermediate result through `between`, and returns some."""
    expected = torch.cat(chain(lambda y: (torch.cuda.synchronize(), y)[1]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda y: y)
    matches = []
    for _ in range(20):
        for tensor in *results, *scratch:
            tensor.fill_(float("nan"))
        graph.replay()
        matches.append((torch.cat(results) == expected).all())
    assert torch.stack(matches).all()


@each_gpu_route
@each_kind(PIPELINES)
@pytest.mark.parametrize("m", [1, 32, 200])
def test_a_kernel_that_starts_early_waits_for_its_x(route, kind, m):
    layer = kind(2048, 2048, 512 if kind is Prefill else 128, "cuda")
    x, matmul = layer.normal(m) / 256, layer.bind_bare(*layer.packed)

    def chain(between):
        results = [x]
        for _ in range(8):
            results.append(between(matmul(results[-1])))
        return results[1:]

    with route.taken_by(layer, FP16):
        assert_replays_match(chain)


@each_gpu_route
@each_kind(LAYOUTS)
@pytest.mark.parametrize("m", [1, 200])
def test_a_kernel_that_starts_early_waits_for_its_weights(route, kind, m):
    """They lie in the output of the matmul before: any finite fp16 values will do for any of them."""
    writer, reader = Gptq(2048, 2048, 128, "cuda"), kind(256, 128, 64, "cuda")
    written = torch.zeros(16, 2048, dtype=FP16, device="cuda")
    packed = reader.with_live(lambda t, _: written.flatten().view(t.dtype)[: t.numel()].view(t.shape))
    matmul, x = reader.bind_bare(*packed), reader.normal(m)
    sources = [writer.normal(16) for _ in range(4)]

    def chain(between):
        results = []
        for source in sources:
            between(writer.into(source, writer.handle, written))
            results.append(between(matmul(x)))
        return results

    with route.taken_by(reader, FP16):
        assert_replays_match(chain, [written])


@each_gpu_route
@each_kind(FUNCTIONS)
def test_graph_replay_sees_new_inputs_after_other_calls(route, kind):
    case, other = Late(kind(1024, 256, 128, "cuda", exact=True), 3), kind(1024, 256, 64, "cuda")
    graph = torch.cuda.CUDAGraph()
    with route.taken_by(case.layer, FP16):
        with torch.cuda.graph(graph):
            results = case.run()
        other(other.normal(70))
    case.arrive()
    graph.replay()
    assert_same(results, case.expected)


def test_the_very_first_call_can_be_captured():
    script = """
import torch
from kinds import PIPELINES
from support import assert_same, can_run
for kind in (kind for kind in PIPELINES.values() if can_run(kind.layout)):
    layer = kind(1024, 256, 128, "cuda", exact=True)
    x, matmul, graph = layer.small_integers(3), layer.matmul, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = matmul(x)
    graph.replay()
    assert_same(y, layer.expected(x))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", check=True, timeout=120)


@each_gpu_route
@each_kind(PIPELINES)
def test_threads_on_their_own_streams(route, kind):
    """Two threads share each layer, and so its handle."""
    layers = [kind(1024, 512, 128, "cuda", exact=True) for _ in range(2)] * 2
    inputs = [layer.small_integers(m) for layer, m in zip(layers, [1, 16, 50, 150], strict=True)]
    matmuls = [layer.matmul for layer in layers]
    torch.cuda.synchronize()

    def work(matmul, x):
        with overriding(route.override), torch.cuda.stream(torch.cuda.Stream()):
            return [matmul(x) for _ in range(200)]

    with route.taken_by(layers[0], FP16), ThreadPoolExecutor(len(layers)) as pool:
        results = list(pool.map(work, matmuls, inputs))
    torch.cuda.synchronize()
    for layer, x, outputs in zip(layers, inputs, results, strict=True):
        assert (torch.stack(outputs) == layer.expected(x)).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_kind(FUNCTIONS)
def test_tensors_on_a_card_that_is_not_current(kind):
    layer = kind(256, 64, 64, "cuda:1", exact=True)
    x = layer.small_integers(3)
    assert_same(layer(x), layer.expected(x))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match=r"(x|a): expected the device of .* \(cuda:1\), got cuda:0"):
        layer(x.to("cuda:0"))
