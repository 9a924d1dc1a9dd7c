"""Rounds to nearest: a dense model's layers, or packed ones of a type that the new format cannot hold."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.layer import blaming
from kernels_py._checkpoints.repacked import Repacked
from kernels_py._formats import numbers
from kernels_py._formats.layout import Tensors
from kernels_py._formats.quantize import quantize, quantize_symmetric
from kernels_py._formats.values import weights_from
from kernels_py._hf.convert.recipes import Recipe
from kernels_py._hf.convert.sources import Source

GROUP_SIZES = (128, 64, 32)  # rounding takes the first that suits every layer that any of them suits
_FINEST_SCALE = 2.0**-21  # below it, float16's own steps add more than an eighth to the rounding error


def rounding(
    sources: Mapping[str, Source], format_name: str, group_size: int | None
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Also gives the layers that the format cannot hold, with the reasons."""
    trials = {size: _refusals(sources, format_name, size) for size in _sizes_to_try(format_name, group_size)}
    size = min(trials, key=lambda size: len(trials[size]))
    taken = {name: source for name, source in sources.items() if name not in trials[size]}
    return _recipes(taken, format_name, size), trials[size]


def _sizes_to_try(format_name: str, group_size: int | None) -> Sequence[int]:
    if format_name != "fp8":
        return [group_size] if group_size else GROUP_SIZES
    if group_size not in (None, -1):
        raise ValueError("fp8 is written with one scale for each output, and takes no --group-size")
    return [-1]


def _recipes(sources: Mapping[str, Source], format_name: str, group_size: int) -> dict[str, Recipe]:
    target, has_experts = FORMATS[format_name], any(source.is_expert for source in sources.values())
    is_symmetric = (
        target.repacks
        or not target.writes_zero_point_0
        or (has_experts and not target.writes_experts_zero_points)
    )

    def make(name: str, device: torch.device) -> Tensors:
        weight, read_bias = sources[name].read(device), sources[name].read_bias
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
            bias = {"bias": read_bias()} if read_bias else {}
            if isinstance(target, Repacked):
                return target.pack(values) | bias
            return target.write(weights_from(values, None, target.layout, rows)) | bias

    return {
        name: Recipe(source.keys, group_size, partial(make, name), is_symmetric)
        for name, source in sources.items()
    }


def _refusals(sources: Mapping[str, Source], format_name: str, group_size: int) -> dict[str, str]:
    of_owner = {
        source.owner: reason
        for source in sources.values()
        if (reason := _refusal(source.features.k, source.features.n, format_name, group_size))
    }
    return {name: of_owner[source.owner] for name, source in sources.items() if source.owner in of_owner}


def _refusal(k: int, n: int, format_name: str, group_size: int) -> str | None:
    if k % group_size != 0:
        return f"K = {k} is not a multiple of the group size, {group_size}"
    try:
        specs_of(format_name, k, n, k if group_size == -1 else group_size)
    except ValueError as error:
        return str(error)
    return None
