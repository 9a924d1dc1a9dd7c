"""QuantLinear layers that hold known weights."""

import torch

import kinds
from kernels_py import QuantLinear
from support import FP16, assert_same

K, N, GROUP_SIZE = 256, 64, 32
KINDS = kinds.only("gemm", "gemv", "decode", "gptq", "act-order", "uneven", "exl2-uneven", "int8", "nvfp4")
each_kind = kinds.each_kind(KINDS)
each_reordering_kind = kinds.each_kind(kinds.only("act-order", "uneven", "exl2-uneven"))


def checkpoint_of(layer):
    """The tensors that a file holds for this layer."""
    state = layer.packed._asdict() | {"bias": (torch.arange(layer.n, device=layer.device) / 4).half()}
    if layer.layout == "gptq":
        state["g_idx"] = layer.group_of_row.int()
    if layer.layout in kinds.TILED:
        state["order"] = state["qweight"].new_empty(0)
    if layer.layout == "exl2":
        del state["q_perm"]
        state |= {"q_invperm": state["q_invperm"].int(), "q_scale_max": state["q_scale_max"] * 256}
    return state


def blank_for(layer, **options):
    options = {"device": layer.device, "group_size": layer.group_size} | options
    return QuantLinear(layer.k, layer.n, layout=layer.layout, **options)


def loaded(kind, device, dtype=FP16):
    layer = kind(K, N, GROUP_SIZE, device, exact=True)
    linear = blank_for(layer, dtype=dtype)
    linear.load_state_dict(checkpoint_of(layer))
    return layer, linear


def assert_computes(linear, layer, dtype=FP16):
    x = layer.small_integers(3, dtype)
    assert_same(linear(x), (x.double() @ layer.dense + checkpoint_of(layer)["bias"].to(dtype)).to(dtype))
