"""AutoAWQ 0.2.9's own layers, unmodified, over these modules."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch

import awq_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
from kinds import Decode, Gptq, GptqV2
from support import BF16, ERROR_LIMITS, FP16, Layer, assert_same, relative_error

VERSION = "0.2.9"
K, N = 512, 128
each_group_size = pytest.mark.parametrize("group_size", [32, 64, 128, K])
each_exllama = pytest.mark.parametrize("version", ["Exllama", "ExllamaV2"])
WATCHED = {
    awq_ext: ["gemm_forward_cuda", "dequantize_weights_cuda", "gemv_forward_cuda", "gemmv2_forward_cuda"],
    awq_v2_ext: ["gemv_forward_cuda_decode", "gemm_forward_cuda_prefill"],
    exl_ext: ["q4_matmul"],
    exlv2_ext: ["gemm_half_q_half"],
}


@pytest.fixture(scope="module")
def awq():
    """awq.modules.linear, without running awq/__init__.py, which needs an old transformers and more."""
    for package in "awq", "accelerate":
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs `pip install accelerate` and `pip install --no-deps autoawq=={VERSION}`")
    if (installed := importlib.metadata.version("autoawq")) != VERSION:
        pytest.skip(f"needs autoawq {VERSION}, not {installed}")
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    yield importlib.import_module("awq.modules.linear")
    for name in [name for name in sys.modules if name.partition(".")[0] == "awq"]:
        del sys.modules[name]


@pytest.fixture
def calls(monkeypatch):
    """The names of the functions that were reached: AutoAWQ has fallbacks that would also be right."""
    names = []

    def watch(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: (names.append(name), function(*arguments))[1])

    for module, functions in WATCHED.items():
        for name in functions:
            watch(module, name)
    return names


def packed_by_autoawq(awq, version, layer, bias=None):
    """Its packer divides the weights by the scales, which in fp32 gives back the layer's own codes."""
    dense = (layer.codes - layer.zeros[layer.group_of_row]) * layer.scales[layer.group_of_row].float()
    linear = torch.nn.Linear(layer.k, layer.n, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(dense.T.cpu())
    linear.bias = None if bias is None else torch.nn.Parameter(bias.cpu(), requires_grad=False)
    groups = [tensor.float().cpu() for tensor in (layer.scales, layer.zeros)]
    scales, zeros = groups if version == "GEMM" else (tensor.T.contiguous() for tensor in groups)
    kind = getattr(awq, f"WQLinear_{version}")
    return kind.from_linear(linear, 4, layer.group_size, scales=scales, zeros=zeros).to(layer.device)


def exllama_layer(awq, version, layer, bias=None):
    """These layers only load a GEMM checkpoint, which post_init repacks."""
    shell = torch.nn.Linear(layer.k, layer.n, bias is not None, device=layer.device)
    module = getattr(awq, f"WQLinear_{version}").from_linear(shell, 4, layer.group_size, init_only=True)
    module.load_state_dict(packed_by_autoawq(awq, "GEMM", layer, bias).state_dict())
    return getattr(awq, f"{version.lower()}_post_init")(module)


def with_zeros(layer, zeros):
    layer.zeros = zeros
    layer.dense = (layer.codes - zeros[layer.group_of_row]) * layer.scales[layer.group_of_row].double()
    return layer


def assert_accurate(module, layer, shape):
    """Over enough calls for the promised error to apply."""
    count = -(-4096 // (torch.Size(shape).numel() * layer.n))
    inputs = torch.randn(count, *shape, layer.k, device=layer.device).half()
    outputs, exact = torch.stack([module(x) for x in inputs]), inputs.double() @ layer.dense
    assert (outputs.shape, outputs.dtype) == (exact.shape, FP16)
    assert relative_error(outputs, exact) <= ERROR_LIMITS[FP16]


PATHS = [
    ("GEMM", (1, 1), "gemm_forward_cuda"),
    ("GEMM", (3, 341), "gemm_forward_cuda"),
    ("GEMM", (2, 512), "dequantize_weights_cuda"),
    ("GEMV", (2, 4), "gemv_forward_cuda"),
    ("GEMV", (1, 9), "gemmv2_forward_cuda"),
    ("GEMVFast", (7, 1), "gemv_forward_cuda_decode"),
    ("GEMVFast", (8, 1), "gemm_forward_cuda_prefill"),
    ("GEMVFast", (2, 50), "gemm_forward_cuda_prefill"),
]


@each_group_size
@pytest.mark.parametrize(("version", "shape", "function"), PATHS, ids=str)
def test_awq_layers(awq, calls, device, group_size, version, shape, function):
    layer = (Decode if version == "GEMVFast" else Layer)(K, N, group_size, device)
    assert_accurate(packed_by_autoawq(awq, version, layer), layer, shape)
    assert set(calls) == {function}


@pytest.mark.parametrize("version", ["GEMM", "GEMV", "GEMVFast"])
def test_awq_layers_add_their_bias(awq, device, version):
    layer, bias = Layer(K, N, 128, device, exact=True), torch.randn(N, device=device).half()
    x = layer.small_integers(3)[None]
    assert_same(packed_by_autoawq(awq, version, layer, bias)(x), layer.expected(x) + bias)


def test_the_fast_layer_passes_bf16_through(awq, device):
    layer = Layer(K, N, 128, device, exact=True)
    module = packed_by_autoawq(awq, "GEMVFast", layer)
    x = layer.small_integers(6, BF16) * 2**20
    for shaped in x[:, None], x[None]:
        assert_same(module(shaped), layer.expected(shaped))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_the_gemm_layers_backward_pass(awq, calls, device, dtype):
    layer = Layer(K, N, 128, device, exact=True)
    x = layer.small_integers(5, dtype)[None].requires_grad_()
    gradient = torch.randint(-1, 2, (1, 5, N), device=device).to(dtype)
    packed_by_autoawq(awq, "GEMM", layer).train()(x).backward(gradient)
    assert calls == ["gemm_forward_cuda", "dequantize_weights_cuda"]
    assert_same(x.grad, (gradient.double() @ layer.dense.T).half().to(dtype))


@pytest.mark.gpu  # their post_init refuses any other device
@each_exllama
@each_group_size
def test_exllama_layers_with_zero_points_of_1_or_more(awq, calls, version, group_size):
    layer = Layer(K, N, group_size, "cuda")
    module = exllama_layer(awq, version, with_zeros(layer, layer.zeros.clamp(min=1)))
    for shape in (1, 1), (2, 4), (3, 100):
        assert_accurate(module, layer, shape)
    assert set(calls) == {"q4_matmul" if version == "Exllama" else "gemm_half_q_half"}


@pytest.mark.gpu
@each_exllama
def test_exllama_layers_add_their_bias(awq, version):
    layer, bias = Layer(K, N, 128, "cuda", exact=True), torch.randn(N, device="cuda").half()
    module = exllama_layer(awq, version, with_zeros(layer, layer.zeros.clamp(min=1)), bias)
    x = layer.small_integers(3)[None]
    assert_same(module(x), layer.expected(x) + bias)


@each_exllama
def test_the_repack_lowers_the_zero_point_after_a_zero_point_of_0(awq, device, version):
    """AutoAWQ subtracts one from a whole word's nibbles at once, so a 0 borrows from the next column."""
    saved = torch.tensor([0, 5, 9, 0, 0, 3, 7, 0], device=device).expand(2, 4, 8).flatten(1)
    read = torch.tensor([0, 4, 9, 0, 15, 2, 7, 0], device=device).expand(2, 4, 8).flatten(1)
    layer = with_zeros(Layer(128, 32, 64, device, exact=True), saved)
    if device.type == "cuda":
        matmul = exllama_layer(awq, version, layer)
    else:  # what post_init does
        source = packed_by_autoawq(awq, "GEMM", layer)
        repacked = awq.exllama.unpack_reorder_pack(source.qweight, source.qzeros, 4)
        matmul = (Gptq if version == "Exllama" else GptqV2)(128, 32, 64, device).bind(
            *repacked, source.scales
        )
    assert_same(matmul(torch.eye(128, dtype=FP16, device=device)), with_zeros(layer, read).dense.half())
