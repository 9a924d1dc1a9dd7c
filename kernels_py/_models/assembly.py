"""Puts packed modules into a model that has no weights yet, and fills them once it has the dense ones."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from kernels_py._checkpoints.shards import Shards
from kernels_py._layers.collectives import Team
from kernels_py._layers.weights import Weights
from kernels_py._models import self_attention, sharding
from kernels_py._models.blocks import ScaledActivation, stand_in_for
from kernels_py._models.experts import PackedExperts
from kernels_py._models.linear import PackedLinear, Siblings
from kernels_py._models.packed import Origin, PackedModule
from kernels_py._models.siblings import SIBLINGS
from kernels_py._models.survey import NUMBER, Survey


def prepare(model: Any, found: Survey, dtype: torch.dtype, team: Team | None) -> None:
    splits = sharding.plan_splits(model, found, team) if team else {}
    for path, layer in found.linears.items():
        model.set_submodule(path, PackedLinear(Origin(layer, splits.get(path)), dtype))
    for path, layers in found.experts.items():
        experts = PackedExperts(layers, model.get_submodule(path).act_fn, dtype, team)
        for origin in experts.origins.values():
            if origin.split:
                sharding.expect_shares(origin.stored, origin.split)
        model.set_submodule(path, experts)
    if team:
        sharding.split_vocabulary(model, found, team)
    for path, length in found.activation_scales.items():
        model.set_submodule(path, ScaledActivation(model.get_submodule(path), length))
    for path, module in reversed(list(model.named_modules())):
        if not model.config.is_encoder_decoder and "cross" not in path:  # there, keys come from elsewhere
            _introduce_siblings(module)
        if (stand_in := stand_in_for(module)) is not None:
            model.set_submodule(path, stand_in)
    self_attention.install(model)
    _untie_packed_layers(model, found)
    _hide_packed_tensors(model, found)


def _introduce_siblings(module: nn.Module) -> None:
    for names in SIBLINGS:
        children = [module._modules.get(name) for name in names]
        packed = [child for child in children if isinstance(child, PackedLinear)]
        if len(packed) == len(names) and len({child.split for child in packed}) == 1:
            Siblings(packed)


def _untie_packed_layers(model: Any, found: Survey) -> None:
    """A packed head has weights of its own, whatever the config says."""
    tied = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if all(key.rpartition(".")[0] not in found.linears for key in (target, source))
    }
    if len(tied) < len(model.all_tied_weights_keys):
        model.all_tied_weights_keys, model._tied_weights_keys = tied, dict(tied)


def _hide_packed_tensors(model: Any, found: Survey) -> None:
    """Or transformers would report them as unexpected. It tries each pattern on each key, so they are few."""
    stored = {NUMBER.sub("0", key) for layer in found.layers() for key in layer.keys()}  # noqa: SIM118
    keys = stored | {found.names.key_of(key)[0] for key in stored}
    patterns = {r"\d+".join(map(re.escape, NUMBER.split(key))) + "$" for key in keys}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


def fill(model: nn.Module, shards: Shards) -> None:
    def read(module: PackedModule) -> Iterator[Weights]:
        for origin in module.origins.values():
            yield origin.read(origin.stored.fetch(shards), module.activation_dtype)

    for module in list(model.modules()):
        if isinstance(module, PackedLinear) and not module.is_filled:
            module.siblings.hold([weights for member in module.siblings.members for weights in read(member)])
        elif isinstance(module, PackedExperts):
            module.hold(list(read(module)))
