"""Finds where an adapter's changes go in a checkpoint, and makes them."""

from functools import partial
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from kernels_py._hf.convert.draft import Draft
from kernels_py._hf.convert.lora import Adapter, Change
from kernels_py._hf.survey.survey import Survey


def place_changes(adapter: Adapter, found: Survey) -> dict[str, Change]:
    """By their paths in this model, which an older transformers may have named otherwise."""
    changes = {}
    for name, change in adapter.changes.items():
        path = name if name in found.linears else found.names.module_of(name)
        if path is None and found.names.place_of_expert(name):
            raise ValueError(f"the adapter changes an expert, {name}, and only other layers can be merged")
        if path is None or path in changes:
            raise ValueError(f"the adapter has {name}, for which the model has no place")
        changes[path] = change
    return changes


def merge(draft: Draft, model: Any, found: Survey, changes: dict[str, Change]) -> None:
    """The weights that they change must be dense in `draft`."""
    stored = {key: name for name, key in found.dense.items() if not found.names.key_of(name)[1]}
    for path, layer in (found.linears | found.dequantized).items():
        stored |= {f"{path}.{name}": f"{layer.name}.{name}" for name in ("weight", "bias")}
    changes = _untie(draft, model, found, stored, changes)
    for path, change in changes.items():
        module = found.names.modules.get(path)
        is_an_embedding = isinstance(module, nn.Embedding)
        if change.changes_weight():
            is_transposed, key = (
                is_an_embedding or isinstance(module, Conv1D),
                _key(draft, stored, path, "weight"),
            )
            shape = draft.entries[key].shape
            _expect_shape(path, change.replacement("weight"), shape)
            if factors := change.factors():
                if is_an_embedding != ("lora_embedding_A" in change.tensors):
                    raise ValueError(f"the adapter takes {path} for another kind of layer")
                _expect_shape(
                    path, (len(factors[0]), factors[1].shape[1])[:: -1 if is_transposed else 1], shape
                )
            draft.change(key, partial(change.weight_from, is_transposed=is_transposed))
        if change.changes_bias():
            key = _key(draft, stored, path, "bias")
            _expect_shape(path, change.replacement("bias"), draft.entries[key].shape)
            draft.change(key, change.bias_from)


def _key(draft: Draft, stored: dict[str, str], path: str, name: str) -> str:
    if (key := stored.get(f"{path}.{name}")) is None or key not in draft.entries:
        raise ValueError(
            f"the adapter changes {path}.{name}, but the checkpoint has no such tensor to merge it into"
        )
    return key


def _expect_shape(path: str, given: Any, wanted: tuple[int, ...]) -> None:
    if given is not None and (shape := tuple(getattr(given, "shape", given))) != wanted:
        raise ValueError(
            f"the adapter gives {path} the shape {list(shape)}, but the model's is {list(wanted)}"
        )


def _untie(
    draft: Draft, model: Any, found: Survey, stored: dict[str, str], changes: dict[str, Change]
) -> dict[str, Change]:
    """Gives the head weights of its own, if the adapter changes it or the embedding."""
    changes = dict(changes)
    for pair in model.all_tied_weights_keys.items():
        paths = [key.removesuffix(".weight") for key in pair]
        if not any(path in changes and changes[path].changes_weight() for path in paths):
            continue
        draft.set_in_config(tie_word_embeddings=False)
        present = [stored[key] for key in pair if key in stored]
        if len(present) == 2:
            continue
        for key in pair:
            if key not in stored:
                stored[key] = key
                draft.put(key, draft.entries[present[0]], draft.reader_of(present[0]))
        # peft loads a saved base layer into the weight that both share.
        for path, other in paths, paths[::-1]:
            if path in changes and (shared := changes[path].tensors.get("base_layer.weight")) is not None:
                own = changes.get(other, Change({}, 0))
                changes[other] = own._replace(tensors={"base_layer.weight": shared} | own.tensors)
    return changes
