import pytest
import torch

from support import FP16, Layer, assert_same, dequantize, each_dtype, each_route, gemm


@each_route
def test_reruns_give_the_same_bits_and_leave_inputs_alone(route):
    layer = Layer(2048, 256, 128, route.device)
    with route.taken_by(layer, FP16):
        for m in 1, 40:
            inputs = [layer.normal(m), *layer.packed]
            before = [tensor.clone() for tensor in inputs]
            first = gemm(*inputs)
            assert all(torch.equal(gemm(*inputs), first) for _ in range(100))
            dequantize(*layer.packed)
            assert_same(inputs, before)


@each_dtype
def test_opcheck(device, dtypes):
    layer = Layer(128, 64, 32, device, dtypes[1])
    torch.library.opcheck(torch.ops.awq_kernels.awq_gemm.default, (layer.normal(5, dtypes[0]), *layer.packed))
    torch.library.opcheck(torch.ops.awq_kernels.awq_dequantize.default, tuple(layer.packed))


def test_compiles_as_one_graph(device):
    layer = Layer(128, 64, 32, device, exact=True)

    def both(x, *packed):
        return gemm(x * 2, *packed), dequantize(*packed)

    compiled = torch.compile(
        both, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for m in 1, 7, 40:
        x = layer.small_integers(m)
        assert_same(compiled(x, *layer.packed), (layer.expected(x * 2), layer.dense.half()))


def test_results_never_require_a_gradient(device):
    layer = Layer(64, 32, 32, device)
    qweight, scales, qzeros = layer.packed
    scales = torch.nn.Parameter(scales)
    assert not gemm(layer.normal(2).requires_grad_(), qweight, scales, qzeros).requires_grad
    assert not dequantize(qweight, scales, qzeros).requires_grad


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_grad_modes(device, mode):
    layer = Layer(64, 32, 32, device, exact=True)
    with mode():
        x = layer.small_integers(2)
        assert_same(layer(x), layer.expected(x))
