"""What a checkpoint holds and its loaded model does not, kept on the CPU so that saving loses nothing."""

from typing import Any

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._checkpoints.shards import Shards
from kernels_py._hf.modules.packed import dequantize
from kernels_py._hf.survey.survey import Survey


class UnloadedTensors:
    def __init__(self, model: Any, found: Survey, shards: Shards, dtype: torch.dtype) -> None:
        """`model` has its dense weights, in `dtype` unless transformers keeps some wider."""
        state = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        self._dequantized = {
            f"{path}.weight": (layer, {name: t.clone() for name, t in layer.fetch(shards).items()})
            for path, layer in found.dequantized.items()
        }
        self._dtype = dtype
        self._unused = {key: shards.read(key).clone() for key in found.unused}
        self._before_casting: dict[str, Tensor] = {}
        for stored, key in found.dense.items():
            if (held := state.get(key)) is not None and held.shape == (entry := shards.entries[stored]).shape:
                was_asked_for = entry.dtype in FLOAT_DTYPES and held.dtype == dtype
                if held.dtype != entry.dtype and not was_asked_for:
                    self._before_casting[key] = shards.read(stored).clone()

    def restore(self, state: dict[str, Tensor], may_pack: bool) -> dict[str, Tensor]:
        """A tensor that has been trained or resized since stays as it is now."""
        for key, (layer, tensors) in self._dequantized.items() if may_pack else ():
            if key in state and dequantize(layer, tensors, self._dtype).to(state[key]).equal(state[key]):
                address, path = state[key].data_ptr(), key.removesuffix("weight")
                state = {each: tensor for each, tensor in state.items() if tensor.data_ptr() != address}
                state |= {path + name: tensor for name, tensor in tensors.items()}
        originals = {
            state[key].data_ptr(): original  # by address, so that tied weights stay one tensor
            for key, original in self._before_casting.items()
            if key in state and not state[key].is_meta and original.to(state[key]).equal(state[key])
        }
        return self._unused | {key: originals.get(tensor.data_ptr(), tensor) for key, tensor in state.items()}
