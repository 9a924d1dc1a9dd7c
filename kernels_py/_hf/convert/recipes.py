"""What `convert` makes of each layer: a dense one rounded, or a packed one in another layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import StoredLayer, blaming, for_activations
from kernels_py._formats.act_order import groups_in_order
from kernels_py._formats.convert import pack
from kernels_py._formats.quantize import quantize, quantize_symmetric
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._formats.weights import Weights, has_equal_runs, in_layout
from kernels_py._hf.survey.names import Kind, Place
from kernels_py._hf.survey.survey import NUMBER, Survey

GROUP_SIZES = (128, 64, 32)  # rounding takes the first that suits every layer that any of them suits
_FINEST_SCALE = 2.0**-21  # below it, float16's own steps add more than an eighth to the rounding error
_SMALLEST_MATRIX = 32  # a convolution's taps are fewer
# Routers are tiny, and a small error changes their choice. Mamba reads its dt_proj's weight itself.
_LEFT_DENSE = {"gate", "router", "shared_expert_gate", "dt_proj"}


class Recipe(NamedTuple):
    keys: list[str]  # that it replaces; the first is the largest
    group_size: int  # as a config states it
    make: Callable[[torch.device], Weights]
    is_symmetric: bool = False
    has_act_order: bool = False


def repacking(checkpoint: Checkpoint, found: Survey, format_name: str) -> dict[str, Recipe]:
    scheme, target = checkpoint.scheme, FORMATS[format_name]
    layout = INT4_LAYOUTS[target.layout]
    assert scheme is not None
    if FORMATS[scheme.format].layout not in INT4_LAYOUTS:
        raise ValueError(
            "EXL2's mixed widths and scales fit no 4-bit format; convert the dense model instead"
        )
    if found.activation_scales and not layout.awq_format:
        raise ValueError(f"{next(iter(found.activation_scales))} has activation scales, which only AWQ holds")

    def make(layer: StoredLayer, device: torch.device) -> Weights:
        weights = layer.read(layer.fetch(checkpoint.shards))
        weights.tensors.pop("bias", None)
        with blaming(layer.name):
            if target.writes_bfloat16_scales:
                weights = for_activations(weights, torch.bfloat16)
            else:
                weights = _with_float16_scales(weights)
            return in_layout(weights.copied_to(device), layout.name)

    recipes = {}
    for layer in found.layers():
        rule, weights = layer.rule, layer.read(layer.fetch(checkpoint.shards))
        is_regular = has_equal_runs(weights) and weights.k % rule.group_size == 0
        with blaming(layer.name):
            if not is_regular and not target.writes_act_order:
                raise ValueError("it has act-order or a short last group, which only gptq and gptq_v2 hold")
            specs_of(format_name, weights.k, weights.n, weights.group_size)
            source = INT4_LAYOUTS[weights.layout]
            # An AWQ config says nothing of them.
            zeros = None if layout.awq_format else source.zero_points(weights.tensors, weights.group_size)
            if not target.writes_zero_point_0 and zeros is not None and not zeros.all():
                raise ValueError("it has a zero point of 0, which readers of gptq differ on; use gptq_v2")
        codes = FORMATS[layer.format].codes
        names = [codes, *(name for name in layer.entries if name not in (codes, "bias"))]
        if "bias" in layer.entries and not layer.features.has_bias:
            names.append("bias")
        g_idx = weights.tensors.get("g_idx")
        recipes[layer.name] = Recipe(
            [f"{layer.name}.{name}" for name in names],
            rule.group_size,
            partial(make, layer),
            zeros is not None and bool((zeros == 8).all()),
            g_idx is not None and not g_idx.equal(groups_in_order(weights.k, weights.group_size, "cpu")),
        )
    return recipes


def _with_float16_scales(weights: Weights) -> Weights:
    scales = weights.tensors["scales"]
    try:
        if (scales.half() == 0).equal(scales == 0):
            return for_activations(weights, torch.float16)
    except ValueError:
        pass
    raise ValueError("its scales do not fit float16; only compressed-tensors holds them in bfloat16")


def rounding(
    model: Any, checkpoint: Checkpoint, found: Survey, format_name: str, group_size: int | None
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Also gives the layers that stay dense, with the reasons."""
    places, refused = _dense_layers(model, checkpoint, found)
    trials = {
        size: _refusals(places, format_name, size) for size in ([group_size] if group_size else GROUP_SIZES)
    }
    size = min(trials, key=lambda size: len(trials[size]))
    refused |= trials[size]
    target, names = FORMATS[format_name], [name for name in places if name not in refused]
    has_experts = any(places[name].expert for name in names)
    is_symmetric = not target.writes_zero_point_0 or (has_experts and not target.writes_experts_zero_points)
    round_ = quantize_symmetric if is_symmetric else quantize

    def make(name: str, device: torch.device) -> Weights:
        k, n, _ = places[name].features
        weight = checkpoint.shards.read(f"{name}.weight").to(device)
        weight = weight if type(found.names.modules[places[name].path]) is Conv1D else weight.T
        # compressed-tensors casts scales to the model's dtype as it loads.
        keeps_dtype = target.writes_bfloat16_scales and weight.dtype == torch.bfloat16
        with blaming(name):
            values = round_(weight, size, scale_dtype=torch.bfloat16 if keeps_dtype else torch.float16)
            if values.scales.dtype == torch.float16 and values.scales.max() < _FINEST_SCALE and weight.any():
                raise ValueError(
                    "its weights are too small for float16 scales; compressed-tensors has bfloat16 ones"
                )
            packed, rows = pack(*values, layout=target.layout), k // len(values.scales)
        return Weights(target.layout, k, n, rows, INT4_LAYOUTS[target.layout].named(packed, k, rows))

    return {
        name: Recipe([f"{name}.weight"], size, partial(make, name), is_symmetric) for name in names
    }, refused


