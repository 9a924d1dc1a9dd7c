"""Streams, threads, CUDA graphs and GPUs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calls import tensors_in
from conformance.registry import Request
from kernels_py._runtime.plans import overriding
from support import LONG_WAIT_CYCLES, ROOT

pytestmark = pytest.mark.gpu


class Late:
    """A call whose tensors are zero until they `arrive`."""

    def __init__(self, call):
        self.call, arguments = call, call.fresh()
        self.run = call.bind(arguments)
        self.tensors = {name: t for name, t in tensors_in(arguments).items() if name not in call.read_once}
        self.clear()

    def clear(self):
        for tensor in self.tensors.values():
            tensor.zero_()

    def arrive(self):
        for name, tensor in self.tensors.items():
            tensor.copy_(self.call[name])


def test_follows_its_producer_on_a_side_stream_without_a_host_sync(gpu_op):
    late, side = Late(call := gpu_op(5)), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        late.arrive()  # loading a kernel, and growing the allocator, may wait
        late.clear()
        late.run()
        late.clear()
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        late.arrive()
        results = late.run()
        assert not side.query()
    side.synchronize()
    call.check(results, **call.arguments)


def assert_runs_together_match(gpu_op, run_together):
    """Two calls of one shape, which would share any scratch memory that an op kept."""
    reruns = [gpu_op(3, exact=False).rerunner() for _ in range(2)]
    alone = [rerun() for rerun in reruns]
    torch.cuda.synchronize()
    together = run_together(reruns)
    torch.cuda.synchronize()
    for expected, runs in zip(alone, together, strict=True):
        assert (torch.stack(runs) == expected).all()


def test_two_streams_at_once(gpu_op):
    def run_together(reruns):
        streams, runs = [torch.cuda.Stream() for _ in reruns], [[] for _ in reruns]
        torch.cuda._sleep(LONG_WAIT_CYCLES)  # so that both queues fill before either starts
        for stream, rerun, results in zip(streams, reruns, runs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                results += [rerun() for _ in range(30)]
        return runs

    assert_runs_together_match(gpu_op, run_together)


def test_two_threads_at_once(gpu_op):
    start = threading.Barrier(2, timeout=60)

    def work(rerun):
        with overriding(gpu_op.override), torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            return [rerun() for _ in range(100)]

    with ThreadPoolExecutor(2) as pool:
        assert_runs_together_match(gpu_op, lambda reruns: list(pool.map(work, reruns)))


@pytest.mark.parametrize("tokens", [1, 300])
def test_graph_replay_sees_new_inputs_after_other_calls(gpu_op, tokens):
    other, late, graph = gpu_op(70), Late(call := gpu_op(tokens)), torch.cuda.CUDAGraph()
    other.run(other.fresh())  # the BLAS needs a call before any capture
    with torch.cuda.graph(graph):
        results = late.run()
    for _ in range(2):
        late.clear()
        graph.replay()
        other.verify()
        late.arrive()
        graph.replay()
        call.check(results, **call.arguments)


def test_the_very_first_call_can_be_captured():
    script = """
import pytest, torch
from conformance.registry import OPS, Request
for entry in OPS.values():
    try:
        call = entry.make(Request(torch.device("cuda"), 3))
    except pytest.skip.Exception:
        continue
    run, graph = call.bind(call.fresh()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    graph.replay()
    call.check(results, **call.arguments)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", check=True, timeout=120)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(gpu_op):
    call = gpu_op.entry.make(Request(torch.device("cuda:1"), 9))
    call.verify()
    assert torch.cuda.current_device() == 0
    first = next(iter(call.arguments))
    with pytest.raises(ValueError, match=r"expected the device of .* \(cuda:\d\), got cuda:\d"):
        call.run(call.fresh(**{first: call[first].to("cuda:0")}))
