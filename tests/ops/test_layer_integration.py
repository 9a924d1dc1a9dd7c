"""Several of the functions of calls.py together, eager and compiled."""

import pytest
import torch

from calls import (
    Moe,
    Rotary,
)
from support import assert_same, compile_whole


def test_rotating_slices_of_one_projection_compiles(device):
    call = Rotary(device, (5,), (4, 2))

    def rotate(query, key):
        fused = torch.cat([query, key, key], 1)
        call.function(call["positions"], fused[:, :4], fused[:, 4:6], 64, call["cos_sin_cache"])
        return fused

    *results, value = compile_whole(rotate, device)(call["query"], call["key"]).split([4, 2, 2], 1)
    call.check(results, **call.arguments)
    assert_same(value, call["key"])


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_whole_moe(device, is_compiled):
    moe = Moe(device)
    forward = compile_whole(moe.forward, device) if is_compiled else moe.forward
    for tokens in 3, 50:
        x, logits = moe.inputs(tokens)
        moe.check(forward(x, logits), x, logits)
