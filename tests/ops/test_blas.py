"""What is particular to the matmul through the BLAS. Its values are tested with the other main loops'."""

import gc

import pytest
import torch

from kernels_py import QuantLinear, force_main_loop
from kernels_py.compat import exllama
from kinds import LAYOUTS, each_kind
from support import ERROR_LIMITS, FP16, Layer, assert_same, relative_error, spread_past_2_to_the_31

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[False, True], ids=["default", "fp16-accumulation"])
def either_accumulation(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", request.param)


@each_kind(LAYOUTS)
@pytest.mark.usefixtures("either_accumulation")
def test_several_runs_of_columns_and_of_rows(kind):
    layer = kind(256, 2 * 4096 + 32, 64, "cuda", exact=True)
    x = layer.small_integers(2 * 4096 + 3)
    with force_main_loop("blas"):
        assert_same(layer(x), layer.expected(x))


@pytest.mark.parametrize(("m", "k", "n"), [(4100, 16384, 4104), (8200, 128, 8200)])
@pytest.mark.usefixtures("either_accumulation")
def test_scratch_is_bounded_and_given_back(m, k, n):
    layer = Layer(k, n, 128, "cuda", exact=True)
    x = layer.small_integers(m)
    with force_main_loop("blas"):
        layer(x)  # the BLAS keeps a workspace of its own
        gc.collect()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        y = layer(x)
    after = torch.cuda.memory_stats()
    assert after["requested_bytes.all.current"] - before == y.nbytes
    assert after["requested_bytes.all.peak"] - before - y.nbytes <= 128 << 20
    assert_same(y, layer.expected(x))


@pytest.mark.usefixtures("roomy_gpu")
@pytest.mark.parametrize("m", [3, 65, 4100])
def test_rows_that_span_2_to_the_31_elements_reach_it_by_no_path(m):
    """As the last tokens of a batch of long prompts do. cuBLAS can read out of bounds on them."""
    layer = Layer(256, 256, 128, "cuda", exact=True)
    x, dense = layer.small_integers(m), layer.dense.half()
    expected, spread = layer.expected(x), spread_past_2_to_the_31(x)
    with force_main_loop("blas"):
        assert_same(layer(spread), expected)
    assert_same(exllama.ext_half_matmul(spread, dense), expected)
    assert_same(exllama.ext_half_matmul(x, spread_past_2_to_the_31(dense)), expected)

    linear = QuantLinear(256, 256, bias=False, group_size=128, device="cuda")
    linear.load_state_dict(layer.packed._asdict())
    linear(x.requires_grad_()).backward(spread)
    assert relative_error(x.grad, spread.double() @ layer.dense.T) < torch.finfo(FP16).eps


def test_rows_as_far_apart_as_it_takes_them():
    layer = Layer(256, 64, 128, "cuda", exact=True)
    x = layer.small_integers(4096)
    with force_main_loop("blas"):
        assert_same(layer(x.new_empty_strided(x.shape, (1 << 17, 1)).copy_(x)), layer.expected(x))


def test_without_tensor_cores_few_rows_take_the_kernel_and_many_the_blas():
    layer = Layer(4096, 4096, 16, "cuda")
    assert [layer.problem(m, FP16).plan().loop for m in (1, 4, 256)] == ["simt", "simt", "blas"]


def test_autograd_and_autocast_do_not_reach_it():
    layer = Layer(256, 64, 16, "cuda", exact=True)
    x = layer.small_integers(40)
    expected = layer.expected(x)
    with force_main_loop("blas"), torch.autocast("cuda", torch.bfloat16):
        y = layer(x.requires_grad_())
    assert not y.requires_grad
    assert_same(y, expected)


def test_torchs_fp16_accumulation_never_costs_accuracy(monkeypatch):
    layer = Layer(8192, 4096, 16, "cuda")
    x, dense = layer.normal(256), layer.dense.half()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert layer.problem(len(x), FP16).plan().loop == "blas"
    assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[FP16]
    assert (
        relative_error(exllama.ext_half_matmul(x, dense), x.double() @ dense.double()) <= ERROR_LIMITS[FP16]
    )
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
