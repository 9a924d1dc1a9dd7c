"""What the modules that stand for a checkpoint's packed layers share."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kernels_py._arguments import FLOAT_DTYPES
from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.layer import StoredLayer, blaming, for_activations
from kernels_py._layers.collectives import Team
from kernels_py._layers.linear import QuantLinear
from kernels_py._layers.weights import Weights, column_share, row_share


class Split(NamedTuple):
    axis: Literal["columns", "rows"]
    team: Team

    def share_of(self, weights: Weights) -> Weights:
        return (column_share if self.axis == "columns" else row_share)(
            weights, self.team.rank, self.team.size
        )


class Held(QuantLinear):
    """The form that the kernels read. Its owner saves and loads it, in the checkpoint's form."""

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass


class Origin:
    """A layer's way from its checkpoint's tensors, and back to the same bits."""

    def __init__(self, stored: StoredLayer, split: Split | None) -> None:
        self.stored, self.split = stored, split
        self._kept: dict[str, Tensor] = {}  # small tensors that the weights in use would not give back

    def read(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Weights:
        """This rank's weights, which may be views of `tensors`."""
        weights = self.stored.read(tensors)
        with blaming(self.stored.name):
            weights = for_activations(weights, dtype)
            if self.split:
                return self.split.share_of(weights)
        format_ = FORMATS[self.stored.format]
        written = format_.write(weights)
        self._kept = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in tensors.items()
            if name != format_.codes and not (name in written and written[name].to(tensor).equal(tensor))
        }
        return weights

    def write(self, weights: Weights) -> dict[str, Tensor]:
        """New tensors on the CPU, so that saving needs no more GPU memory than one layer's."""
        if self.split:
            raise RuntimeError("a model that is split over ranks has no state dict; its checkpoint stands")
        written = FORMATS[self.stored.format].write(weights) | self._kept
        return {
            name: written[name].contiguous().to("cpu", entry.dtype, copy=True)
            for name, entry in self.stored.entries.items()
        }


class PackedModule(nn.Module):
    """It takes a dense module's place before transformers loads the model, and is filled afterwards."""

    anchor: Tensor

    def __init__(self, origins: Mapping[str, Origin], dtype: torch.dtype) -> None:
        """The keys of `origins` go between this module's prefix and the tensors' names."""
        nn.Module.__init__(self)
        self.origins, self.is_filled, self._loaded_dtype = dict(origins), False, dtype
        # Gets the device and the dtype that the module is given, even while it is empty.
        self.register_buffer("anchor", torch.empty(1, dtype=dtype), persistent=False)
        self._is_hf_initialized = True

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.anchor.dtype if self.anchor.dtype in FLOAT_DTYPES else self._loaded_dtype

    def weights(self) -> list[Weights]:
        """For each origin, in its layout."""
        raise NotImplementedError

    def hold(self, weights: Sequence[Weights]) -> None:
        """Copies them."""
        raise NotImplementedError

    def state_dict(  # type: ignore[override]
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        destination = OrderedDict() if destination is None else destination
        if self.is_filled:
            for (infix, origin), weights in zip(self.origins.items(), self.weights(), strict=True):
                destination.update({prefix + infix + name: t for name, t in origin.write(weights).items()})
        return destination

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
        keys = {prefix + infix + name for infix, each in self.origins.items() for name in each.stored.entries}
        given = {key for key in state_dict if key.startswith(prefix)}
        missing_keys += sorted(keys - given)
        unexpected_keys += sorted(given - keys)
        if keys.isdisjoint(given):
            return
        state = self.state_dict(prefix=prefix)
        for key in keys & given:
            incoming, present = state_dict[key], state[key]
            if incoming.shape != present.shape:
                error_msgs.append(f"{key} has the shape {list(incoming.shape)}, not {list(present.shape)}")
                return
            state[key] = incoming.to(present)
        self.hold(
            [
                each.read(
                    {name: state[prefix + infix + name] for name in each.stored.entries},
                    self.activation_dtype,
                )
                for infix, each in self.origins.items()
            ]
        )
