"""Each refusal of the attention and copy ops, worded alike by the plain side and the CUDA side."""

import math

import pytest
import torch

import awq_ft_ext
import kernels_py
from attention_cases import Plain, Ring, same_bits
from kernels_py._ops.copy_kv import copy_kv
from support import refused

FLOAT_NAMES = "float16 or bfloat16 or float32"
HEAD_SIZE = "q: expected a head size that is a multiple of 4 from 4 to 256, got "
ROTARY_DIM = "rotary_embedding_dim: expected an even number from 0 to 64, got "


def shaped(*shape):
    return lambda tensor: tensor.new_zeros(shape)


def typed(dtype):
    return lambda tensor: tensor.to(dtype)


def every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


# B = 2, H = 4, Hkv = 2, D = 64 and 40 positions. A function changes an argument; anything else replaces it.
EITHER = [
    ({"q": None}, "q: expected a tensor, got None"),
    ({"q": typed(torch.float64)}, f"q: expected {FLOAT_NAMES}, got float64"),
    ({"q": shaped(2, 4, 62)}, HEAD_SIZE + "62"),
    ({"q": shaped(2, 4, 260)}, HEAD_SIZE + "260"),
    ({"q": shaped(2, 4, 0)}, HEAD_SIZE + "0"),
    ({"lengths": typed(torch.int64)}, "lengths: expected int32, got int64"),
    ({"lengths": shaped(3)}, "lengths: expected shape [2], got [3]"),
    ({"lengths": shaped(2, 1)}, "lengths: expected shape [2], got [2, 1]"),
    ({"alibi_slopes": typed(torch.float16)}, "alibi_slopes: expected float32, got float16"),
    ({"alibi_slopes": shaped(2)}, "alibi_slopes: expected shape [4], got [2]"),
]
RING = [
    ({"q": shaped(2, 4, 1, 64)}, "q: expected shape [B, H, D], got [2, 4, 1, 64]"),
    *(({name: None}, f"{name}: expected a tensor, got None") for name in ("k", "v", "k_cache", "v_cache")),
    *(
        ({name: typed(torch.bfloat16)}, f"{name}: expected float16, got bfloat16")
        for name in ("k", "v", "k_cache", "v_cache")
    ),
    ({"q": shaped(2, 4, 36)}, "q: expected a head size that is a multiple of 8, got 36"),
    (
        {"q": shaped(2, 3, 64), "alibi_slopes": None},
        "v_cache: expected a number of heads that divides H = 3, got 2",
    ),
    ({"v_cache": shaped(2, 0, 40, 64)}, "v_cache: expected a number of heads that divides H = 4, got 0"),
    ({"v_cache": shaped(3, 2, 40, 64)}, "v_cache: expected shape [2, Hkv, T, 64], got [3, 2, 40, 64]"),
    ({"v_cache": shaped(2, 2, 40, 32)}, "v_cache: expected shape [2, Hkv, T, 64], got [2, 2, 40, 32]"),
    ({"v_cache": shaped(2, 40, 64)}, "v_cache: expected shape [2, Hkv, T, 64], got [2, 40, 64]"),
    ({"v_cache": shaped(2, 2, 0, 64)}, "v_cache: expected room for at least one token, got 0"),
    ({"k_cache": shaped(2, 2, 40, 64)}, "k_cache: expected shape [2, 2, 8, 40, 8], got [2, 2, 40, 64]"),
    ({"k_cache": shaped(2, 2, 8, 39, 8)}, "k_cache: expected shape [2, 2, 8, 40, 8], got [2, 2, 8, 39, 8]"),
    ({"k": shaped(2, 4, 64)}, "k: expected shape [2, 2, 64], got [2, 4, 64]"),
    ({"v": shaped(1, 2, 64)}, "v: expected shape [2, 2, 64], got [1, 2, 64]"),
    ({"k_cache": every_other}, "k_cache: expected a last axis of stride 1, got 2"),
    ({"v_cache": every_other}, "v_cache: expected a last axis of stride 1, got 2"),
    ({"lengths": None, "timestep": -1}, "timestep: expected 0 to 2^31 - 1, got -1"),
    ({"lengths": None, "timestep": 2**31}, "timestep: expected 0 to 2^31 - 1, got 2147483648"),
    *(({"dim": dim}, f"{ROTARY_DIM}{dim}") for dim in (-2, 7, 66, 2**32)),
    *(
        ({"base": base}, f"rotary_base: expected a finite positive number, got {base}")
        for base in (0, -2.5, math.nan, math.inf)
    ),
]
PLAIN = [
    ({"q": shaped(8, 64)}, "q: expected shape [B, H, D], or with an axis of tokens, got [8, 64]"),
    ({"keys": None}, "keys: expected a tensor, got None"),
    ({"values": None}, "values: expected a tensor, got None"),
    ({"keys": typed(torch.float32)}, "keys: expected float16 or uint8, got float32"),
    ({"keys": typed(torch.int8)}, "keys: expected float16 or uint8, got int8"),
    ({"keys": typed(torch.float8_e5m2)}, "values: expected uint8, got float16"),
    ({"values": typed(torch.uint8)}, "values: expected float16, got uint8"),
    ({"keys": shaped(1, 2, 40, 64)}, "keys: expected shape [2, Hkv, T, 64], got [1, 2, 40, 64]"),
    ({"keys": shaped(2, 2, 64, 40)}, "keys: expected shape [2, Hkv, T, 64], got [2, 2, 64, 40]"),
    ({"keys": shaped(2, 3, 40, 64)}, "keys: expected a number of heads that divides H = 4, got 3"),
    ({"values": shaped(2, 2, 39, 64)}, "values: expected shape [2, 2, 40, 64], got [2, 2, 39, 64]"),
]
COPY = [
    ({"keys": None}, "keys: expected a tensor, got None"),
    ({"values_out": None}, "values_out: expected a tensor, got None"),
    ({"keys": shaped(2, 3, 8)}, "keys: expected shape [B, Hkv, T, D], got [2, 3, 8]"),
    *(
        ({name: shaped(1, 2, 4, 8)}, f"{name}: expected shape [1, 2, 3, 8], got [1, 2, 4, 8]")
        for name in ("values", "keys_out", "values_out")
    ),
    ({"keys": typed(torch.float64)}, f"keys: expected {FLOAT_NAMES} or uint8, got float64"),
    ({"values": typed(torch.float32)}, "values: expected float16, got float32"),
    ({"keys_out": typed(torch.bfloat16)}, "keys_out: expected float16 or uint8, got bfloat16"),
    ({"values_out": typed(torch.uint8)}, "values_out: expected float16, got uint8"),
    (
        dict.fromkeys(["keys", "values", "keys_out", "values_out"], typed(torch.uint8)),
        f"keys_out: expected {FLOAT_NAMES}, got uint8",
    ),
]


