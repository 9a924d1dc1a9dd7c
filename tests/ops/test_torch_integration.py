import pytest
import torch

from kinds import FUNCTIONS, PIPELINES, each_kind, only
from support import (
    FP16,
    Layer,
    Recorder,
    assert_same,
    compile_whole,
    dequantize,
    each_dtype,
    each_route,
    forbidding_syncs,
)


@each_route
@each_kind(PIPELINES)
def test_reruns_give_the_same_bits(route, kind):
    layer = kind(2048, 256, 128, route.device)
    with route.taken_by(layer, FP16):
        for m in 1, 40:
            x = layer.normal(m)
            outputs = torch.stack([layer(x) for _ in range(100 if x.is_cuda else 5)])
            assert (outputs == outputs[0]).all()


@each_kind(FUNCTIONS | only("uneven", "exl2-uneven"))
def test_inputs_are_left_alone_so_a_second_handle_works(device, kind):
    layer = kind(512, 64, 128, device, exact=True)
    x = layer.small_integers(60)
    inputs = [x, *layer.packed]
    before = [tensor.clone() for tensor in inputs]
    for matmul in [layer.bind(*layer.packed) for _ in range(2)]:
        with forbidding_syncs(device):
            y = matmul(x)
        assert_same(y, layer.expected(x))
    if kind is Layer:
        dequantize(*layer.packed)
    assert_same(inputs, before)


@each_dtype
@each_kind(PIPELINES)
def test_opcheck(device, dtypes, kind):
    layer = kind(256, 64, 128, device, dtypes[1])
    with Recorder() as recorder:
        layer(layer.normal(5, dtypes[0]))
    [(op, arguments)] = recorder.calls
    torch.library.opcheck(op, arguments)


@each_dtype
def test_opcheck_of_dequantize(device, dtypes):
    packed = Layer(128, 64, 32, device, dtypes[1]).packed
    torch.library.opcheck(torch.ops.awq_kernels.awq_dequantize.default, tuple(packed))


@each_kind(PIPELINES)
def test_compiles_as_one_graph(device, kind):
    layer = kind(256, 64, 128, device, exact=True)
    matmul = layer.matmul
    compiled = compile_whole(lambda x: matmul(x * 2), device)
    for m in 1, 7, 40:
        x = layer.small_integers(m)
        assert_same(compiled(x), layer.expected(x * 2))


def test_dequantize_compiles_as_one_graph(device):
    layer = Layer(128, 64, 32, device)
    assert_same(compile_whole(dequantize, device)(*layer.packed), layer.dense.half())


@each_kind(FUNCTIONS)
def test_results_never_require_a_gradient(device, kind):
    layer = kind(64, 32, 32, device)
    packed = [torch.nn.Parameter(tensor, tensor.is_floating_point()) for tensor in layer.packed]
    assert not layer.bind(*packed)(layer.normal(2).requires_grad_()).requires_grad
    if kind is Layer:
        assert not dequantize(*packed).requires_grad


@each_kind(FUNCTIONS)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_grad_modes(device, kind, mode):
    layer = kind(64, 32, 32, device, exact=True)
    with mode():
        x = layer.small_integers(2)
        assert_same(layer(x), layer.expected(x))
