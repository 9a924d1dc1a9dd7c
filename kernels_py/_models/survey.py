"""Holds a checkpoint's headers against its model, before any weight is read."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.formats import CODE_NAMES, FORMATS
from kernels_py._checkpoints.layer import StoredLayer, blaming, describe_layer
from kernels_py._models.skeleton import Names

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a block or an expert, in a name


class Survey(NamedTuple):
    """By path in the model."""

    names: Names
    linears: dict[str, StoredLayer]
    experts: dict[str, list[StoredLayer]]  # gate, up and down of each in turn
    activation_scales: dict[str, int]  # their lengths
    dense: dict[str, str]  # the checkpoint's other keys, to the state dict's
    unused: list[str]  # keys that the model has no place for

    def layers(self) -> Iterator[StoredLayer]:
        yield from self.linears.values()
        for layers in self.experts.values():
            yield from layers


def survey(model: Any, checkpoint: Checkpoint, *, allows_other_head: bool = False) -> Survey:
    """With `allows_other_head`, the model and the checkpoint may differ outside the base model."""
    names, scheme = Names(model), checkpoint.scheme
    found = Survey(names, {}, {}, {}, {}, [])
    experts: dict[str, dict[tuple[int, int], StoredLayer]] = collections.defaultdict(dict)
    for name, entries in checkpoint.modules().items():
        if scheme is None or CODE_NAMES.isdisjoint(entries):
            if scheme and entries.keys() == {"scales"} and (path := _activation_of(names, name)):
                found.activation_scales[path] = entries["scales"].shape[-1]
            found.dense.update(dict.fromkeys((f"{name}.{key}" if name else key for key in entries), ""))
            continue
        with blaming(name):
            place = names.place_of(name)
        if place is None:
            may_lack = allows_other_head and not NUMBER.search(name)
            if not may_lack and not _matches(f"{name}.weight", model._keys_to_ignore_on_load_unexpected):
                raise ValueError(f"the checkpoint has a layer {name}, but the config's model has none")
            found.unused.extend(f"{name}.{key}" for key in entries if not may_lack)
        elif place.expert is None:
            found.linears[place.path] = describe_layer(
                name, place.features, scheme, entries, path=place.path, classes=["Linear"]
            )
        else:
            path = ".".join([place.path, *name.split(".")[-2:]])
            experts[place.path][place.expert] = describe_layer(
                name, place.features, scheme, entries, path=path, classes=["Linear"]
            )
    for path, layers in experts.items():
        if len(layers) != (count := 3 * len(names.state[f"{path}.down_proj"])):
            raise ValueError(
                f"{path}: the config calls for {count} packed layers, but there are {len(layers)}"
            )
        found.experts[path] = [layers[key] for key in sorted(layers)]
    if scheme and not (found.linears or found.experts):
        raise ValueError(
            f"the config says {scheme.format}, but no layer has a {FORMATS[scheme.format].codes}"
        )
    _match_dense_tensors(model, checkpoint, found, allows_other_head)
    return found


def _activation_of(names: Names, stored: str) -> str | None:
    path = names.module_of(stored)
    return path if path and not names.modules[path].state_dict() else None


def _is_in_head(model: Any, key: str) -> bool:
    return model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")


def _matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _match_dense_tensors(model: Any, checkpoint: Checkpoint, found: Survey, allows_other_head: bool) -> None:
    """transformers would fill a missing weight with random numbers."""
    state, rearranged = found.names.state, set()
    for stored in found.dense:
        key, is_converted = found.names.key_of(stored)
        found.dense[stored], shape = key, list(checkpoint.shards.entries[stored].shape)
        if key not in state:
            is_scale = (found.names.module_of(stored.rpartition(".")[0]) or "") in found.activation_scales
            if not is_scale and not (allows_other_head and not NUMBER.search(stored)):
                found.unused.append(stored)
        elif is_converted:  # one tensor may become several, beside this one
            rearranged.add(key.rsplit(".", 2)[0])
        elif shape != (wanted := list(state[key].shape)):
            raise ValueError(f"{stored} has the shape {shape}, but the config calls for {wanted}")
    present = set(found.dense.values())
    for pair in model.all_tied_weights_keys.items():
        if not present.isdisjoint(pair):
            present.update(pair)
    missing = [
        key
        for key in state
        if key not in present
        and (path := key.rpartition(".")[0]) not in found.linears
        and path not in found.experts
        and key.rsplit(".", 2)[0] not in rearranged
        and not _matches(key, model._keys_to_ignore_on_load_missing)
        and not (allows_other_head and _is_in_head(model, key))
    ]
    if missing:
        others = f" and {len(missing) - 1} other tensors" if len(missing) > 1 else ""
        raise ValueError(f"the config calls for {missing[0]}{others}, which the checkpoint lacks")
