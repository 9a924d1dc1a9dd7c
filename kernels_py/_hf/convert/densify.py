"""Makes packed layers dense, in the form that transformers loads with no help."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.layer import Features, StoredLayer
from kernels_py._hf.convert.draft import Draft, Reader
from kernels_py._hf.convert.recipes import keys_replaced
from kernels_py._hf.convert.sources import dequantized
from kernels_py._hf.survey import unpacking
from kernels_py._hf.survey.stacking import stacking_of
from kernels_py._hf.survey.survey import Survey


def unpack_layer(draft: Draft, found: Survey, layer: StoredLayer, path: str = "") -> None:
    is_transposed, (k, n, _) = type(found.names.modules.get(path)) is Conv1D, layer.features

    def read() -> Tensor:
        weight = dequantized(draft.original, layer, slice(None), torch.float32, draft.device)
        return weight.T if is_transposed else weight

    keys = keys_replaced(layer)
    entry = draft.new_entry(draft.entries[keys[0]].file, (k, n) if is_transposed else (n, k))
    draft.remove(keys)
    draft.put(f"{layer.name}.weight", entry, read)


def unpack_all(draft: Draft, model: Any, found: Survey) -> None:
    """Each layer under its own name. `finish` does the rest."""
    for path, layer in (found.linears | found.dequantized).items():
        unpack_layer(draft, found, layer, path)
    for each in itertools.chain(*found.experts.values()):
        if isinstance(each, StoredLayer):
            unpack_layer(draft, found, each)
    for layer in itertools.chain(*found.stacks.values()):
        _unpack_stack(draft, layer)
    untie_packed(draft, model, found)


def untie_packed(draft: Draft, model: Any, found: Survey) -> None:
    """A head that is stored beside a packed embedding, or packed itself, has weights of its own."""
    for pair in model.all_tied_weights_keys.items():
        paths = [key.rpartition(".")[0] for key in pair]
        if paths[0] not in found.tied_to_dequantized and (found.linears | found.dequantized).keys() & paths:
            draft.set_in_config(tie_word_embeddings=False)


def finish(draft: Draft, found: Survey) -> None:
    """Removes what only this package's loader would understand."""
    for path in found.activation_scales:
        _fold_scales(draft, found, path)
    for path in found.concatenated:
        _join_parts(draft, found, path)
    for path, layers in found.experts.items():
        names = [layer.name for layer in layers]
        if not all(found.names.key_of(f"{name}.weight")[0] in found.names.state for name in names):
            _stack_experts(draft, found, path, names)
    draft.remove(unpacking.keys_only_for_packed(found))


def _unpack_stack(draft: Draft, layer: StoredLayer) -> None:
    (experts, n), k = layer.entries["bias"].shape, layer.features.k
    one = layer._replace(features=Features(k, n, False))

    def read(expert: int) -> Tensor:
        return dequantized(draft.original, one, slice(expert, expert + 1), torch.float32, draft.device).T

    keys = keys_replaced(layer)
    entry = draft.new_entry(draft.entries[keys[0]].file, (experts, k, n))
    draft.remove(keys)
    draft.put(
        layer.name, entry, partial(_stacked, [partial(read, each) for each in range(experts)], entry.dtype)
    )


def _stacked(readers: Sequence[Reader], dtype: torch.dtype) -> Tensor:
    """On the CPU, and rounded one by one: all of a block's experts are large."""
    first = readers[0]()
    stack = torch.empty(len(readers), *first.shape, dtype=dtype)
    for index, read in enumerate(readers):
        stack[index] = read() if index else first
    return stack


def _fold_scales(draft: Draft, found: Survey, path: str) -> None:
    after = unpacking.expect_layer_after(path, unpacking.layer_after(found, path))
    key = next(
        key for key in found.dense if key.endswith(".scales") and found.names.module_of(key[:-7]) == path
    )
    read, shape = draft.reader_of(key), (-1, 1) if type(found.names.modules[after]) is Conv1D else (1, -1)
    draft.change(f"{found.linears[after].name}.weight", lambda weight: weight / read().view(shape))
    draft.remove([key])


def _join_parts(draft: Draft, found: Survey, path: str) -> None:
    parts = [found.linears[part].name for part in unpacking.parts_of(path)]
    whole = f"{parts[0].rpartition('.')[0]}.{path.rpartition('.')[2]}"

    def read(readers: Sequence[Reader]) -> Tensor:
        return unpacking.joined([each() for each in readers])

    for name in "weight", "bias":
        if (keys := [f"{part}.{name}" for part in parts])[0] in draft.entries:
            entry = draft.new_entry(draft.entries[keys[0]].file, found.names.state[f"{path}.{name}"].shape)
            draft.put(f"{whole}.{name}", entry, partial(read, [draft.reader_of(key) for key in keys]))
            draft.remove(keys)


def _stack_experts(draft: Draft, found: Survey, path: str, names: Sequence[str]) -> None:
    """For a family whose experts transformers reads only as one tensor for each matrix."""
    stacking, prefix = stacking_of(found.names.modules[path]), names[0].rsplit(".", 2)[0]
    assert stacking is not None
    count = len(stacking.roles)

    def read(parts: Sequence[Reader], is_transposed: bool) -> Tensor:
        joined = stacking.joined([each() for each in parts])
        return joined.t() if is_transposed else joined

    for matrix in dict.fromkeys(map(stacking.matrix_of, stacking.roles)):
        places = [place for place, role in enumerate(stacking.roles) if stacking.matrix_of(role) == matrix]
        for name, target in [("weight", matrix), ("bias", f"{matrix}_bias")][: 1 + stacking.has_bias]:
            keys = [[f"{names[i + place]}.{name}" for place in places] for i in range(0, len(names), count)]
            key, shape = f"{prefix}.{target}", tuple(found.names.state[f"{path}.{target}"].shape)
            if found.names.key_of(key)[0] != f"{path}.{target}":
                raise ValueError(f"transformers would not find {path}.{target} under {key}")
            if is_turned := found.names.is_turned(key, shape) is not False:
                shape = shape[0], shape[2], shape[1]
            readers = [
                partial(read, [draft.reader_of(each) for each in own], is_turned != stacking.is_transposed)
                for own in keys
            ]
            entry = draft.new_entry(draft.entries[keys[0][0]].file, shape)
            draft.put(key, entry, partial(_stacked, readers, entry.dtype))
            draft.remove(itertools.chain(*keys))
