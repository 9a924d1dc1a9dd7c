from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernels_py._runtime.plans import overriding
from kinds import LAYOUTS, PIPELINES, Gptq, Prefill, each_kind
from support import FP16, each_gpu_route

pytestmark = pytest.mark.gpu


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
def test_a_kernel_launched_with_pdl_waits_for_its_x(route, kind, m):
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
def test_a_kernel_launched_with_pdl_waits_for_its_weights(route, kind, m):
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
