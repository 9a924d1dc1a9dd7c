"""What a model's checkpoint and config must say once some of its packed layers have become dense."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.configs import leaving_dense
from kernels_py._hf.modules.linear import PackedLinear
from kernels_py._hf.modules.packed import PackedModule, in_float32
from kernels_py._hf.survey import unpacking
from kernels_py._hf.survey.survey import Survey

State = dict[str, Tensor]


class Dense(NamedTuple):
    """The layers that have become so."""

    paths: frozenset[str]
    is_all: bool  # whether nothing is left to save packed


class MergedLayers:
    """Remembers what the checkpoint had packed."""

    def __init__(self, model: Any, found: Survey) -> None:
        modules, head = found.names.modules, model.get_output_embeddings()
        self._layers = found.linears | found.dequantized
        self._names = {path: found.names.in_full(layer.name) for path, layer in self._layers.items()}
        self._linears = frozenset(found.linears)
        self._head = next((path for path in found.linears if model.get_submodule(path) is head), None)
        self._transposed = {path for path in found.linears if type(modules.get(path)) is Conv1D}
        self._parts = {path: unpacking.parts_of(path) for path in found.concatenated}
        self._after_scales = {path: unpacking.layer_after(found, path) for path in found.activation_scales}
        self._ranges, self._only_for_packed = found.activation_ranges, unpacking.keys_only_for_packed(found)

    def dense_in(self, model: Any) -> Dense | None:
        """A fused projection that is stored in parts is saved dense if any of them is."""
        modules = dict(model.named_modules())
        dense = frozenset(path for path in self._linears if type(modules.get(path)) is nn.Linear)
        dense = dense.union(*(parts for parts in self._parts.values() if not dense.isdisjoint(parts)))
        packed = (path for path, module in modules.items() if isinstance(module, PackedModule))
        return Dense(dense, dense.issuperset(packed)) if dense else None

    def config_for(
        self, dense: frozenset[str], stated: dict[str, Any], state: State | None
    ) -> dict[str, Any]:
        """With the `state` to be saved, it also lists an embedding or a router that has been changed."""
        if state:
            weights = {path: state.get(f"{path}.weight") for path in self._layers.keys() - self._linears}
            dense |= {path for path, weight in weights.items() if weight is not None and weight.itemsize > 1}
        packed = [name for path, name in self._names.items() if path not in dense]
        names = {path: self._names[path] for path in sorted(dense)}
        return leaving_dense(stated, names, packed, self._head in dense)

    def as_stored(self, model: Any, dense: Dense, state: State) -> State:
        state = dict(state)
        for path in dense.paths:
            if isinstance(module := model.get_submodule(path), PackedLinear):  # beside a merged part
                for name in self._layers[path].entries.keys() - {"bias"}:
                    del state[f"{path}.{name}"]
                weight = in_float32(module.siblings.weights_of(module.codecs[""]))
                state[f"{path}.weight"] = weight.to(model.dtype)
        if dense.is_all:
            state = {key: tensor for key, tensor in state.items() if key not in self._only_for_packed}
            for path, layer in self._after_scales.items():
                key = f"{unpacking.expect_layer_after(path, layer)}.weight"
                weight = state[key].float() / state.pop(f"{path}.scales").flatten().to(state[key].device)
                state[key] = unpacking.narrowed(key, weight, state[key].dtype)
        for whole, parts in self._parts.items():
            for name in "weight", "bias":
                if parts[0] in dense.paths and f"{parts[0]}.{name}" in state:
                    state[f"{whole}.{name}"] = unpacking.joined([state.pop(f"{p}.{name}") for p in parts])
        for path in dense.paths & self._transposed:
            state[f"{path}.weight"] = state[f"{path}.weight"].T
        stored = {self._layers[path].name for path in dense.paths}
        stale = {key for key in self._ranges if key.rpartition(".")[0] in stored}
        return {key: tensor for key, tensor in state.items() if key not in stale}


def settle_ties(model: Any) -> None:
    """Forgets those that no longer hold, or loading would tie them again."""

    def parameter(key: str) -> object:
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        return getattr(getattr(module, "original_module", module), name)  # peft's wrapper may compute a copy

    tied = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if parameter(target) is parameter(source)
    }
    model.all_tied_weights_keys, model._tied_weights_keys = tied, dict(tied)
    for config in () if tied else (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
