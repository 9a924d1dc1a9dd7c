"""Puts packed modules into a model that has no weights yet, and fills them once it has the dense ones."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from kernels_py._checkpoints.shards import Shards
from kernels_py._hf.decode import self_attention
from kernels_py._hf.load import sharding
from kernels_py._hf.modules.blocks import GatedMlp, ScaledActivation, stand_in_for
from kernels_py._hf.modules.experts import PackedExperts, UnroutedExperts
from kernels_py._hf.modules.joined import Siblings, share_within
from kernels_py._hf.modules.linear import Concatenated, PackedLinear
from kernels_py._hf.modules.packed import LayerCodec, PackedModule, dequantize, give
from kernels_py._hf.modules.stacked_experts import StackedExperts
from kernels_py._hf.survey.names import PARTS
from kernels_py._hf.survey.siblings import SIBLINGS
from kernels_py._hf.survey.stacking import stacking_of
from kernels_py._hf.survey.survey import NUMBER, Survey, name_among_experts
from kernels_py._nn.collectives import ProcessGroup


def prepare(
    model: Any,
    found: Survey,
    dtype: torch.dtype,
    process_group: ProcessGroup | None,
    fp8_paths: Collection[str],
) -> None:
    splits = sharding.plan_splits(model, found, process_group) if process_group else {}
    for path, layer in found.linears.items():
        codec = LayerCodec(layer, splits.get(path), "fp8" if path in fp8_paths else None)
        model.set_submodule(path, PackedLinear(codec, dtype))
    for path in found.concatenated:
        parent, _, name = path.rpartition(".")
        model.set_submodule(path, Concatenated(model.get_submodule(parent), PARTS[name]))
    for path, layers in found.experts.items():
        stacking = stacking_of(original := model.get_submodule(path))
        kind = UnroutedExperts if stacking and stacking.is_unrouted else PackedExperts
        experts = kind(layers, original, dtype, process_group)
        for codec in experts.codecs.values():
            if codec.split:
                sharding.expect_shares(codec.stored, codec.split)
        model.set_submodule(path, experts)
    for path, stacks in found.stacks.items():
        model.set_submodule(path, StackedExperts(stacks, model.get_submodule(path), dtype))
    if process_group:
        sharding.split_vocabulary(model, found, process_group)
    for path, length in found.activation_scales.items():
        model.set_submodule(path, ScaledActivation(model.get_submodule(path), length))
    _fuse(model)
    _untie_packed_layers(model, found)
    _hide_own_tensors(model, found)


def _fuse(model: Any) -> None:
    groups: dict[nn.Module, list[Siblings]] = {}
    for path, original in reversed(list(model.named_modules())):
        if (module := stand_in_for(original)) is not None:
            model.set_submodule(path, module)
        else:
            module = original
        # There, keys come from elsewhere.
        if model.config.is_encoder_decoder or "cross" in path or not (found := _introduce_siblings(module)):
            continue
        if isinstance(module, GatedMlp):
            module.groups = found
        else:
            share_within(module, found)
            groups[module] = found
    self_attention.install(model, groups)


def _introduce_siblings(module: nn.Module) -> list[Siblings]:
    groups = []
    for names in SIBLINGS:
        children = [module._modules.get(name) for name in names]
        packed = [child for child in children if isinstance(child, PackedLinear)]
        if len(packed) == len(names) and len({child.split for child in packed}) == 1:
            groups.append(Siblings(packed))
            groups[-1].belong_to(module, names)
    return groups


def _untie_packed_layers(model: Any, found: Survey) -> None:
    """A packed head has weights of its own, whatever the config says. `fill` ties one that the file lacks."""
    packed = found.linears.keys() | found.dequantized.keys()
    tied = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if all(key.rpartition(".")[0] not in packed for key in (target, source))
    }
    if len(tied) < len(model.all_tied_weights_keys):
        model.all_tied_weights_keys, model._tied_weights_keys = tied, dict(tied)


def _hide_own_tensors(model: Any, found: Survey) -> None:
    """Or transformers would report those that `fill` reads. It tries each pattern on each key: keep few."""
    stored = [key for layer in (*found.layers(), *found.dequantized.values()) for key in layer.keys()]  # noqa: SIM118
    stored += [f"{layer.name}.weight" for _, layer in found.dense_projections()]
    stored += found.activation_ranges
    alike = {NUMBER.sub("0", key) for key in stored}
    keys = alike | {found.names.key_of(key)[0] for key in alike}
    patterns = {r"\d+".join(map(re.escape, NUMBER.split(key))) + "$" for key in keys}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}
    filled = [*found.dequantized, *found.tied_to_dequantized]
    for module in map(model.get_submodule, filled):
        module._is_hf_initialized = not module._buffers  # such as Gemma's scale, which no file holds
    missing = {f"^{re.escape(path)}\\.weight$" for path in filled}
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *missing}


def fill(model: Any, found: Survey, shards: Shards, dtype: torch.dtype) -> None:
    for path, layer in found.dequantized.items():
        model.get_parameter(f"{path}.weight").data.copy_(dequantize(layer, layer.fetch(shards), dtype))
    for path, source in found.tied_to_dequantized.items():
        model.get_submodule(path).weight = model.get_parameter(f"{source}.weight")
        model.all_tied_weights_keys[f"{path}.weight"] = model._tied_weights_keys[f"{path}.weight"] = (
            f"{source}.weight"
        )
    for path, projection in found.dense_projections():
        experts = model.get_submodule(path.rsplit(".", 2)[0])
        experts.add_dense(name_among_experts(path), shards.read(f"{projection.name}.weight"))
    for module in list(model.modules()):
        if isinstance(module, PackedModule) and not module.is_filled:
            members = module.siblings.members if isinstance(module, PackedLinear) else [module]
            codecs = [codec for member in members for codec in member.codecs.values()]
            give(module, {each: each.stored.fetch(shards) for each in codecs})
