"""The matrices that `convert` rounds: dense layers, packed ones, and experts stored as one tensor."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.layer import Features, StoredLayer
from kernels_py._hf.convert.recipes import keys_replaced
from kernels_py._hf.modules.packed import dequantize
from kernels_py._hf.survey.names import Kind
from kernels_py._hf.survey.stacking import ROLE_NAMES, stacking_of
from kernels_py._hf.survey.survey import NUMBER, Survey

_SMALLEST_MATRIX = 32  # a convolution's taps are fewer
# Routers are tiny, and a small error changes their choice. Mamba reads its dt_proj's weight itself.
_LEFT_DENSE = {"gate", "router", "shared_expert_gate", "dt_proj"}


class Source(NamedTuple):
    owner: str  # those of one are packed all together or not at all
    features: Features
    keys: list[str]  # that it replaces
    read: Callable[[torch.device], Tensor]  # W [K, N]
    is_expert: bool = False
    read_bias: Callable[[], Tensor] | None = None  # if that gets a new key


class _Matrix(NamedTuple):
    """Of all of a block's experts."""

    keys: list[str]
    read: Callable[[int, torch.device], Tensor]  # one's, as [N, K]
    bias_key: str | None


def dense_sources(
    model: Any, checkpoint: Checkpoint, found: Survey
) -> tuple[dict[str, Source], dict[str, str]]:
    """Those in the language model's blocks, and why others there stay dense."""
    decoder = model.get_decoder() if model.config.sub_configs else model
    inside = {id(module) for module in decoder.modules()}
    sources, refused = {}, {}

    def read(key: str, is_transposed: bool, device: torch.device) -> Tensor:
        weight = checkpoint.shards.read(key).to(device)
        return weight if is_transposed else weight.T

    for name, entries in checkpoint.modules().items():
        is_matrix = "weight" in entries and len(entries["weight"].shape) == 2
        if not is_matrix or not NUMBER.search(f"{name}.") or _LEFT_DENSE.intersection(name.split(".")[-2:]):
            continue
        try:
            place = found.names.place_of(name)
        except ValueError as error:
            refused[name] = str(error)
            continue
        if place and place.kind is not Kind.DEQUANTIZED and id(found.names.modules[place.path]) in inside:
            key, is_transposed = f"{name}.weight", type(found.names.modules[place.path]) is Conv1D
            sources[name] = Source(
                place.path, place.features, [key], partial(read, key, is_transposed), bool(place.expert)
            )
    for path, matrices in _dense_stacks(checkpoint, found):
        if id(found.names.modules[path]) in inside:
            sources |= _one_by_one(checkpoint, found, path, matrices)
    passed_over = {key for source in sources.values() for key in source.keys}.union(found.unused)
    for key, entry in checkpoint.shards.entries.items():
        is_a_layers = len(entry.shape) == 2 and key.endswith(".weight")
        is_large = len(entry.shape) >= 2 and min(entry.shape[-2:]) >= _SMALLEST_MATRIX
        if is_large and not is_a_layers and NUMBER.search(key) and key not in passed_over:
            is_stack = len(entry.shape) == 3 or "experts" in key
            refused[key] = (
                "its experts are one tensor, in an unknown form" if is_stack else "it is no linear layer's"
            )
    return sources, refused


def packed_source(checkpoint: Checkpoint, found: Survey, layer: StoredLayer) -> Source:
    read = partial(dequantized, checkpoint, layer, slice(None), checkpoint.natural_dtype())
    return Source(
        layer.name, layer.features, keys_replaced(layer), lambda device: read(device).T, bool(found.experts)
    )


def sources_in_packed_stacks(checkpoint: Checkpoint, found: Survey) -> dict[str, Source]:
    def read(layer: StoredLayer, expert: int, device: torch.device) -> Tensor:
        k, n, _ = layer.features
        one = layer._replace(features=Features(k, n // layer.entries["bias"].shape[0], False))
        return dequantized(checkpoint, one, slice(expert, expert + 1), checkpoint.natural_dtype(), device)

    sources: dict[str, Source] = {}
    for path, layers in found.stacks.items():
        matrices = {
            layer.name.rpartition(".")[2]: _Matrix(
                keys_replaced(layer), partial(read, layer), layer.key_of("bias")
            )
            for layer in layers
        }
        sources |= _one_by_one(checkpoint, found, path, matrices)
    return sources


def dequantized(
    checkpoint: Checkpoint, layer: StoredLayer, experts: slice, dtype: torch.dtype, device: torch.device
) -> Tensor:
    tensors = {
        name: (each[experts] if each.dim() else each).to(device)
        for name, each in layer.fetch(checkpoint.shards).items()
        if name != "bias"
    }
    return dequantize(layer, tensors, dtype)


def _dense_stacks(checkpoint: Checkpoint, found: Survey) -> Iterator[tuple[str, dict[str, _Matrix]]]:
    def read(key: str, is_transposed: bool, expert: int, device: torch.device) -> Tensor:
        weight = checkpoint.shards.read(key)[expert].to(device)
        return weight.T if is_transposed else weight

    stored_as = {key: stored for stored, key in found.dense.items()}
    for path, module in found.names.modules.items():
        if (stacking := stacking_of(module)) is None:
            continue
        wanted, matrices = set(map(stacking.matrix_of, stacking.roles)), {}
        for matrix in wanted:
            if key := stored_as.get(f"{path}.{matrix}"):
                is_turned = found.names.is_turned(key, checkpoint.shards.entries[key].shape)
                if is_turned is not None:
                    reader = partial(read, key, is_turned != stacking.is_transposed)
                    matrices[matrix] = _Matrix([key], reader, stored_as.get(f"{path}.{matrix}_bias"))
        if matrices.keys() == wanted:
            yield path, matrices


def _one_by_one(
    checkpoint: Checkpoint, found: Survey, path: str, matrices: Mapping[str, _Matrix]
) -> dict[str, Source]:
    """Under the names that calibrating quantizers give such experts."""
    stacking = stacking_of(found.names.modules[path])
    assert stacking is not None
    parent = matrices["down_proj"].keys[0].rpartition(".")[0]
    prefix, sources = parent if found.names.module_of(parent) == path else path, {}

    def read(matrix: _Matrix, expert: int, outputs: slice, device: torch.device) -> Tensor:
        return matrix.read(expert, device)[outputs].T

    def read_bias(key: str, expert: int, outputs: slice) -> Tensor:
        return checkpoint.shards.read(key)[expert, outputs]

    for role in stacking.roles:
        matrix, features = matrices[stacking.matrix_of(role)], found.names.features_of_expert(path, role)
        outputs, bias = stacking.outputs_of(role, features.n), matrix.bias_key
        for expert in range(found.names.count_experts(path)):
            sources[f"{prefix}.{expert}.{ROLE_NAMES[role]}"] = Source(
                path,
                features,
                [*matrix.keys, *filter(None, [bias])],
                partial(read, matrix, expert, outputs),
                True,
                partial(read_bias, bias, expert, outputs) if bias else None,
            )
    return sources
