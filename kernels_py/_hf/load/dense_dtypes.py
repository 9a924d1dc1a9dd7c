"""Under a quantizer, transformers 5.17 leaves a tensor whose key it renames in the file's dtype."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def _floats(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return ((name, tensor) for name, tensor in named if tensor.is_floating_point())


def record(model: Any) -> dict[str, torch.dtype]:
    """Before its weights are loaded."""
    return {name: tensor.dtype for name, tensor in _floats(model)}


def restore(model: Any, recorded: Mapping[str, torch.dtype], dtype: torch.dtype) -> None:
    """What the model's class keeps in float32 becomes so."""
    plan = {pattern.replace("*", ".*"): wide for pattern, wide in model._get_dtype_plan(dtype).items()}
    for name, tensor in _floats(model):
        if tensor.dtype != recorded.get(name, tensor.dtype):
            wanted = next(
                (wide for pattern, wide in plan.items() if re.search(pattern, name)), recorded[name]
            )
            tensor.data = tensor.data.to(wanted)
