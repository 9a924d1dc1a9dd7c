"""Calls of the norm, rotary, activation, routing and attention that version 0.0.9 got wrong or crashed on."""

import pytest

from attention_cases import LAYOUTS, Ring, padded
from calls import Activation, Align, Norm, Rotary, uniform_ids
from support import BF16


@pytest.mark.parametrize("view", ["rows-padded-8", "spaced", "transposed", "heads-outside-batch"])
@pytest.mark.parametrize("kind", [Norm, Activation])
def test_the_norm_and_the_activation_read_a_strided_x(device, kind, view):
    call = kind(device, (2, 5, 128))
    call.verify(x=LAYOUTS[view](call["x"]))


def test_the_norm_keeps_the_range_of_bf16(device):
    call = Norm(device, (2, 5, 1024), BF16)
    call.verify(x=call["x"] * 2**20, weight=call["weight"] * 2**20)


@pytest.mark.parametrize("experts", [65, 128, 256, 4096])
def test_alignment_takes_more_than_64_experts(device, experts):
    ids = uniform_ids(50, 8, experts)
    ids[0, 0] = experts - 1
    Align(device, ids, experts).verify()


@pytest.mark.parametrize("heads", [(32, 8), (9, 3), (4, 1)], ids=str)
def test_rotary_takes_a_key_with_fewer_heads_and_stays_within_it(device, heads):
    Rotary(device, (2, 5), heads).verify()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_attention_gives_q_k_and_v_each_its_own_batch_stride(device, name):
    case = Ring(device, batch=3, heads=(4, 4))
    case.change(lambda tensor: padded(tensor, 1, 2), name)
    case.check()


@pytest.mark.parametrize("timestep", [0, 5])
def test_attention_takes_lengths_far_above_the_timestep(device, timestep):
    Ring(device, size=128, room=4096, lengths=[4095, 3, 2000], timestep=timestep).check()


@pytest.mark.parametrize(("size", "rotated"), [(64, 2), (64, 18), (80, 30), (128, 6), (128, 12), (128, 36)])
def test_attention_rotates_any_number_of_neox_pairs(device, size, rotated):
    Ring(device, size=size, rotary=(rotated, 10000.0, True)).check()
