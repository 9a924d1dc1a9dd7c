"""Offsets past 2^31 in the functions of calls.py.

Most tests repeat a small call. Its length is no power of two, so an offset that wraps lands on other values.
"""

import pytest
import torch

from calls import (
    NAN,
    Activation,
    Experts,
    Grouped,
    Norm,
    Rotary,
    TopK,
    uniform_ids,
)
from support import FP16, assert_same, every_gpu_path

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("roomy_gpu")]
REPEATS = 8400


def repeated(call, names, repeats=REPEATS):
    arguments = {name: call[name].repeat(repeats, *[1] * (call[name].dim() - 1)) for name in names}
    assert max(tensor.numel() for tensor in arguments.values()) > 2**31
    return call.arguments | arguments


def first_of_equal_parts(result, repeats=REPEATS):
    parts = result.unflatten(0, (repeats, -1))
    assert (parts == parts[0]).all()
    return parts[0]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        pytest.param(lambda: Norm("cuda", (1009, 256)), ["x", "out"], id="norm"),
        pytest.param(lambda: Norm("cuda", (63, 4099)), ["x", "out"], id="ragged-norm"),
        pytest.param(lambda: Activation("cuda", (1009, 256)), ["x", "out"], id="activation"),
        pytest.param(lambda: Activation("cuda", (1009, 255)), ["x", "out"], id="ragged-activation"),
        pytest.param(
            lambda: Rotary("cuda", (1009,), (2, 2), 128), ["positions", "query", "key"], id="rotary"
        ),
        pytest.param(
            lambda: Rotary("cuda", (1009,), (2, 2), 130), ["positions", "query", "key"], id="ragged-rotary"
        ),
    ],
)
def test_rows_past_2_to_the_31_elements(make, names):
    call = make()
    call.check([*map(first_of_equal_parts, call.run(repeated(call, names)))], **call.arguments)


def test_a_table_past_2_to_the_31_elements():
    call, first = Rotary("cuda", (50,), head_size=128), 2**24 + 3
    table = call["query"].new_zeros(first + 97, 128)
    table[first:] = call["cos_sin_cache"]
    results = call.run(call.fresh(positions=call["positions"] + first, cos_sin_cache=table))
    call.check(results, **call.arguments)


def test_logits_past_2_to_the_31_elements():
    call, repeats = TopK("cuda", 101, 512, 2), 42000
    weights, ids, indices = call.run(repeated(call, call.arguments, repeats))
    assert_same(indices.T.flatten(), torch.arange(indices.numel(), dtype=torch.int32, device="cuda"))
    small_indices = torch.arange(202, dtype=torch.int32, device="cuda").view(2, 101).T
    call.check(
        [*(first_of_equal_parts(each, repeats) for each in (weights, ids)), small_indices], **call.arguments
    )


def test_grouped_x_and_y_past_2_to_the_31_elements():
    """Each expert has 21 whole blocks, so the routing repeats without padding."""
    experts = Experts(3, 256, 256, 128, "cuda")
    call = Grouped(experts, (torch.randperm(1008) % 3).view(-1, 2), shared=False)
    starts = 1008 * torch.arange(REPEATS, dtype=torch.int32, device="cuda")
    arguments = repeated(call, ["x", "topk_weights"]) | {
        "sorted_token_ids": (starts[:, None] + call["sorted_token_ids"][:1008]).flatten(),
        "expert_ids": call["expert_ids"][:63].repeat(REPEATS),
        "num_tokens_post_padded": call["num_tokens_post_padded"] * REPEATS,
    }
    for _ in every_gpu_path(experts, FP16):
        # Another sign each time, so that what the last path wrote is of no use.
        for each in arguments, call.arguments:
            each["topk_weights"].neg_()
        call.check([first_of_equal_parts(call.run(arguments)[0]).clone()], **call.arguments)


def test_experts_past_2_to_the_31_words():
    experts, places = Experts(3, 4096, 8448, 128, "cuda"), torch.tensor([0, 255, 511], device="cuda")
    call = Grouped(experts, uniform_ids(20, 2, 3))
    arguments = call.arguments | {"expert_ids": places.int()[call["expert_ids"].clamp(min=0)]}
    for name, tensor in experts.packed._asdict().items():
        arguments[name] = tensor.new_full((512, *tensor.shape[1:]), NAN if name == "scales" else -1)
        arguments[name][places] = tensor
    assert arguments["qweight"][:-1].numel() > 2**31
    for _ in every_gpu_path(experts, FP16):
        call.check(call.run(arguments), **call.arguments)
