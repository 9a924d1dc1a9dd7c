"""Only the documented outputs are written, all of each, and running out of memory harms nothing."""

import itertools

import pytest
import torch

from allocations import GuardBands, RunningOut
from calls import bits_of
from support import assert_same
from views import column_major


@pytest.mark.parametrize("is_strided", [False, True], ids=["contiguous", "strided"])
def test_inputs_and_guard_bands_stay_as_they_were(op, is_strided):
    """Strided tensors go through copies, which get bands too."""
    for tokens in 1, 7, 131:
        call = op(tokens)
        call.verify(**call.viewed(column_major) if is_strided else {})


def test_the_guard_bands_reach_the_result(planned_op):
    call = planned_op()
    with GuardBands() as bands:
        results = call.run(call.arguments)
    assert [bands.holds(result) for result in results] == [True] * call.returns + [False] * len(call.written)


def test_each_allocation_may_fail_and_the_next_call_works(op):
    call, on_gpu = op(), op.device.type == "cuda"
    kind, message = (torch.OutOfMemoryError, "CUDA out of memory.") if on_gpu else (RuntimeError, "allocate")
    for granted in itertools.count():
        arguments = call.fresh(**call.viewed(column_major))
        run, allocator, error = call.bind(arguments), RunningOut(granted), None
        try:
            with allocator:
                results = run()
        except kind as caught:
            error = str(caught)
        if allocator.left >= 0:
            break
        assert message in error
        for name in call.written:
            assert_same(bits_of(arguments[name]), bits_of(call[name]), name)
        call.check(run(), **call.arguments)
    assert granted > 0 or not on_gpu
    assert error is None
    call.check(results, **call.arguments)
