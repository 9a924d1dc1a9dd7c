"""Accurate, repeatable, and right for any strides."""

import pytest
import torch

from calls import tensors_in
from support import each_dtype, spread_past_2_to_the_31
from views import VIEWS


@each_dtype
def test_matches_float64(op, dtypes):
    for tokens in 1, 17, 150:
        op(tokens, *dtypes, exact=False).verify()


@pytest.mark.parametrize("tokens", [1, 40])
def test_100_reruns_give_the_same_bits(op, tokens):
    call = op(tokens, exact=False)
    rerun = call.rerunner()
    runs = torch.stack([rerun() for _ in range(100)])
    assert (runs == runs[0]).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_and_unaligned_tensors(op, view):
    call = op(33)
    for name in call.needs_dense_rows:
        if (strided := view(call[name])).stride(-1) != 1:
            with pytest.raises(ValueError, match=f"{name}: expected a last axis of stride 1"):
                call.run(call.fresh(**{name: strided}))
    for name, tensor in call.viewed(view).items():
        call.verify(**{name: tensor})
    for each in call, op(1):
        each.verify(**each.viewed(view))


def test_no_tokens_give_an_empty_result_and_the_next_call_works(op):
    for tokens in 0, 2:
        op(tokens).verify()


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
@pytest.mark.parametrize("tokens", [2, 3], ids=["in-one-step", "in-two"])
def test_a_first_axis_that_strides_past_2_to_the_31_elements(gpu_op, tokens):
    """tests/ops/test_memory.py has tensors that really are that large."""
    call = gpu_op(tokens)
    for name, tensor in tensors_in(call.arguments).items():
        if tensor.is_cuda:
            call.check(call.run(call.fresh(**{name: spread_past_2_to_the_31(tensor)})), **call.arguments)
