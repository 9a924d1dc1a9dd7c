"""All that one call of `generate` decodes on: a cache, the step's inputs, and the graphs that use them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache

from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.decode.chooser import Chooser
from kernels_py._hf.decode.rings import FixedLayer, LayerShape, RingLayer
from kernels_py._runtime.graphs import Graph
from kernels_py._runtime.plans import Override, current_override
from kernels_py._runtime.tapes import Tape

_MOST_FAILED_CAPTURES = 3  # another thread can spoil one, by waiting for the whole GPU
_MOST_GRAPHED_TOKENS = 256  # of a batch's prompts; longer ones keep the GPU busy without a graph

Key = tuple[object, Override]
Work = Callable[["Lane"], object]  # it holds no lane, which would then wait for the garbage collector


def padded_width(tokens: int) -> int:
    return 32 if tokens <= 32 else -(-tokens // 64) * 64


class Size(NamedTuple):
    batch: int
    capacity: int
    position_axes: tuple[int, ...] | None  # before the batch's; None if the model takes no positions
    is_fp8: bool = False
    stops: int = 0


def _tensors_of(layer: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]


def _copy_state(target: Any, source: Any) -> None:
    for to, tensor in zip(_tensors_of(target), _tensors_of(source), strict=True):
        to.copy_(tensor)


def held_by(layer: Any, length: int) -> tuple[Tensor, Tensor]:
    """The newest keys and values in one of transformers' layers, or in one of a lane's."""
    if isinstance(layer, FixedLayer):
        return layer.read(max(0, length - layer.capacity), length)
    return layer.keys[:, :, :length], layer.values[:, :, :length]


class Lane:
    """`layers` has a shape for each layer of keys and values, and a sample of any other layer."""

    def __init__(
        self, shadow: Any, layers: Sequence[Any], has_rings: bool, size: Size, chooser: Chooser
    ) -> None:
        self.shadow, self.size, self.has_rings = shadow, size, has_rings
        self._graphs: dict[Key, Graph] = {}
        self._tapes: dict[Key, Tape | None] = {}  # a CPU's graphs; None after the first run
        self._failed_captures, self._uncaptured = 0, dict[Key, Work]()
        self._buffers: dict[object, list[Tensor]] = {}  # each graph's inputs, and then its logits
        self._options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        with torch.inference_mode(False):  # later calls write to these, in any mode
            self.chooser = chooser.clone()
            self.starts = torch.zeros_like(chooser.seeds)
            axes = size.position_axes or ()
            # The lengths, and then each axis of the positions, so that one kernel advances all.
            self._counters = self.starts.new_zeros(1 + torch.Size(axes).numel(), size.batch)
            self.lengths, self._positions = self._counters[0], self._counters[1:].view(*axes, size.batch, 1)
            self._mask = None if has_rings else self.starts.new_ones(size.batch, size.capacity)
            self.cache = Cache(layers=[self._layer_like(each) for each in layers])
        self._options[cache_argument(shadow)] = self.cache
        self._are_states_own = False
        self._cache_bytes = sum(t.nbytes for layer in self.cache.layers for t in _tensors_of(layer))

    def _layer_like(self, layer: Any) -> Any:
        if not isinstance(layer, LayerShape):
            return copy.deepcopy(layer)
        shape = layer._replace(dtype=torch.uint8) if self.size.is_fp8 else layer
        return (RingLayer if self.has_rings else FixedLayer)(
            shape, self.size.capacity, self.starts, self.lengths
        )

    @property
    def nbytes(self) -> int:
        in_tapes = sum(tape.nbytes for tape in self._tapes.values() if tape)
        return self._cache_bytes + in_tapes + sum(t.nbytes for held in self._buffers.values() for t in held)

    def place(self, starts: Tensor, length: int, positions: Tensor | None) -> None:
        """Of the next token."""
        self.starts.copy_(starts)
        self.lengths.fill_(length)
        if positions is not None:
            self._positions.copy_(positions)
        if self._mask is not None:
            self._mask.copy_(torch.arange(self.size.capacity, device=starts.device) >= starts[:, None])

    def advance(self, count: int) -> None:
        self._counters.add_(count)

    def load(self, layers: Sequence[Any], length: int, order: Tensor | None = None) -> None:
        """From another cache's layers. `order` [B, length] gives each position's source."""
        for i, (own, given) in enumerate(zip(self.cache.layers, layers, strict=False)):
            if isinstance(own, FixedLayer):
                pair: Sequence[Tensor] = held_by(given, length)
                if order is not None:
                    pair = tuple(each.take_along_dim(order[:, None, :, None], 2) for each in pair)
                if not self.has_rings:  # a mask does not hide an earlier call's NaN
                    torch._foreach_zero_([own.keys, own.values])
                own.write(pair[0], pair[1], length)
            elif self._are_states_own:
                _copy_state(own, given)
            else:
                with torch.inference_mode(False):
                    self.cache.layers[i] = copy.deepcopy(given)
        if not self._are_states_own:
            self._cache_bytes = sum(t.nbytes for layer in self.cache.layers for t in _tensors_of(layer))
        self._are_states_own = True

    def store(self, cache: Cache, begin: int, end: int, is_last: bool) -> None:
        """Appends those positions to a cache that holds the ones before. `is_last` frees each layer."""
        if is_last:
            self._tapes.clear()  # they hold the layers too
        for i, own in enumerate(self.cache.layers):
            if isinstance(own, FixedLayer):
                Cache.update(cache, *own.read(begin, end), i)  # past FP8Cache's encoding
            elif i < len(cache.layers):
                _copy_state(cache.layers[i], own)
            if is_last:
                vars(own).clear()

    def forward(self, tokens: Tensor, positions: Tensor | None = None, **more: Any) -> Tensor:
        """The logits of `tokens` [B, T], which the cache takes after its length. It does not advance."""
        if self.size.position_axes is not None:
            if positions is None and tokens.shape[1] > 1:
                positions = self._positions + torch.arange(tokens.shape[1], device=tokens.device)
            more["position_ids"] = self._positions if positions is None else positions
        logits: Tensor = self.shadow(
            input_ids=tokens, attention_mask=self._mask, **self._options | more
        ).logits
        return logits

    def prompt(self, tokens: Tensor, positions: Tensor | None, vocabulary: int, may_pad: bool) -> Tensor:
        """The logits of the last of `tokens` [B, T], until the next call. It does not advance.

        On a GPU a short prompt is bound by the host, so it is padded at its end to a width that has a graph.
        """
        count = tokens.shape[1]
        width = padded_width(count)
        if (
            not (may_pad and tokens.is_cuda)
            or positions is None
            or len(tokens) * width > _MOST_GRAPHED_TOKENS
        ):
            return self.forward(tokens, positions, logits_to_keep=1)[:, -1]
        shapes = (
            (len(tokens), width),
            (*self._positions.shape[:-1], width),
            (1,),
            (len(tokens), 1, vocabulary),
        )
        held, places, last, logits = self._buffers_for(kind := ("prompt", width), shapes)
        held[:, :count], places[..., :count] = tokens, positions
        last.fill_(count - 1)
        self._replay(kind, lambda lane: logits.copy_(lane.forward(held, places, logits_to_keep=last)), False)
        return logits[:, 0]

    def step_and_choose(self) -> None:
        """From the chooser's tokens to its next ones."""

        def work(lane: Lane) -> None:
            lane.chooser.choose(lane.forward(lane.chooser.tokens[:, None])[:, -1])
            lane.advance(1)

        self._replay("choosing", work)

    def step(self, tokens: Tensor, vocabulary: int) -> Tensor:
        """The float32 logits of `tokens` [B, T], until the next step."""
        width = tokens.shape[1]
        held, logits = self._buffers_for(width, [tokens.shape, (*tokens.shape, vocabulary)])
        held.copy_(tokens)

        def work(lane: Lane) -> None:
            logits.copy_(lane.forward(held))
            lane.advance(width)

        self._replay(width, work)
        return logits

    def _buffers_for(self, kind: object, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        if kind not in self._buffers:
            with torch.inference_mode(False):
                logits = self.starts.new_empty(shapes[-1], dtype=torch.float32)
                self._buffers[kind] = [*map(self.starts.new_zeros, shapes[:-1]), logits]
        return self._buffers[kind]

    def _replay(self, kind: object, work: Work, captures_now: bool = True) -> None:
        """The first run is eager, and loads what a capture could not."""
        key = kind, current_override()
        is_watched = torch._C._len_torch_dispatch_stack() > 0
        if key in self._graphs and not is_watched:
            return self._graphs[key].replay()
        if self.starts.is_cpu and self.has_rings and not is_watched:  # other attention copies the whole cache
            return self._play_tape(key, work)
        work(self)
        if self.starts.is_cuda and not is_watched:
            self._uncaptured[key] = work
            if captures_now:
                self._capture(key)

    def _play_tape(self, key: Key, work: Work) -> None:
        if key in self._tapes and self._tapes[key] is None:
            self._tapes[key] = Tape(lambda: work(self))
        elif (tape := self._tapes.setdefault(key, None)) and tape.is_replayable:
            tape.replay()
        else:
            work(self)

    def capture_prompts(self) -> None:
        """Once their first tokens are out."""
        for key in [key for key in self._uncaptured if key[1] == current_override()]:
            self._capture(key)

    def _capture(self, key: Key) -> None:
        work = self._uncaptured.pop(key)
        if self._failed_captures < _MOST_FAILED_CAPTURES:
            try:
                self._graphs[key] = Graph(lambda: work(self), self.starts.device.index)
            except RuntimeError:  # out of memory too; the step itself has run
                self._failed_captures += 1
