"""The attention of a decoding step, and decode_attention for several tokens."""

import pytest
import torch

import awq_ext
from attention_cases import poisoning_new_memory
from step_calls import Guesses, RingStep
from support import BF16, FP16, LONG_WAIT_CYCLES, refused

each_size = pytest.mark.parametrize(
    ("dtype", "size"), [(FP16, 128), (BF16, 64), (FP16, 80), (BF16, 256), (FP16, 40)], ids=str
)
each_storage = pytest.mark.parametrize("is_fp8", [False, True], ids=["16-bit", "fp8"])
PLAIN = {"softcap": 0.0, "sinks": None, "cos": None, "sin": None, "q_gain": None, "k_gain": None}


@each_size
@each_storage
@pytest.mark.parametrize("tokens", [1, 5])
# On a GPU: one split, clusters of two and of eight, and a workspace.
@pytest.mark.parametrize(
    ("room", "heads"),
    [(20, (9, 1)), (260, (6, 2)), (1024, (7, 1)), pytest.param(20000, (2, 1), marks=pytest.mark.gpu)],
)
def test_before_at_and_past_the_end_of_the_ring(device, dtype, size, is_fp8, tokens, room, heads):
    for lengths in [0, room - tokens], [room - 1, 3 * room + 7], [-5, 17]:
        with poisoning_new_memory():
            RingStep(
                device, dtype, lengths, tokens=tokens, room=room, size=size, heads=heads, is_fp8=is_fp8
            ).verify()


@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize(
    "changes",
    [PLAIN, {"is_interleaved": True}, {"adds_one": False}, {"window": 1}, {"window": 6}, {"window": 2**40}],
    ids=["plain", "interleaved", "w", "window-1", "window-6", "no-window"],
)
def test_each_option(device, tokens, changes):
    RingStep(device, FP16, [3, 150, 700], tokens=tokens, room=300, **changes).verify()


@each_size
def test_wide_angles_for_whole_heads_that_all_samples_share(device, dtype, size):
    angles = (7 * torch.rand(1, 2, size, device=device))[..., ::2]
    RingStep(device, dtype, [3, 15], tokens=2, size=size, cos=angles.cos(), sin=angles.sin()).verify()


def test_a_token_of_padding_is_stored_and_sees_itself_alone(device):
    call = RingStep(
        device, FP16, [0], tokens=4, heads=(2, 2), starts=torch.tensor([3], device=device), **PLAIN
    )
    assert torch.equal(call.verify()[0], call["v"])


@pytest.mark.gpu
def test_lengths_that_the_kernel_before_writes():
    """The kernel guesses them while that one runs."""
    call, wanted = RingStep("cuda", FP16, [5], room=1024, window=1024, poisoned=False), 900
    arguments, (ids, *routing) = call.fresh(), torch.zeros(3, wanted, dtype=torch.int32, device="cuda")
    call.run(call.fresh())
    torch.cuda._sleep(LONG_WAIT_CYCLES)
    # It lets the next kernel start at once, and later writes the number of its slots.
    awq_ext.moe_alig_block_size(ids, 1, 1, *routing, arguments["lengths"].view(torch.int32)[:1])
    call.check(call.run(arguments), **call.arguments | {"lengths": call["lengths"].new_tensor([wanted])})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 0}, "window: expected 1 or more, got 0"),
        ({"softcap": -1.0}, "softcap: expected a positive number below 1e30, got -1"),
        ({"sin": None}, "sin: expected a tensor, like cos, got None"),
        ({"q_gain": None}, "k_gain: expected None, like q_gain, got a tensor"),
        ({"tokens": 5, "room": 4, "window": 1}, "keys: expected room for the new tokens, got 4"),
    ],
)
def test_refusals(device, changes, message):
    call = RingStep(device, FP16, [1], poisoned=False, **changes)
    with refused(message):
        call.run(call.arguments)


@each_size
@each_storage
@pytest.mark.parametrize(("tokens", "room"), [(1, 40), (2, 3), (9, 1500), (32, 300)])
def test_several_tokens_attend_causally(device, dtype, size, is_fp8, tokens, room):
    Guesses(device, dtype, 3, tokens=tokens, room=room, size=size, heads=(10, 1), is_fp8=is_fp8).verify()
