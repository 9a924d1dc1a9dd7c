"""torch's checks of custom ops, its compiler and its modes."""

import pytest
import torch

from calls import copied
from support import BF16, Recorder, compile_whole, each_dtype, forbidding_syncs


def test_no_call_waits_for_the_device(gpu_op):
    call = gpu_op()
    run = call.bind(call.fresh())
    with forbidding_syncs("cuda"):
        results = run()
    call.check(results, **call.arguments)


@each_dtype
def test_opcheck(planned_op, dtypes):
    call = planned_op(5, *dtypes)
    with Recorder() as recorder:
        call.run(copied(call.arguments))
    [(op, arguments)] = recorder.calls
    torch.library.opcheck(op, arguments)


def test_compiles_as_one_graph(planned_op):
    compiled = compile_whole(lambda function, *arguments: function(*arguments), planned_op.device)
    for tokens in 1, 7, 40:
        call = planned_op(tokens)
        arguments = copied(call.arguments)
        returned = compiled(call.function, *call.positional(arguments))
        call.check(call.results(returned, arguments), **call.arguments)


def test_parameters_are_accepted_and_results_never_require_a_gradient(op):
    call = op()
    arguments = copied(call.arguments, lambda t: torch.nn.Parameter(t.clone(), t.is_floating_point()))
    results = call.run(arguments | {name: call[name].clone() for name in call.written})
    assert not any(result.requires_grad for result in results)
    call.check(results, **call.arguments)


def test_backward_raises_if_it_needs_what_was_overwritten(planned_op):
    call = planned_op()
    for name in call.written:
        arguments = call.fresh()
        factor = torch.ones((), device=planned_op.device, requires_grad=True)
        loss = (factor * arguments[name]).sum()
        call.check(call.run(arguments), **call.arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("is_a_view", [False, True], ids=["whole", "view"])
def test_backward_raises_if_it_runs_through_what_was_overwritten(planned_op, is_a_view):
    call = planned_op()
    for name in filter(lambda name: call[name].is_floating_point(), call.written):
        source = call[name].clone().requires_grad_()
        whole = source.clone()
        used_before = whole.sum()
        call.check(call.run(call.fresh(**{name: whole[:] if is_a_view else whole})), **call.arguments)
        used_before.backward()
        assert (source.grad == 1).all()
        with pytest.raises(RuntimeError, match="wrote in place into a tensor that requires a gradient"):
            whole.sum().backward()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_grad_modes(planned_op, mode):
    made_outside = planned_op()
    arguments = made_outside.fresh()
    with mode():
        for call, given in (made_outside, arguments), (inside := planned_op(), inside.fresh()):
            call.check(call.run(given), **call.arguments)


def test_autocast_changes_no_bit(op):
    rerun = op(exact=False).rerunner()
    with torch.autocast(op.device.type, BF16):
        bits = rerun()
    assert torch.equal(bits, rerun())
