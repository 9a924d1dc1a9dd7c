"""What `convert` makes of a layer, and how it moves a packed one into another format with the same values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import StoredLayer, blaming, for_activations
from kernels_py._checkpoints.repacked import Repacked
from kernels_py._formats.act_order import groups_in_order
from kernels_py._formats.layout import Int4Layout, Tensors
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS
from kernels_py._formats.tiled import TiledIntegers
from kernels_py._formats.values import values_of, weights_from, widened
from kernels_py._formats.weights import Weights, has_equal_runs, in_layout


class Recipe(NamedTuple):
    keys: list[str]  # that it replaces; the first is the largest
    group_size: int  # as a config states it
    make: Callable[[torch.device], Tensors]  # the new file's
    is_symmetric: bool = False
    has_act_order: bool = False


def keys_replaced(layer: StoredLayer) -> list[str]:
    codes = FORMATS[layer.format].codes
    names = [codes, *(name for name in layer.entries if name not in (codes, "bias"))]
    if "bias" in layer.entries and not layer.features.has_bias:
        names.append("bias")
    return [layer.key_of(name) for name in names]


def holds_its_numbers(format_name: str, layer: StoredLayer) -> bool:
    source, target = LAYOUTS[layer.layout], LAYOUTS[FORMATS[format_name].layout]
    if len(source.widths) > 1:
        raise ValueError(
            "EXL2's mixed widths and scales fit no 4-bit format; convert the dense model instead"
        )
    if all(isinstance(each, Int4Layout | TiledIntegers) for each in (source, target)):
        return source.widths <= target.widths
    return source is target and layer.rule.group_size == -1


def repacking(checkpoint: Checkpoint, layers: Sequence[StoredLayer], format_name: str) -> dict[str, Recipe]:
    target = FORMATS[format_name]
    [bits] = LAYOUTS[target.layout].widths

    def read(layer: StoredLayer) -> Weights:
        """With as many bits as the target has."""
        weights = layer.read(layer.fetch(checkpoint.shards))
        weights.tensors.pop("bias", None)
        if (own := LAYOUTS[layer.layout].widths[0]) == bits:
            return weights
        if layer.layout in INT4_LAYOUTS:  # this raises for offsets that are no zero points
            weights = in_layout(weights, "gptq")
        values, g_idx = values_of(weights)
        return weights_from(
            widened(values, own, bits), g_idx, "gptq" if bits == 4 else target.layout, weights.group_size
        )

    def make(layer: StoredLayer, device: torch.device) -> Tensors:
        weights = read(layer)
        with blaming(layer.name):
            if isinstance(target, Repacked):
                return target.write(weights.copied_to(device))
            if target.writes_bfloat16_scales:
                weights = for_activations(weights, torch.bfloat16)
            else:
                weights = _with_float16_scales(weights)
            return target.write(in_layout(weights.copied_to(device), target.layout))

    recipes = {}
    for layer in layers:
        rule, weights = layer.rule, read(layer)
        g_idx, in_order = weights.tensors.get("g_idx"), groups_in_order(weights.k, weights.group_size, "cpu")
        has_act_order = bool(len(weights.tensors.get("order", ()))) or (
            g_idx is not None and not g_idx.equal(in_order)
        )
        is_regular = has_equal_runs(weights) and weights.k % rule.group_size == 0 and not has_act_order
        with blaming(layer.name):
            if not is_regular and not target.writes_act_order:
                raise ValueError("it has act-order or a short last group, which only gptq and gptq_v2 hold")
            specs_of(format_name, weights.k, weights.n, weights.group_size)
            # An AWQ config says nothing of them.
            zeros = None if LAYOUTS[target.layout].awq_format else _zero_points(weights)
            if not target.writes_zero_point_0 and zeros is not None and not zeros.all():
                raise ValueError("it has a zero point of 0, which readers of gptq differ on; use gptq_v2")
        is_symmetric = target.layout == "fp8" or (zeros is not None and bool((zeros == 1 << bits - 1).all()))
        recipes[layer.name] = Recipe(
            keys_replaced(layer), rule.group_size, partial(make, layer), is_symmetric, has_act_order
        )
    return recipes


def _zero_points(weights: Weights) -> torch.Tensor | None:
    if layout := INT4_LAYOUTS.get(weights.layout):
        return layout.zero_points(weights.tensors, weights.group_size)
    return values_of(weights)[0].zeros


def _with_float16_scales(weights: Weights) -> Weights:
    scales = weights.tensors["scales"]
    try:
        if (scales.half() == 0).equal(scales == 0):
            return for_activations(weights, torch.float16)
    except ValueError:
        pass
    raise ValueError("its scales do not fit float16; only compressed-tensors holds them in bfloat16")