def _dense_layers(
    model: Any, checkpoint: Checkpoint, found: Survey
) -> tuple[dict[str, Place], dict[str, str]]:
    """Those in the language model's blocks. A vision tower, the embedding and the head stay dense."""
    decoder = model.get_decoder() if model.config.sub_configs else model
    inside = {id(module) for module in decoder.modules()}
    places, refused = {}, {}
    for name, entries in checkpoint.modules().items():
        is_matrix = "weight" in entries and len(entries["weight"].shape) == 2
        if not is_matrix or not NUMBER.search(f"{name}.") or _LEFT_DENSE.intersection(name.split(".")[-2:]):
            continue
        try:
            place = found.names.place_of(name)
        except ValueError as error:
            refused[name] = str(error)
            continue
        if place and place.kind is not Kind.DEQUANTIZED and id(found.names.modules[place.path]) in inside:
            places[name] = place
    for key, entry in checkpoint.shards.entries.items():
        is_a_layers = len(entry.shape) == 2 and key.endswith(".weight")
        is_large = len(entry.shape) >= 2 and min(entry.shape[-2:]) >= _SMALLEST_MATRIX
        if is_large and not is_a_layers and NUMBER.search(key) and key not in found.unused:
            is_stack = len(entry.shape) == 3 or "experts" in key
            refused[key] = "its experts are stored as one tensor" if is_stack else "it is no linear layer's"
    return places, refused


def _refusals(places: dict[str, Place], format_name: str, group_size: int) -> dict[str, str]:
    """By layer. The experts of a block are packed all together or not at all."""
    of_path = {
        place.path: reason
        for place in places.values()
        if (reason := _refusal(place.features.k, place.features.n, format_name, group_size))
    }
    return {name: of_path[place.path] for name, place in places.items() if place.path in of_path}


def _refusal(k: int, n: int, format_name: str, group_size: int) -> str | None:
    if k % group_size != 0:
        return f"K = {k} is not a multiple of the group size, {group_size}"
    try:
        specs_of(format_name, k, n, group_size)
    except ValueError as error:
        return str(error)
    return None
