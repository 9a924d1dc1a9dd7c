"""Between a layer's weights and its bare codes, scales and zero points, in any layout but EXL2."""

import torch
from torch import Tensor

from kernels_py._base.arguments import expect_multiple
from kernels_py._formats import act_order
from kernels_py._formats.common import ceil_div
from kernels_py._formats.numbers import Unpacked
from kernels_py._formats.registry import INT4_LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.weights import Weights


def values_of(weights: Weights) -> tuple[Unpacked, Tensor]:
    """With the rows in x's order, and each one's group."""
    name, k, _, size, held = weights
    in_order = act_order.groups_in_order(k, size, held["qweight"].device)
    if layout := INT4_LAYOUTS.get(name):
        codes, scales, zeros = layout.decode(held["qweight"], held["scales"], held["qzeros"], size)
        return Unpacked(codes.byte(), scales, zeros.byte()), held.get("g_idx", in_order)
    values = TILED_LAYOUTS[name].decode(held, k)
    if not len(held["order"]):
        return values, in_order
    positions = held["order"].argsort()
    return values._replace(codes=values.codes[positions]), in_order[positions]


def weights_from(values: Unpacked, g_idx: Tensor | None, name: str, group_size: int) -> Weights:
    """The inverse, in a tiled layout or in one that has a g_idx."""
    (k, n), device = values.codes.shape, values.codes.device
    if g_idx is not None and not (g_idx > 0).any():  # zeros and -1 are two more ways to say "in order"
        g_idx = None
    if layout := INT4_LAYOUTS.get(name):
        assert values.zeros is not None
        tensors = layout.named(layout.pack(values.codes, values.scales, values.zeros), k, group_size)
        tensors |= {} if g_idx is None else {"g_idx": g_idx.int()}
    elif g_idx is None or (order := _rows_by_group(g_idx, k, group_size)) is None:
        tensors = TILED_LAYOUTS[name].encode(values)
    else:
        order = order.to(device)
        tensors = TILED_LAYOUTS[name].encode(values._replace(codes=values.codes[order])) | {"order": order}
    return Weights(name, k, n, group_size, tensors)


def widened(values: Unpacked, bits: int, new_bits: int) -> Unpacked:
    """The same integers. Symmetric ones stay so."""
    assert values.zeros is not None
    shift = (1 << new_bits - 1) - (1 << bits - 1)
    return Unpacked(values.codes + shift, values.scales, values.zeros + shift)


def padded_to_octets(values: Unpacked) -> Unpacked:
    if not (missing := -values.codes.shape[1] % 8):
        return values
    return Unpacked._make(None if t is None else torch.nn.functional.pad(t, (0, missing)) for t in values)


def _rows_by_group(g_idx: Tensor, k: int, group_size: int) -> Tensor | None:
    """None if they lie so already."""
    groups = ceil_div(k, group_size)
    size, order, uneven = act_order.arrange(act_order.read_g_idx(g_idx, k, groups), groups)
    if uneven is not None or size != group_size:
        raise ValueError("its g_idx gives groups of uneven sizes, which only 4-bit weights may have")
    if order is not None:
        expect_multiple("with act-order, in_features", k, 8)
    return order
