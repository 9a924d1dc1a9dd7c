"""What the modules that stand for a checkpoint's packed layers share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from kernels_py._base.arguments import FLOAT_DTYPES, name_of
from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.layer import Features, StoredLayer, blaming, for_activations
from kernels_py._formats import reference
from kernels_py._formats.act_order import read_g_idx
from kernels_py._formats.registry import INT4_LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.values import values_of
from kernels_py._formats.weights import Weights, column_share, in_layout, row_share
from kernels_py._nn.activations import FP8_LAYOUTS, Activations
from kernels_py._nn.collectives import ProcessGroup
from kernels_py._nn.linear import QuantLinear
from kernels_py._nn.watched import unwatched, watched


class Split(NamedTuple):
    axis: Literal["columns", "rows"]
    process_group: ProcessGroup

    def share_of(self, weights: Weights) -> Weights:
        return (column_share if self.axis == "columns" else row_share)(
            weights, self.process_group.rank, self.process_group.size
        )


class InnerLinear(QuantLinear):
    """The form that the kernels read. Its owner saves and loads it, in the checkpoint's form."""

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass


class Reading(NamedTuple):
    weights: Weights  # this rank's, which may be views of the checkpoint's tensors
    kept: dict[str, Tensor]  # small tensors that the weights would not give back


def layout_with_fp8(layout: str, n: int) -> str | None:
    """One that takes FP8 activations, and holds such a layer's codes, scales and zero points as they are."""
    if layout in FP8_LAYOUTS:
        return layout
    has_zero_points = layout in INT4_LAYOUTS and not INT4_LAYOUTS[layout].has_offsets
    return "gemm" if has_zero_points and n % INT4_LAYOUTS["gemm"].n_multiple == 0 else None


class LayerCodec:
    """A layer's way from its checkpoint's tensors, and back to the same bits."""

    def __init__(self, stored: StoredLayer, split: Split | None, activations: Activations = None) -> None:
        self.stored, self.split, self.activations = stored, split, activations
        self.kept: dict[str, Tensor] = {}

    def read(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> Reading:
        format_ = FORMATS[self.stored.format]
        # Repacking is much quicker on a GPU. Other formats give views, of which a rank reads only its share.
        weights = self.stored.read(
            {n: t.to(device) for n, t in tensors.items()} if format_.repacks else tensors
        )
        with blaming(self.stored.name):
            weights = for_activations(weights, dtype)
            weights = self.split.share_of(weights) if self.split else weights
            layout = layout_with_fp8(weights.layout, weights.n) if self.activations else None
            if layout and layout != weights.layout:
                weights = in_layout(weights.copied_to(device), layout)
        if self.split:
            return Reading(weights, {})
        written = self._in_stored_shapes(weights)
        kept = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in tensors.items()
            if name != format_.codes and not (name in written and are_equal(written[name].to(tensor), tensor))
        }
        return Reading(weights, kept)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        """New tensors on the CPU, so that saving needs no more GPU memory than one layer's."""
        if self.split:
            raise RuntimeError("a model that is split over ranks has no state dict; its checkpoint stands")
        written, repacks = self._in_stored_shapes(weights), FORMATS[self.stored.format].repacks
        for name, original in self.kept.items():
            # Repacked scales may have been rounded, and change only through `read`.
            held = None if repacks and name != "bias" else written.get(name)
            has_changed = held is not None and held.is_floating_point() and not original.to(held).equal(held)
            if not has_changed:
                written[name] = original
        with torch.inference_mode(False):  # so that they can be watched
            return {
                name: written[name].contiguous().to("cpu", entry.dtype, copy=True)
                for name, entry in self.stored.entries.items()
            }

    def _in_stored_shapes(self, weights: Weights) -> dict[str, Tensor]:
        format_, entries = FORMATS[self.stored.format], self.stored.entries
        written = format_.write(in_layout(weights, self.stored.layout) if self.activations else weights)
        return {
            n: t.reshape(entries[n].shape) if format_.repacks else t
            for n, t in written.items()
            if n in entries
        }


def are_equal(a: Tensor, b: Tensor) -> bool:
    """torch cannot compare 8-bit floats."""
    return a.view(torch.uint8).equal(b.view(torch.uint8)) if a.itemsize == 1 else a.equal(b)


class Holder(Protocol):
    """Keeps the weights of layers that run together."""

    def weights_of(self, codec: LayerCodec) -> Weights:
        """In its layout."""

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        """Copies them, to the present addresses where it can. The first call gives every codec's."""


def give(module: "PackedModule", tensors: Mapping[LayerCodec, Mapping[str, Tensor]]) -> None:
    """To its holder. `tensors` are in the checkpoint's form."""
    dtype, device = module.activation_dtype, module.anchor.device
    readings = {codec: codec.read(own, dtype, device) for codec, own in tensors.items()}
    if readings:
        module.holder.hold({codec: reading.weights for codec, reading in readings.items()})
    for codec, reading in readings.items():
        codec.kept = reading.kept


