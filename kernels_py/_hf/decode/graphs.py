"""Decoding steps replayed as a CUDA graph. Unlike torch.compile, it is ready within two tokens."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import StaticLayer

from kernels_py._base.arguments import reject
from kernels_py._hf.modules.edits import runs_foreign_code


@contextlib.contextmanager
def cuda_graphs(model: torch.nn.Module) -> Iterator[None]:
    """Within it, `generate` with a static cache replays each step as a CUDA graph, in place of compiling it.

    Steps that a replay would not reproduce run eagerly.
    """
    inner: Any = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        reject("model", "a transformers model, or peft's wrapper of one", type(model).__name__)
    is_outermost = "get_compiled_call" not in vars(inner)
    inner.get_compiled_call = lambda _: _Steps(inner)
    try:
        yield
    finally:
        if is_outermost:
            del inner.get_compiled_call


def can_replay(model: Any, cache: Cache) -> bool:
    """A replay runs no Python: no hook, and not the count of tokens that a sliding window keeps."""
    return (
        model.device.type == "cuda"
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        and model._can_compile_fullgraph
        and not (model.training or model.is_remote_code() or model.config.is_encoder_decoder)
        and not cache.offloading
        and all(type(layer) is StaticLayer for layer in cache.layers)
        and not runs_foreign_code(model)
    )


class _Steps:
    """For one call of `generate`. The first step of a kind is a trial, and the next is captured."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._kind: list[object] = []
        self._is_eager = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._output: Any = None

    def __call__(self, **inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        if self._is_eager or (not self._kind and not self._can_replay(leaves)):
            self._is_eager = True
            return self._model(**inputs)
        with torch.cuda.device(self._model.device):
            if _kind_of(leaves) != self._kind:
                return self._try_out(inputs)
            graph = self._graph or self._capture(inputs)
            torch._foreach_copy_(self._inputs, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
            graph.replay()
            return tree_map_only(Tensor, torch.clone, self._output)  # generate may keep them

    def _can_replay(self, leaves: list[Any]) -> bool:
        caches = [leaf for leaf in leaves if isinstance(leaf, Cache)]
        return len(caches) == 1 and can_replay(self._model, caches[0])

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
        self._is_eager = any("called a synchronizing" in str(each.message) for each in caught)
        self._kind, self._graph = _kind_of(tree_leaves(inputs)), None
        return output

    def _capture(self, inputs: dict[str, Any]) -> torch.cuda.CUDAGraph:
        held = tree_map_only(Tensor, torch.clone, inputs)
        self._inputs = [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = self._model(**held)
        return self._graph


def _kind_of(leaves: list[Any]) -> list[object]:
    """All that a graph holds fixed. Beam search, for one, may move the cache."""

    def kind(leaf: Any) -> object:
        if isinstance(leaf, Cache):
            held = [vars(layer).get(name) for layer in leaf.layers for name in ("keys", "values")]
            return [None if tensor is None else tensor.data_ptr() for tensor in held]
        return (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf

    return [kind(leaf) for leaf in leaves]