def ring_call(device):
    names = "q", "k", "v", "k_cache", "v_cache", "lengths", "alibi_slopes", "timestep", "dim", "base", "neox"
    arguments = dict(zip(names, Ring(device, lengths=[3, 4], alibi=True).arguments(), strict=True))
    return lambda **named: awq_ft_ext.single_query_attention(*named.values()), arguments


def plain_call(device):
    case = Plain(device, lengths=[3, 4], alibi=True, poisoned=False)
    arguments = {name: getattr(case, name) for name in ("q", "keys", "values", "lengths")}
    return kernels_py.decode_attention, arguments | {"alibi_slopes": case.slopes}


def copy_call(device):
    names = "keys", "values", "keys_out", "values_out"
    return lambda **tensors: copy_kv(*tensors.values()), {
        name: torch.rand(1, 2, 3, 8, device=device).half() for name in names
    }


each_call = pytest.mark.parametrize("make", [ring_call, plain_call, copy_call])
REFUSALS = {ring_call: EITHER + RING, plain_call: EITHER + PLAIN, copy_call: COPY}


@each_call
def test_bad_arguments_are_refused_before_anything_is_written(device, make):
    function, arguments = make(device)
    before = {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
    for changes, message in REFUSALS[make]:
        changed = {name: how(arguments[name]) if callable(how) else how for name, how in changes.items()}
        with refused(message):
            function(**arguments | changed)
    assert all(same_bits(arguments[name], tensor) for name, tensor in before.items())
    function(**arguments)


@each_call
def test_every_tensor_must_be_on_one_device(device, make):
    function, arguments = make(device)
    first, *others = (name for name, value in arguments.items() if torch.is_tensor(value))
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    for name in others:
        with refused(f"{name}: expected the device of {first} ({arguments[first].device}), got {elsewhere}"):
            function(**arguments | {name: arguments[name].to(elsewhere)})