class PackedModule(nn.Module):
    """It takes a dense module's place before transformers loads the model, and is filled afterwards."""

    anchor: Tensor
    # Of the dense module's tensors and the checkpoint's. Nothing would read an attribute of such a name.
    _absent_names: frozenset[str] = frozenset()

    def __init__(self, codecs: Mapping[str, LayerCodec], dtype: torch.dtype) -> None:
        """The keys of `codecs` go between this module's prefix and the tensors' names."""
        nn.Module.__init__(self)
        self.codecs, self.is_filled, self._loaded_dtype = dict(codecs), False, dtype
        # Gets the device and the dtype that the module is given, even while it is empty.
        self.register_buffer("anchor", torch.empty(1, dtype=dtype), persistent=False)
        self._is_hf_initialized = True
        self._revisions: Counter[str] = Counter()

    @property
    def activation_dtype(self) -> torch.dtype:
        dtype = self.anchor.dtype
        return dtype if dtype in FLOAT_DTYPES else self._loaded_dtype

    @property
    def holder(self) -> Holder:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._absent_names:
            raise RuntimeError(f"a packed module's {name} cannot be replaced; use load_state_dict")
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for infix, codec in self.codecs.items() if self.is_filled else ():
            for name, tensor in codec.write(self.holder.weights_of(codec)).items():
                destination[prefix + infix + name] = watched(tensor, self, infix + name, is_a_copy=True)

    def _after_write(self, name: str, tensor: Tensor) -> None:
        give(self, self.changes_in({name: tensor}, ""))

    def changes_in(self, state_dict: Mapping[str, Any], prefix: str) -> dict[LayerCodec, dict[str, Tensor]]:
        """All the tensors of each codec that `state_dict` changes."""
        changes = {}
        for infix, codec in self.codecs.items():
            keys = {
                name: key for name in codec.stored.entries if (key := prefix + infix + name) in state_dict
            }
            if not keys:
                continue
            present = codec.write(self.holder.weights_of(codec))
            for name, key in keys.items():
                if present[name].itemsize == 1 and (given := state_dict[key].dtype) != present[name].dtype:
                    # A cast would take a dense layer's weight for codes.
                    raise RuntimeError(f"{key} is {name_of(given)}, not {name_of(present[name].dtype)}")
            incoming = {name: unwatched(state_dict[key]).to(present[name]) for name, key in keys.items()}
            for name, tensor in incoming.items():
                if (wanted := present[name].shape) != tensor.shape:
                    raise RuntimeError(f"{keys[name]} has the shape {list(tensor.shape)}, not {list(wanted)}")
            if changed := [name for name, tensor in incoming.items() if not are_equal(tensor, present[name])]:
                changes[codec] = present | incoming
                self._revisions.update(infix + name for name in changed)
        return changes

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unknown: list[str] = []  # to torch, which runs the hooks
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        keys = {prefix + infix + name for infix, each in self.codecs.items() for name in each.stored.entries}
        missing_keys += sorted(keys - state_dict.keys())
        unexpected_keys += [key for key in unknown if key not in keys]
        give(self, self.changes_in(state_dict, prefix))


def dequantize(stored: StoredLayer, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    """From what `stored.fetch` gives, to [N, K], as nn.Linear and nn.Embedding hold it."""
    k, n, _ = stored.features
    tensors, padded = FORMATS[stored.format].aligned(dict(tensors), n)
    weights = stored._replace(features=Features(k, padded, False)).read(tensors)
    with blaming(stored.name):
        if dtype == torch.float32:
            return in_float32(weights)[:n]
        layer = QuantLinear._holding(for_activations(weights, dtype))
    return layer._storage.dense(dtype, *layer._storage.operands(layer)).T[:n].contiguous()


def in_float32(weights: Weights) -> Tensor:
    """[N, K], on their device. The dequantizing kernels would round to 16 bits."""
    tensors, k, size = weights.tensors, weights.k, weights.group_size
    if weights.layout == "exl2":
        layer = QuantLinear._holding(for_activations(weights, torch.float16))
        return layer._storage.dense(torch.float32, *layer._storage.operands(layer)).T.contiguous()
    if weights.layout == "gptq":
        values, g_idx = values_of(weights)
        g_idx = read_g_idx(g_idx, k, len(values.scales))
        assert values.zeros is not None
        return values.codes.float().sub_(values.zeros[g_idx]).mul_(values.scales[g_idx]).T.contiguous()
    qweight, scales, order = tensors["qweight"], tensors["scales"], tensors.get("order", ())
    if tiled := TILED_LAYOUTS.get(weights.layout):
        slabs = tiled.slabs(qweight, scales, tensors["column_scales"], k, size)
    else:
        slabs = INT4_LAYOUTS[weights.layout].slabs(qweight, scales, tensors["qzeros"], size)
    dense = qweight.new_empty(weights.n, k, dtype=torch.float32)
    return reference.dequantize(dense.T, slabs, tensors["order"] if len(order) else None).T
