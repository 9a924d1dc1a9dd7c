"""Inputs on which public reports saw a 4-bit library crash, refuse or give wrong numbers."""

import pytest
import torch

import awq_ext
import awq_v2_ext
import exl_ext
from attention_cases import Ring
from calls import Norm
from kernels_py import QuantLinear
from kinds import ActOrder, Decode, Gptq, each_kind, only
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    Layer,
    amid_poison,
    assert_same,
    compile_whole,
    gemm,
    relative_error,
)

FP16_MAX = torch.finfo(FP16).max


def assert_each_row_accurate(got, exact):
    """The promised error applies from 4,096 outputs."""
    assert got.shape == exact.shape
    assert got.shape[-1] >= 4096
    errors = (got.double() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert float(errors.max()) <= ERROR_LIMITS[got.dtype]


def assert_large_matmul_accurate(m, k, n, group_size, device):
    """W is drawn in slabs and checked on some rows, which keeps the float64 work small."""
    x, rows = torch.randn(m, k, device=device).half(), [*range(0, m - 1, 37), m - 1]
    slabs, exact = [], []
    for _ in range(n // 2048):
        slab = Layer(k, 2048, group_size, device)
        slabs.append(slab.packed)
        exact.append(x[rows].double() @ slab.dense)
    y = gemm(x, *(torch.cat(tensors, 1) for tensors in zip(*slabs, strict=True)))
    assert (y.shape, y.dtype) == ((m, n), FP16)
    assert_each_row_accurate(y[rows], torch.cat(exact, 1))


@pytest.mark.parametrize("m", [1, 17])
def test_an_n_that_is_no_multiple_of_64(device, m):
    """AutoAWQ 219."""
    layer = Layer(512, 1440, 128, device, exact=True)
    x = layer.small_integers(m)
    assert_same(layer(x), layer.expected(x))


@pytest.mark.gpu
def test_groups_of_256():
    """llm-awq 21."""
    assert_large_matmul_accurate(4096, 4096, 4096, 256, "cuda")


@pytest.mark.gpu
def test_a_prompt_whose_eight_split_k_partials_would_pass_2_to_the_31_elements():
    """vllm 1295."""
    assert_large_matmul_accurate(10704, 4096, 28672, 128, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 300])
def test_a_shard_whose_k_is_no_multiple_of_128(m):
    """sglang 3571."""
    assert_large_matmul_accurate(m, 14784, 8192, 64, "cuda")


def test_bf16_input_beyond_the_range_of_fp16(device):
    """vllm 1941."""
    layer = Layer(4096, 4096, 128, device)
    x = layer.normal(4, BF16).sign() * 1e5
    y = layer(x)
    assert y.dtype == BF16
    assert_each_row_accurate(y, x.double() @ layer.dense)


def test_bf16_stays_finite_through_a_norm_with_large_weights_and_a_matmul(device):
    """CTranslate2 1956. Both the norm's input and the matmul are beyond the range of fp16."""
    norm, layer = Norm(device, (2, 1152), BF16), Layer(1152, 4096, 128, device)
    x, weight = layer.normal(2, BF16) * 2**16, torch.linspace(-284, 1, 1152, device=device).to(BF16)
    [normed] = norm.verify(x=x, weight=weight)
    y = gemm(normed, *layer.packed._replace(scales=layer.scales * 256))
    exact = normed.double() @ layer.dense * 256
    assert min(float(x.max()), float(exact.max())) > FP16_MAX
    assert y.dtype == BF16
    assert_each_row_accurate(y, exact)


def test_nan_around_x_reaches_no_row_of_a_partial_tile(device):
    """llm-awq 113."""
    layer = Layer(4096, 4096, 128, device)
    x = layer.normal(329)
    assert_each_row_accurate(layer(amid_poison(x, 256 * 4096)), x.double() @ layer.dense)


@each_kind(only("gptq", "gptq-v2"))
@pytest.mark.parametrize(("word", "zeros"), [(-1, (0, 0)), (0x7F7F7F7F, (0, 8))], ids=["all", "every-other"])
def test_a_stored_zero_of_15_is_a_zero_point_of_0(device, kind, word, zeros):
    """GPTQModel 2350."""
    layer = kind(128, 128, 128, device, exact=True)
    matmul = layer.bind(*layer.packed._replace(qzeros=torch.full_like(layer.packed.qzeros, word)))
    dense = (layer.codes - layer.codes.new_tensor(zeros * 64)) * layer.scales.double()
    assert_same(matmul(torch.eye(128, dtype=FP16, device=device)), dense.half())


def test_decode_takes_several_tokens_of_one_sequence(device):
    """llm-awq 170."""
    layer = Decode(4096, 4096, 128, device)
    x = layer.normal(5)[None]
    y = awq_v2_ext.gemv_forward_cuda_decode(x, *layer.packed, 5, 4096, 4096, 128)
    assert (y.shape, y.dtype) == ((1, 5, 4096), FP16)
    assert_each_row_accurate(y, x.double() @ layer.dense)


def test_act_order_takes_more_rows_than_the_prepared_buffers_hold(device):
    """AutoGPTQ 504."""
    layer = ActOrder(512, 256, 128, device, exact=True)
    x = layer.small_integers(2960)
    exl_ext.prepare_buffers(x.device, x.new_zeros(2048, 512), x.new_zeros(1, 512 * 256))
    assert_same(layer(x), layer.expected(x))


def test_x_as_the_first_columns_of_a_wider_tensor(device):
    """vllm 14658."""
    layer = Layer(512, 256, 128, device, exact=True)
    wider = torch.full((33, 576), float("nan"), dtype=FP16, device=device)
    x = wider[:, :512].copy_(layer.small_integers(33))
    assert_same([layer(x), layer(x.contiguous())], [layer.expected(x)] * 2)


@pytest.mark.gpu
def test_a_hundred_runs_of_one_row_give_the_same_bits():
    """exllama 153."""
    layer = Gptq(4096, 4096, 128, "cuda")
    x = layer.normal(1)
    outputs = torch.stack([layer(x) for _ in range(100)])
    assert (outputs == outputs[0]).all()
    assert_each_row_accurate(outputs[0], x.double() @ layer.dense)


def test_one_compiled_graph_takes_one_row_and_then_seven(device):
    """sglang 1522."""
    layer, compiled = Layer(512, 256, 128, device), compile_whole(gemm, device)
    for x in map(layer.normal, [1, 7]):
        assert_same(compiled(x, *layer.packed), layer(x))


def test_an_expert_with_no_tokens_gives_an_empty_result(device):
    """GPTQModel 1361."""
    layer = Layer(2048, 1408, 128, device, exact=True)
    for x in map(layer.small_integers, [0, 1]):
        assert_same(layer(x), layer.expected(x))


def gradient_as_autoawq_finds_it(layer, gradient):
    dense = awq_ext.dequantize_weights_cuda(*layer.packed, 1, 0, 0, False)
    return gradient @ dense.to(gradient.dtype).T


def gradient_through_quant_linear(layer, gradient):
    linear = QuantLinear(layer.k, layer.n, bias=False, device=layer.device)
    linear.load_state_dict(layer.packed._asdict())
    x = gradient.new_ones(*gradient.shape[:-1], layer.k, requires_grad=True)
    linear(x).backward(gradient)
    return x.grad


@pytest.mark.parametrize("backward", [gradient_as_autoawq_finds_it, gradient_through_quant_linear])
def test_a_batched_bf16_gradient_passes_through_fp16_scales(device, backward):
    """AutoAWQ 420."""
    layer = Layer(512, 128, 128, device, exact=True)
    gradient = torch.randn(2, 16, 128, device=device).to(BF16)
    got = backward(layer, gradient)
    assert (got.shape, got.dtype) == ((2, 16, 512), BF16)
    assert relative_error(got, gradient.double() @ layer.dense.T) <= ERROR_LIMITS[BF16]


@pytest.mark.parametrize("timestep", [12000, 32767])
def test_attention_over_a_long_context(device, timestep):
    """AutoAWQ 174."""
    Ring(device, batch=1, heads=(4, 1), size=128, room=32768, timestep=timestep).check()
