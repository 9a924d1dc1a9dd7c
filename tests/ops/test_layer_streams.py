"""The functions of calls.py on streams, in CUDA graphs, and next to kernels that overlap theirs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calls import SAMPLES, Moe, bits_of, copied, tensors_in
from kinds import Gptq
from support import FP16, each_gpu_route

pytestmark = pytest.mark.gpu


@each_gpu_route
@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_one_graph_serves_every_routing(route, tokens):
    """A step that PDL launched early would read what the replay before it left."""
    moe, graph = Moe("cuda"), torch.cuda.CUDAGraph()
    x, logits = moe.inputs(tokens)
    with route.taken_by(moe.up, FP16), torch.cuda.graph(graph):
        steps = moe.forward(x, logits)
    for skew in 0, 100, 1, -100:
        x.normal_()
        logits.normal_().add_(torch.arange(8, device="cuda"), alpha=skew)
        graph.replay()
        moe.check(steps, x, logits)


@pytest.mark.parametrize("sample", ["norm", "summed-norm", "activation", "rotary", "lora", "topk", "grouped"])
def test_a_kernel_launched_with_pdl_waits_for_the_one_before(sample):
    """Its tensors, all but indices, lie in the output of a matmul, which lets the next kernel start."""
    call, writer = SAMPLES[sample]("cuda"), Gptq(4096, 2048, 128, "cuda")
    written, sources = (
        torch.zeros(40, 2048, dtype=FP16, device="cuda"),
        [writer.normal(40) / 4 for _ in range(3)],
    )
    arguments, handle, regions = copied(call.arguments), writer.handle, iter(written.view(5, -1))
    for name, tensor in tensors_in(call.arguments).items():
        if tensor.is_floating_point() or name in ("qweight", "qzeros"):
            arguments[name] = next(regions).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)

    def chain(between):
        results = []
        for source in sources:
            writer.into(source, handle, written)
            between()
            result = call.function(*arguments.values())  # `run` may put a kernel of its own first
            results += map(bits_of, [arguments[name] for name in call.written] or [result])
        return torch.cat(results)

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda: None)
    matches = []
    for _ in range(20):
        graph.replay()
        matches.append((results == expected).all())
    assert torch.stack(matches).all()


def test_threads_on_their_own_streams():
    moe = Moe("cuda")
    inputs = [moe.inputs(tokens) for tokens in (1, 16, 50, 700)]
    torch.cuda.synchronize()

    def work(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [moe.forward(*arguments) for _ in range(30)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    for arguments, runs in zip(inputs, results, strict=True):
        moe.check(runs[0], *arguments)
        assert (torch.stack([steps[-1] for steps in runs]) == runs[0][-1]).all()
