"""Decoding steps replayed as a CUDA graph. Unlike torch.compile, it is ready within two tokens."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import StaticCache
from transformers.cache_utils import StaticLayer


def can_replay(model: Any) -> bool:
    """A sliding window counts its tokens on the host, where a replay would not."""
    if model.device.type != "cuda" or not model._can_compile_fullgraph or model.is_remote_code():
        return False
    return all(type(layer) is StaticLayer for layer in StaticCache(model.config, 1).layers)


@contextlib.contextmanager
def replaying(model: Any) -> Iterator[None]:
    """Within it, `generate` with a static cache replays a graph where it would have compiled."""
    model.get_compiled_call = lambda _: _Step(model)
    try:
        yield
    finally:
        del model.get_compiled_call


class _Step:
    """For one call of `generate`, whose steps all have the same shapes and the same cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._waits_for_gpu: bool | None = None  # known after the first step
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[torch.Tensor] = []
        self._output: Any = None

    def __call__(self, **inputs: Any) -> Any:
        with torch.cuda.device(self._model.device):
            if self._waits_for_gpu is None:
                return self._try_out(inputs)
            if self._waits_for_gpu:
                return self._model(**inputs)
            graph = self._graph or self._capture(inputs)
            for held, given in zip(self._inputs, _tensors_in(inputs), strict=True):
                held.copy_(given)
            graph.replay()
            return self._output

    def _try_out(self, inputs: dict[str, Any]) -> Any:
        """A step that reads a value on the host, as dynamic rotary scaling does, cannot be captured."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._model(**inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._waits_for_gpu = any("called a synchronizing" in str(each.message) for each in caught)
        return output

    def _capture(self, inputs: dict[str, Any]) -> torch.cuda.CUDAGraph:
        held = tree_map_only(torch.Tensor, torch.clone, inputs)
        self._inputs, self._graph = _tensors_in(held), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = self._model(**held)
        return self._graph


def _tensors_in(inputs: dict[str, Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
