"""Holds a checkpoint's headers against its model, before any weight is read."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kernels_py._base.arguments import name_of
from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.formats import FORMATS, STACK_CODES, holds_codes
from kernels_py._checkpoints.layer import Features, StoredLayer, blaming, describe_layer, describe_stacks
from kernels_py._checkpoints.shards import Entry
from kernels_py._hf.survey.names import PARTS, Kind, Names, Place
from kernels_py._hf.survey.stacking import roles_of

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a block or an expert, in a name
CACHE_SCALES = ("k_scale", "v_scale")  # of an 8-bit cache. Ours has 16 bits.
# For rounding a packed layer's inputs or outputs, which stay in 16 bits here.
_ACTIVATION_RANGES = re.compile(r"(input|output)_(scale|global_scale|zero_point)|activation_scale")


class DenseProjection(NamedTuple):
    """Of an expert, among others that are packed."""

    name: str  # in the checkpoint
    features: Features


class Survey(NamedTuple):
    """By path in the model."""

    names: Names
    linears: dict[str, StoredLayer]
    experts: dict[str, list[StoredLayer | DenseProjection]]  # each one's projections in turn
    stacks: dict[str, list[StoredLayer]]  # experts that are packed as one tensor for each matrix
    dequantized: dict[str, StoredLayer]
    tied_to_dequantized: dict[str, str]  # a head that the checkpoint lacks, to its embedding
    concatenated: set[str]  # fused projections, whose parts are among the linears
    activation_scales: dict[str, int]  # their lengths
    dense: dict[str, str]  # the checkpoint's other keys, to the state dict's
    unused: list[str]  # keys that the model has no place for
    activation_ranges: list[str]  # some of those

    def layers(self) -> Iterator[StoredLayer]:
        """Those that stay packed."""
        yield from self.linears.values()
        for layers in (self.experts | self.stacks).values():
            yield from (layer for layer in layers if isinstance(layer, StoredLayer))

    def dense_projections(self) -> Iterator[tuple[str, DenseProjection]]:
        """With the paths that they get."""
        for path, layers in self.experts.items():
            for layer in layers:
                if isinstance(layer, DenseProjection):
                    yield f"{path}.{name_among_experts(layer.name)}", layer


def name_among_experts(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def survey(model: Any, checkpoint: Checkpoint, *, allows_other_head: bool = False) -> Survey:
    """With `allows_other_head`, the model and the checkpoint may differ outside the base model."""
    names, scheme = Names(model), checkpoint.scheme
    found = Survey(names, {}, {}, {}, {}, {}, set(), {}, {}, [], [])
    experts: dict[str, dict[object, StoredLayer | DenseProjection]] = collections.defaultdict(dict)
    for name, entries in checkpoint.modules().items():
        if scheme is None or not any(holds_codes(key, entry.dtype) for key, entry in entries.items()):
            if scheme and entries.keys() == {"scales"} and (path := _activation_of(names, name)):
                found.activation_scales[path] = entries["scales"].shape[-1]
            found.dense.update(dict.fromkeys((f"{name}.{key}" if name else key for key in entries), ""))
            continue
        if STACK_CODES in entries:
            _add_stacks(found, checkpoint, name, entries)
            continue
        with blaming(name):
            place = names.place_of(name)
        if place is None:
            may_lack = allows_other_head and not NUMBER.search(name)
            if not may_lack and not _matches(f"{name}.weight", model._keys_to_ignore_on_load_unexpected):
                raise ValueError(f"the checkpoint has a layer {name}, but the config's model has none")
            found.unused.extend(f"{name}.{key}" for key in entries if not may_lack)
            continue
        layer = _describe(found, checkpoint, name, place, entries)
        if place.kind is Kind.EXPERT:
            experts[place.path][place.expert] = layer
        else:
            (found.dequantized if place.kind is Kind.DEQUANTIZED else found.linears)[place.path] = layer
    _add_dense_projections(found, checkpoint, experts)
    for path, layers in experts.items():
        count = len(roles_of(names.modules[path])) * names.count_experts(path)
        if len(layers) != count:
            raise ValueError(f"{path}: the config calls for {count} layers, but there are {len(layers)}")
        found.experts[path] = [layers[key] for key in sorted(layers)]  # type: ignore[type-var]
    _find_concatenated(found)
    if scheme and not any(found.layers()) and not found.dequantized:
        raise ValueError(
            f"the config says {scheme.format}, but no layer has a packed {FORMATS[scheme.format].codes}"
        )
    _match_dense_tensors(model, checkpoint, found, allows_other_head)
    return found


def _describe(
    found: Survey, checkpoint: Checkpoint, name: str, place: Place, entries: dict[str, Entry]
) -> StoredLayer:
    assert checkpoint.scheme is not None
    own, path, classes = {}, place.path, ["Linear"]
    if place.kind is Kind.EXPERT:
        path = f"{path}.{name_among_experts(name)}"
    elif place.kind is Kind.DEQUANTIZED:  # a router was a Linear to many a quantizer
        classes = [each.__name__ for each in type(found.names.modules[path]).__mro__]
        classes += [] if "Embedding" in classes else ["Linear"]
    rule = checkpoint.scheme.rules.find([name, path], classes)
    for key, entry in entries.items():
        is_dense = place.kind is Kind.DEQUANTIZED and key != "weight" and f"{path}.{key}" in found.names.state
        if is_dense or key in CACHE_SCALES:
            found.dense[f"{name}.{key}"] = ""
        elif (
            rule
            and rule.quantizes_activations
            and _ACTIVATION_RANGES.fullmatch(key)
            and set(entry.shape) <= {1}
        ):
            found.unused.append(f"{name}.{key}")
            found.activation_ranges.append(f"{name}.{key}")
        else:
            own[key] = entry
    is_padded = place.kind is Kind.DEQUANTIZED
    return describe_layer(
        name, place.features, checkpoint.scheme, own, path=path, classes=classes, is_padded=is_padded
    )


def _add_stacks(found: Survey, checkpoint: Checkpoint, name: str, entries: dict[str, Entry]) -> None:
    assert checkpoint.scheme is not None
    if (path := found.names.module_of(name)) is None:
        raise ValueError(f"the checkpoint has a layer {name}, but the config's model has none")
    module = found.names.modules[path]
    shapes = {key: each.shape for key, each in module.named_parameters() if each.dim() == 3}
    found.stacks[path] = describe_stacks(name, shapes, checkpoint.scheme, entries, [type(module).__name__])


def _add_dense_projections(
    found: Survey, checkpoint: Checkpoint, experts: dict[str, dict[object, StoredLayer | DenseProjection]]
) -> None:
    """Those beside packed ones, and those that transformers would not stack."""
    for key in found.dense:
        name = key.removesuffix(".weight")
        if name == key or (place := found.names.place_of_expert(name)) is None:
            continue
        if place.path in experts or found.names.key_of(key)[0] not in found.names.state:
            k, n, has_bias = place.features
            if has_bias:
                raise ValueError(f"{name} is dense, but experts with biases must all be packed")
            _expect_like(key, checkpoint.shards.entries[key], (n, k), True)
            experts[place.path][place.expert] = DenseProjection(name, place.features)
            found.dense[key] = f"{place.path}.{name_among_experts(name)}.weight"


def _find_concatenated(found: Survey) -> None:
    for path in found.linears.keys() - found.names.modules.keys():
        parent, _, part = path.rpartition(".")
        whole = next(name for name, parts in PARTS.items() if part in parts)
        if f"{parent}.{whole}" in found.linears or any(
            f"{parent}.{each}" not in found.linears for each in PARTS[whole]
        ):
            raise ValueError(f"{parent}.{whole} must be stored whole, or as all of {', '.join(PARTS[whole])}")
        found.concatenated.add(f"{parent}.{whole}")


def _activation_of(names: Names, stored: str) -> str | None:
    path = names.module_of(stored)
    return path if path and not names.modules[path].state_dict() else None


def _is_in_head(model: Any, key: str) -> bool:
    return model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")


def _matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _expect_like(key: str, entry: Entry, shape: Sequence[int] | None, is_floating_point: bool) -> None:
    """transformers would cast integers, whatever scale they lack."""
    if is_floating_point and not entry.dtype.is_floating_point:
        raise ValueError(f"{key} is {name_of(entry.dtype)}, but the config calls for floating-point numbers")
    if is_floating_point and entry.dtype.itemsize == 1:
        raise ValueError(
            f"{key} is {name_of(entry.dtype)}, which only a linear layer's or one expert's weight may be"
        )
    if shape is not None and list(entry.shape) != list(shape):
        raise ValueError(f"{key} has the shape {list(entry.shape)}, but the config calls for {list(shape)}")


def _expect_no_effect(model: Any, checkpoint: Checkpoint, found: Survey, stored: str) -> None:
    """An unknown tensor beside a weight, such as a scale, was part of what that layer computed."""
    parent, _, name = stored.rpartition(".")
    while parent and (path := found.names.module_of(parent)) is None:
        parent = parent.rpartition(".")[0]
    if not parent or name in CACHE_SCALES or _matches(stored, model._keys_to_ignore_on_load_unexpected):
        return
    module = found.names.modules[path or ""]
    if name in module._buffers or not ({"weight", "down_proj"} & module._parameters.keys()):
        return
    if name != "bias" or checkpoint.shards.read(stored).any():
        raise ValueError(f"the checkpoint has a tensor {stored}, which the config gives no meaning")


def _match_dense_tensors(model: Any, checkpoint: Checkpoint, found: Survey, allows_other_head: bool) -> None:
    """transformers would fill a missing weight with random numbers."""
    state, rearranged = found.names.state, set()
    for stored in [stored for stored, key in found.dense.items() if not key]:
        key, is_converted = found.names.key_of(stored)
        found.dense[stored], entry = key, checkpoint.shards.entries[stored]
        if key not in state:
            is_scale = (found.names.module_of(stored.rpartition(".")[0]) or "") in found.activation_scales
            if not is_scale and not (allows_other_head and not NUMBER.search(stored)):
                found.unused.append(stored)
            _expect_no_effect(model, checkpoint, found, stored)
            continue
        # Old files hold masks of several dtypes, which are buffers.
        is_weight = key.rpartition(".")[2] in found.names.modules[key.rpartition(".")[0]]._parameters
        _expect_like(
            stored,
            entry,
            None if is_converted else state[key].shape,
            is_weight and state[key].is_floating_point(),
        )
        if is_converted:  # one tensor may become several, beside this one
            rearranged.add(key.rsplit(".", 2)[0])
    present = {*found.dense.values(), *(f"{path}.weight" for path in found.dequantized)}
    for pair in model.all_tied_weights_keys.items():
        target, source = (key.rpartition(".")[0] for key in pair)
        if source in found.dequantized and pair[0] not in present and target not in found.linears:
            found.tied_to_dequantized[target] = source
        if not present.isdisjoint(pair):
            present.update(pair)
    missing = [
        key
        for key in state
        if key not in present
        and (path := key.rpartition(".")[0]) not in found.linears
        and path not in found.experts
        and path not in found.stacks
        and path not in found.concatenated
        and key.rsplit(".", 2)[0] not in rearranged
        and not _matches(key, model._keys_to_ignore_on_load_missing)
        and not (allows_other_head and _is_in_head(model, key))
    ]
    if missing:
        others = f" and {len(missing) - 1} other tensors" if len(missing) > 1 else ""
        raise ValueError(f"the config calls for {missing[0]}{others}, which the checkpoint lacks")
