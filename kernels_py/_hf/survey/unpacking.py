"""What else in a checkpoint must change when its packed layers become dense."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kernels_py._base.arguments import name_of
from kernels_py._checkpoints.formats import CODE_NAMES
from kernels_py._hf.survey.names import PARTS
from kernels_py._hf.survey.survey import CACHE_SCALES, Survey


def parts_of(fused: str) -> list[str]:
    parent, _, name = fused.rpartition(".")
    return [f"{parent}.{part}" for part in PARTS[name]]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.cpu() for part in parts])


def layer_after(found: Survey, activation: str) -> str | None:
    """The path of the layer whose weights can take over an activation's scales, if that is plain to see."""
    parent, length = activation.rpartition(".")[0], found.activation_scales[activation]
    fitting = [
        path
        for path, module in found.names.modules.items()
        if path.rpartition(".")[0] == parent
        and isinstance(module, nn.Linear | Conv1D)
        and (module.nx if isinstance(module, Conv1D) else module.in_features) == length
    ]
    return fitting[0] if len(fitting) == 1 and fitting[0] in found.linears else None


def expect_layer_after(activation: str, layer: str | None) -> str:
    if layer is None:
        raise ValueError(
            f"{activation} has AWQ's scales, which a dense checkpoint lacks, and no one layer to take them"
        )
    return layer


def keys_only_for_packed(found: Survey) -> set[str]:
    """Unused ones to which only the quantization config gives a meaning."""
    marks = {*CODE_NAMES, "weight_scale", "weight_scale_inv"}
    packed = {key.rpartition(".")[0] for key in found.unused if key.rpartition(".")[2] in marks}
    return {
        key for key in found.unused if key.rpartition(".")[0] in packed or key.endswith(CACHE_SCALES)
    }.union(found.activation_ranges)


def narrowed(key: str, wide: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = wide.to(dtype)
    if not narrow.isfinite().all():
        raise ValueError(f"{key} would have values that are not finite in {name_of(dtype)}")
    return narrow
