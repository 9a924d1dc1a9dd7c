"""Rewrites a checkpoint in another format, one shard at a time."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.configs import Contents, write_config
from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.output import expect_outside
from kernels_py._checkpoints.scheme import without_quantization
from kernels_py._formats.registry import LAYOUTS
from kernels_py._hf.convert.recipes import Recipe, holds_its_numbers, repacking
from kernels_py._hf.convert.rounding import rounding
from kernels_py._hf.convert.sources import dense_sources, packed_source, sources_in_packed_stacks
from kernels_py._hf.convert.writing import write_checkpoint
from kernels_py._hf.modules.packed import dequantize
from kernels_py._hf.survey.skeleton import build_skeleton
from kernels_py._hf.survey.survey import NUMBER, Survey, survey


class Report(NamedTuple):
    packed: int
    rounded_again: int  # of those
    bits: int
    group_sizes: list[int]
    left_dense: dict[str, str]  # name to reason
    left_out: list[str]  # files
    is_symmetric: bool
    nbytes: int


def rewrite(
    checkpoint: Checkpoint,
    folder: Path,
    format_name: str,
    group_size: int | None,
    device: torch.device,
    trust_remote_code: bool,
    spent: Collection[str] = (),
) -> Report:
    """`spent` names files beside the weights that are not to be copied."""
    expect_outside(folder, checkpoint.folder)
    model = build_skeleton(checkpoint, trust_remote_code)
    found = survey(model, checkpoint)
    again: dict[str, Recipe] = {}
    if checkpoint.scheme is None:
        sources, refused = dense_sources(model, checkpoint, found)
        recipes, unfit = rounding(sources, format_name, group_size)
        refused |= unfit
    else:
        exact, again = _from_packed_layers(checkpoint, found, format_name, group_size)
        recipes, refused = exact | again, {}
    dequantized = {key: layer for layer in found.dequantized.values() for key in layer.keys()}  # noqa: SIM118
    refused |= {
        layer.name: "few readers take it packed, so it is dequantized" for layer in dequantized.values()
    }
    if not recipes:
        reasons = [f"; {name}: {reason}" for name, reason in refused.items()]
        raise ValueError(f"no layer can be packed{''.join(reasons[:1])}")
    sizes = sorted({recipe.group_size for recipe in recipes.values()})
    if group_size is not None and sizes != [group_size]:
        raise ValueError(f"the input has groups of {sizes}; another size would take a second rounding")

    for path in found.concatenated:
        raise ValueError(f"{path} is stored in parts, which other readers of {format_name} would not find")
    if not FORMATS[format_name].writes_conv1d and any(type(each) is Conv1D for each in model.modules()):
        raise ValueError("compressed-tensors cannot pack Conv1D layers; it would fill them at random")

    contents = _contents(model, checkpoint, found, recipes)
    config = without_quantization(checkpoint.config) | {
        "quantization_config": write_config(format_name, contents)
    }
    made_at: dict[str, list[str]] = {key: [] for recipe in recipes.values() for key in recipe.keys}
    for name, recipe in recipes.items():
        made_at[recipe.keys[0]].append(name)  # its other tensors may lie in other shards
    dropped = set(found.activation_ranges)  # the new config quantizes no activations

    def tensors_for(key: str) -> Iterator[tuple[str, Tensor]]:
        if layer := dequantized.get(key):
            if key.endswith(f".{FORMATS[layer.format].codes}"):
                weight = dequantize(layer, layer.fetch(checkpoint.shards), checkpoint.natural_dtype())
                yield f"{layer.name}.weight", weight
        elif key not in made_at and key not in dropped:
            yield key, checkpoint.shards.read(key)
        for name in made_at.get(key, ()):
            for part, tensor in _stored_form(recipes[name], contents, device).items():
                yield f"{name}.{part}", tensor

    left_out, nbytes = write_checkpoint(checkpoint, found, folder, config, spent, tensors_for)
    return Report(
        len(recipes),
        len(again),
        LAYOUTS[FORMATS[format_name].layout].widths[0],
        sizes,
        refused,
        left_out,
        contents.is_symmetric,
        nbytes,
    )


def _from_packed_layers(
    checkpoint: Checkpoint, found: Survey, format_name: str, group_size: int | None
) -> tuple[dict[str, Recipe], dict[str, Recipe]]:
    """The layers that keep their values, and those that are rounded again."""
    if found.activation_scales and not LAYOUTS[FORMATS[format_name].layout].awq_format:
        raise ValueError(f"{next(iter(found.activation_scales))} has activation scales, which only AWQ holds")
    layers = list(found._replace(stacks={}).layers())
    exact = repacking(
        checkpoint, [each for each in layers if holds_its_numbers(format_name, each)], format_name
    )
    others = {each.name: packed_source(checkpoint, found, each) for each in layers if each.name not in exact}
    others |= sources_in_packed_stacks(checkpoint, found)
    size = group_size or next((recipe.group_size for recipe in exact.values()), None)
    again, unfit = rounding(others, format_name, size) if others else ({}, {})
    for name, reason in unfit.items():
        raise ValueError(f"{name}: {reason}")
    return exact, again


def _stored_form(recipe: Recipe, contents: Contents, device: torch.device) -> dict[str, Tensor]:
    tensors = recipe.make(device)
    tensors.pop("weight_g_idx", None)
    if contents.is_symmetric:
        tensors.pop("weight_zero_point", None)
    return tensors


def _contents(model: Any, checkpoint: Checkpoint, found: Survey, recipes: Mapping[str, Recipe]) -> Contents:
    matrices = [
        name
        for name, entries in checkpoint.modules().items()
        if name not in recipes and "weight" in entries and len(entries["weight"].shape) == 2
    ]
    matrices += [layer.name for layer in found.dequantized.values()]
    packed = {found.names.module_of(name) for name in recipes}
    linears = [path for path, module in found.names.modules.items() if isinstance(module, nn.Linear)]
    head = model.get_output_embeddings()
    return Contents(
        {found.names.in_full(name): recipe.group_size for name, recipe in recipes.items()},
        [found.names.in_full(name) for name in matrices if NUMBER.search(f"{name}.")],
        [path for path in linears if path not in packed],
        all(recipe.is_symmetric for recipe in recipes.values()),
        any(recipe.has_act_order for recipe in recipes.values()),
        any(found.names.modules[path] is head for path in found.linears),
        checkpoint.scheme.config.get("kv_cache_scheme") if checkpoint.scheme else None,
    )
