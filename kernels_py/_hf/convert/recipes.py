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
from kernels_py._formats.common import unpack_nibbles
from kernels_py._formats.convert import pack, unpack
from kernels_py._formats.quantize import MAX_CODE, quantize, quantize_symmetric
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
    scheme, layout = checkpoint.scheme, FORMATS[format_name].layout
    assert scheme is not None
    if scheme.format == "exl2":
        raise ValueError(
            "EXL2's mixed widths and scales fit no 4-bit format; convert the dense model instead"
        )
    if found.activation_scales and layout == "gptq":
        raise ValueError(f"{next(iter(found.activation_scales))} has activation scales, which only AWQ holds")

    def make(layer: StoredLayer, device: torch.device) -> Weights:
        weights = layer.read(layer.fetch(checkpoint.shards))
        weights.tensors.pop("bias", None)
        with blaming(layer.name):
            if format_name == "compressed-tensors":  # only its readers know bfloat16 scales
                weights = for_activations(weights, torch.bfloat16)
            else:
                weights = _with_float16_scales(weights)
            return in_layout(weights.copied_to(device), layout)

    recipes = {}
    for layer in found.layers():
        rule, weights = layer.rule, layer.read(layer.fetch(checkpoint.shards))
        is_regular = has_equal_runs(weights) and weights.k % rule.group_size == 0
        with blaming(layer.name):
            if not is_regular and not format_name.startswith("gptq"):
                raise ValueError("it has act-order or a short last group, which only gptq and gptq_v2 hold")
            specs_of(format_name, weights.k, weights.n, weights.group_size)
            zeros = _zero_points(weights) if layout == "gptq" else None
            if format_name == "gptq" and zeros is not None and not zeros.all():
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


def _zero_points(weights: Weights) -> torch.Tensor:
    """In any order. Only the padded layouts need their codes read for it."""
    if weights.layout in ("gemm", "gptq"):
        return (unpack_nibbles(weights.tensors["qzeros"]) + (weights.layout == "gptq")) & MAX_CODE
    packed = (weights.tensors[name] for name in ("qweight", "scales", "qzeros"))
    return unpack(*packed, layout=weights.layout, group_size=weights.group_size).zeros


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
    layout, names = FORMATS[format_name].layout, [name for name in places if name not in refused]
    # Readers of gptq differ on a zero point of 0, and transformers has no place for experts' zero points.
    has_experts = any(places[name].expert for name in names)
    is_symmetric = format_name == "gptq" or (format_name == "compressed-tensors" and has_experts)
    round_ = quantize_symmetric if is_symmetric else quantize

    def make(name: str, device: torch.device) -> Weights:
        k, n, _ = places[name].features
        weight = checkpoint.shards.read(f"{name}.weight").to(device)
        weight = weight if type(found.names.modules[places[name].path]) is Conv1D else weight.T
        # compressed-tensors casts scales to the model's dtype as it loads.
        keeps_dtype = format_name == "compressed-tensors" and weight.dtype == torch.bfloat16
        with blaming(name):
            values = round_(weight, size, scale_dtype=torch.bfloat16 if keeps_dtype else torch.float16)
            if values.scales.dtype == torch.float16 and values.scales.max() < _FINEST_SCALE and weight.any():
                raise ValueError(
                    "its weights are too small for float16 scales; compressed-tensors has bfloat16 ones"
                )
            tensors, rows = pack(*values, layout=layout)._asdict(), k // len(values.scales)
        if layout == "gptq":
            tensors["g_idx"] = groups_in_order(k, rows, device)
        return Weights(layout, k, n, rows, tensors)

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
