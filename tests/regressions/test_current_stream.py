"""Version 0.0.9 ran these functions on the default stream, whichever was current."""

import pytest
import torch

from calls import Norm
from kinds import each_kind, only
from support import LONG_WAIT_CYCLES, Layer, assert_same, dequantize

pytestmark = pytest.mark.gpu


def between_producer_and_consumer(function, source):
    """All three on a side stream. On any other, `function` would read zeros."""
    side, late = torch.cuda.Stream(), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        function(late).clone()  # loading a kernel, and growing the allocator, may wait
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        late.copy_(source)
        consumed = function(late).clone()
    side.synchronize()
    return consumed


def test_dequantize_runs_on_a_side_stream():
    """AutoAWQ_kernels 23."""
    layer = Layer(1024, 256, 128, "cuda")
    qweight, scales, qzeros = layer.packed
    dense = between_producer_and_consumer(lambda late: dequantize(qweight, late, qzeros), scales)
    assert_same(dense, layer.dense.half())


@each_kind(only("gemmv2", "decode", "prefill", "gptq", "act-order", "gptq-v2", "act-order-v2", "exl2"))
def test_a_matmul_runs_on_a_side_stream(kind):
    """AutoAWQ_kernels 23, for gemmv2."""
    layer = kind(1024, 256, 128, "cuda", exact=True)
    x = layer.small_integers(7)
    assert_same(between_producer_and_consumer(layer.matmul, x), layer.expected(x))


def test_the_norm_runs_on_a_side_stream():
    call = Norm("cuda", (2, 7, 1024))
    arguments = call.fresh()
    out = between_producer_and_consumer(lambda late: call.run(arguments | {"x": late})[0], call["x"])
    call.check([out], **call.arguments)


@each_kind(only("gptq-v2", "act-order-v2", "exl2"))
def test_a_captured_matmul_of_one_row_sees_a_new_x(kind):
    """vllm 2147."""
    layer = kind(1024, 256, 128, "cuda", exact=True)
    x, matmul, graph = layer.small_integers(1), layer.matmul, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = matmul(x)
    for _ in range(2):
        x.copy_(layer.small_integers(1))
        graph.replay()
        assert_same([y, matmul(x)], [layer.expected(x)] * 2)
