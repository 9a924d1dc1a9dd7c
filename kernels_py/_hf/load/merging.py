"""Lets peft merge adapters into packed layers, which become dense: rounding again would lose much of them."""

import functools
import gc
import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from kernels_py._base.arguments import FLOAT_DTYPES, name_of
from kernels_py._hf.decode.generate import fast_path_of
from kernels_py._hf.load import saving
from kernels_py._hf.load.merged import settle_ties
from kernels_py._hf.modules.joined import Siblings
from kernels_py._hf.modules.linear import PackedLinear
from kernels_py._hf.modules.packed import in_float32

_PEFT = "peft.tuners.tuners_utils"
_SET_ASIDE = "_packed_layer"  # an attribute of peft's layer while it is merged


class _SetAside(NamedTuple):
    """So that unmerging gives back the same bits."""

    packed: PackedLinear
    siblings: Siblings
    name: str | None  # among them


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Gives peft's objects our methods as they take a packed layer or model. peft itself is not changed."""
    if name not in ("base_layer", "model") or (peft := sys.modules.get(_PEFT)) is None:
        return
    methods: dict[str, Any] = {}
    if isinstance(parent, peft.BaseTunerLayer) and isinstance(child, PackedLinear):
        methods = {"merge": _merge, "unmerge": _unmerge}
    elif isinstance(parent, peft.BaseTuner) and isinstance(child, PreTrainedModel) and _is_ours(child):
        methods = {"merge_adapter": _merge_adapter, "merge_and_unload": _merge_and_unload}
    vars(parent).update({key: functools.partial(method, parent) for key, method in methods.items()})


def _is_ours(model: nn.Module) -> bool:
    """A dense model from load_model has our save_pretrained."""
    saves_here = getattr(model.save_pretrained, "func", None) is saving.save_pretrained
    return saves_here or any(isinstance(each, PackedLinear) for each in model.modules())


def install() -> None:
    """Importing peft takes seconds, and a program may do so later or never."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _merge(layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    _merge_in(layer.base_layer.weight.dtype, layer, safe_merge, adapter_names)


@torch.inference_mode(False)
@torch.no_grad()
def _merge_in(dtype: torch.dtype, layer: Any, safe_merge: bool, adapter_names: list[str] | None) -> None:
    """peft's own merge, into a float32 copy that is then rounded once. A failure changes nothing."""
    base, before = layer.base_layer, list(layer.merged_adapters)
    names = layer.active_adapters if adapter_names is None else adapter_names
    if not isinstance(names, str) and not (_adapters_of(layer) & set(names)) - set(before):
        return
    layer.base_layer = dense = _float32_copy(base)
    try:
        with torch.autocast(dense.weight.device.type, enabled=False):
            type(layer).merge(layer, safe_merge=safe_merge, adapter_names=adapter_names)
        if not all(each.isfinite().all() for each in dense.to(dtype).parameters()):
            raise ValueError(
                f"merging {', '.join(names)} gives weights that are not finite in {name_of(dtype)}"
            )
        _pass_on_hooks(base, dense)
        if isinstance(base, PackedLinear):
            siblings = base.siblings
            vars(layer)[_SET_ASIDE] = _SetAside(base, siblings, siblings.release(base))
    except BaseException:
        layer.base_layer, layer.merged_adapters = base, before
        raise


def _unmerge(layer: Any) -> None:
    if _SET_ASIDE not in vars(layer):
        type(layer).unmerge(layer)
        return
    (packed, siblings, name), weight = vars(layer)[_SET_ASIDE], layer.base_layer.weight
    with torch.inference_mode(False):  # the model may have been moved or cast since
        packed.to(weight.device, weight.dtype if weight.dtype in FLOAT_DTYPES else None)
        if name:
            siblings.admit(packed, name)
    layer.base_layer, layer.merged_adapters = packed.train(layer.training), []
    del vars(layer)[_SET_ASIDE]


def _adapters_of(layer: Any) -> set[str]:
    return {name for holder in layer.adapter_layer_names for name in getattr(layer, holder)}


def _float32_copy(base: nn.Linear) -> nn.Linear:
    dense = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
    if isinstance(base, PackedLinear):
        weight = in_float32(base.siblings.weights_of(base.codecs[""]))
    else:
        weight = base.weight.to(torch.float32, copy=True)
    dense.weight = nn.Parameter(weight, requires_grad=False)
    if base.bias is not None:
        dense.bias = nn.Parameter(base.bias.to(torch.float32, copy=True), requires_grad=False)
    return dense.train(base.training)


def _pass_on_hooks(old: nn.Module, new: nn.Module) -> None:
    """The same dicts, so that their handles still work."""
    vars(new).update(
        {name: held for name, held in vars(old).items() if name.startswith(("_forward_", "_backward_"))},
        _is_full_backward_hook=old._is_full_backward_hook,
    )
    if hook := vars(old).get("_hf_hook"):  # a device map's
        sys.modules["accelerate.hooks"].add_hook_to_module(new, hook)


def _merge_adapter(tuner: Any, adapter_names: list[str] | None = None, safe_merge: bool = False) -> None:
    _merge_packed_layers(tuner, adapter_names, safe_merge)
    type(tuner).merge_adapter(tuner, adapter_names=adapter_names, safe_merge=safe_merge)


def _merge_and_unload(
    tuner: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> Any:
    layers = _merge_packed_layers(tuner, adapter_names, safe_merge)
    model = type(tuner).merge_and_unload(
        tuner, progressbar=progressbar, safe_merge=safe_merge, adapter_names=adapter_names
    )
    model._hf_peft_config_loaded = False  # or save_pretrained would look for an adapter to save
    setattr(model, saving.HAS_MERGED, True)
    settle_ties(model)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.restate(model)
    for layer in layers:
        vars(layer).pop(_SET_ASIDE, None)
    if path := fast_path_of(model):
        path.forget()
    gc.collect()  # packed layers and their siblings refer to each other
    return model


def _merge_packed_layers(tuner: Any, names: list[str] | None, safe_merge: bool) -> list[Any]:
    """All or none, before peft unloads any. Returns all of peft's layers."""
    model, kind = tuner.model, sys.modules[_PEFT].BaseTunerLayer
    layers = {path: module for path, module in model.named_modules() if isinstance(module, kind)}
    for path, layer in layers.items():
        for name in layer.active_adapters if names is None else names:
            if getattr(layer, "lora_bias", {}).get(name) and getattr(layer.base_layer, "bias", None) is None:
                raise ValueError(f"the adapter {name} has lora_bias, but {path} has no bias to merge it into")
    packed = [
        layer for layer in layers.values() if isinstance(layer._modules.get("base_layer"), PackedLinear)
    ]
    dtype = model.dtype  # float32 after peft's preparation, and unlike a packed layer a dense one must match
    try:
        for layer in packed:
            _merge_in(dtype, layer, safe_merge, names)
    except BaseException:
        for layer in packed:
            if layer.merged:
                _unmerge(layer)
        raise
    _untie_adapted(model, layers)
    return list(layers.values())


@torch.inference_mode(False)
def _untie_adapted(model: Any, layers: dict[str, Any]) -> None:
    """peft would add what the head has learned to the embedding too, and the other way round."""
    for pair in list(model.all_tied_weights_keys.items()):
        for path, _, name in (key.rpartition(".") for key in pair):
            base = layers[path].get_base_layer() if path in layers else None
            if base is not None and (shared := base._parameters.get(name)) is not None:
                setattr(base, name, nn.Parameter(shared.detach().clone(), shared.requires_grad))
                break
    settle_ties(model)
