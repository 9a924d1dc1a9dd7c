"""`cuda_graphs`, which lends the fast path to a model that has none."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from kernels_py._base.arguments import reject
from kernels_py._hf.decode.generate import FastPath


def _uncompiled(model: Any, *_: Any) -> Any:
    return model.__call__


_lending = threading.Lock()
_loans: dict[
    torch.nn.Module, tuple[int, list[str]]
] = {}  # the open blocks, and the attributes that they added


@contextlib.contextmanager
def cuda_graphs(model: torch.nn.Module) -> Iterator[None]:
    """Gives a dense model the fast `generate` that packed ones have. Within it, no step is compiled."""
    inner: Any = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        reject("model", "a transformers model, or peft's wrapper of one", type(model).__name__)
    held = vars(inner)
    with _lending:
        lent = {} if "generate" in held else FastPath(inner).attributes()
        lent["get_compiled_call"] = functools.partial(_uncompiled, inner)
        blocks, names = _loans.get(inner, (0, list(lent)))
        _loans[inner] = blocks + 1, names
        held.update(lent)
    try:
        yield
    finally:
        with _lending:
            blocks, names = _loans.pop(inner)
            if blocks > 1:
                _loans[inner] = blocks - 1, names
            for name in names if blocks == 1 else ():
                del held[name]
