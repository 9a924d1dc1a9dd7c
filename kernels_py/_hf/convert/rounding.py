"""Rounds to nearest: a dense model's layers, or packed ones of a type that the new format cannot hold."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import StoredLayer, blaming
from kernels_py._checkpoints.repacked import Repacked
from kernels_py._formats import numbers
from kernels_py._formats.layout import Tensors
from kernels_py._formats.quantize import quantize, quantize_symmetric
from kernels_py._formats.values import weights_from
from kernels_py._hf.convert.recipes import Recipe, keys_replaced
from kernels_py._hf.modules.packed import dequantize
from kernels_py._hf.survey.names import Kind, Place
from kernels_py._hf.survey.survey import NUMBER, Survey

GROUP_SIZES = (128, 64, 32)  # rounding takes the first that suits every layer that any of them suits
_FINEST_SCALE = 2.0**-21  # below it, float16's own steps add more than an eighth to the rounding error
_SMALLEST_MATRIX = 32  # a convolution's taps are fewer
# Routers are tiny, and a small error changes their choice. Mamba reads its dt_proj's weight itself.
_LEFT_DENSE = {"gate", "router", "shared_expert_gate", "dt_proj"}


def rounding(
    model: Any, checkpoint: Checkpoint, found: Survey, format_name: str, group_size: int | None
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Also gives the layers that stay dense, with the reasons."""
    places, refused = _dense_layers(model, checkpoint, found)
    trials = {size: _refusals(places, format_name, size) for size in _sizes_to_try(format_name, group_size)}
    size = min(trials, key=lambda size: len(trials[size]))
    refused |= trials[size]
    names = [name for name in places if name not in refused]

    def read(name: str, device: torch.device) -> Tensor:
        weight = checkpoint.shards.read(f"{name}.weight").to(device)
        return weight if type(found.names.modules[places[name].path]) is Conv1D else weight.T

    keys = {name: [f"{name}.weight"] for name in names}
    return _recipes(keys, read, format_name, size, any(places[name].expert for name in names)), refused


def rounding_again(
    checkpoint: Checkpoint,
    layers: Sequence[StoredLayer],
    format_name: str,
    group_size: int | None,
    has_experts: bool,
) -> dict[str, Recipe]:
    by_name = {layer.name: layer for layer in layers}
    for size in _sizes_to_try(format_name, group_size):
        refused = [
            (each.name, why) for each in layers if (why := _refusal(*each.features[:2], format_name, size))
        ]
        if not refused:
            break
    else:
        raise ValueError(": ".join(refused[0]))

    def read(name: str, device: torch.device) -> Tensor:
        tensors = {
            key: each.to(device)
            for key, each in by_name[name].fetch(checkpoint.shards).items()
            if key != "bias"
        }
        return dequantize(by_name[name], tensors, checkpoint.natural_dtype()).T

    keys = {name: keys_replaced(layer) for name, layer in by_name.items()}
    return _recipes(keys, read, format_name, size, has_experts)


def _sizes_to_try(format_name: str, group_size: int | None) -> Sequence[int]:
    if format_name != "fp8":
        return [group_size] if group_size else GROUP_SIZES
    if group_size not in (None, -1):
        raise ValueError("fp8 is written with one scale for each output, and takes no --group-size")
    return [-1]


def _recipes(
    keys: Mapping[str, list[str]],
    read: Callable[[str, torch.device], Tensor],
    format_name: str,
    group_size: int,
    has_experts: bool,
) -> dict[str, Recipe]:
    """`read` gives a layer's W [K, N]."""
    target = FORMATS[format_name]
    is_symmetric = (
        target.repacks
        or not target.writes_zero_point_0
        or (has_experts and not target.writes_experts_zero_points)
    )

    def make(name: str, device: torch.device) -> Tensors:
        weight = read(name, device)
        rows = len(weight) if group_size == -1 else min(group_size, len(weight))
        # compressed-tensors casts scales to the model's dtype as it loads.
        keeps_dtype = target.writes_bfloat16_scales and weight.dtype == torch.bfloat16
        dtype = torch.bfloat16 if keeps_dtype else torch.float16
        with blaming(name):
            if target.layout == "fp8":
                values = numbers.round_to_fp8(weight, rows, dtype)
            elif target.layout == "int8":
                values = numbers.round_to_integers(weight, 8, rows, dtype, is_symmetric=True)
            else:
                values = numbers.Unpacked(
                    *(quantize_symmetric if is_symmetric else quantize)(weight, group_size, scale_dtype=dtype)
                )
            if not values.scales.isfinite().all():
                raise ValueError("its weights are too large for float16 scales")
            if dtype == torch.float16 and values.scales.max() < _FINEST_SCALE and weight.any():
                raise ValueError(
                    "its weights are too small for float16 scales; compressed-tensors has bfloat16 ones"
                )
            if isinstance(target, Repacked):
                return target.pack(values)
            return target.write(weights_from(values, None, target.layout, rows))

    return {name: Recipe(own, group_size, partial(make, name), is_symmetric) for name, own in keys.items()}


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
        specs_of(format_name, k, n, k if group_size == -1 else group_size)
    except ValueError as error:
        return str(error)
    return None
