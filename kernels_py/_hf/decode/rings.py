"""The cache that a graph decodes on: fixed buffers, with lengths on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import CacheLayerMixin

from kernels_py._hf.forms.attention import Scores, scores_of
from kernels_py._hf.forms.probe import expect
from kernels_py._ops.ring_attention import ring_attention

IMPLEMENTATION = "awq_kernels_ring"
MOST_TOKENS = 512  # in one pass; a sliding layer's ring has room for them beside its window
NO_ROTATION, NO_NORM = (None, None, False), (None, None, 0.0, False)
_FAR = 70_001  # where a mask without a window is checked


class LayerShape(NamedTuple):
    key: tuple[int, int]  # heads and their size
    value: tuple[int, int]
    dtype: torch.dtype
    window: int | None


class FixedLayer(CacheLayerMixin):
    """For the model's own attention, which gets all positions and a mask. Position p lies at p % capacity."""

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, shape: LayerShape, capacity: int, starts: Tensor, lengths: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (
            lengths.new_zeros(len(lengths), heads, capacity, size, dtype=shape.dtype)
            for heads, size in (shape.key, shape.value)
        )
        self.window, self.capacity, self.starts, self.lengths = shape.window, capacity, starts, lengths
        self.is_initialized, self.is_sliding = True, shape.window is not None

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        pass

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        place = self.lengths[:1]
        return self.keys.index_copy_(2, place, key_states), self.values.index_copy_(2, place, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Any:
        return self.lengths[0]

    def get_max_length(self) -> int:
        return self.capacity

    def write(self, keys: Tensor, values: Tensor, end: int) -> None:
        """Those of the positions before `end`. Only the newest may fit."""
        count = min(keys.shape[2], self.capacity)
        for ring, given in (self.keys, keys), (self.values, values):
            parts, given = self._views(ring, end - count, end), given[:, :, given.shape[2] - count :]
            for part, source in zip(parts, given.split([each.shape[2] for each in parts], 2), strict=True):
                part.copy_(source)

    def read(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """Copies. Positions that were overwritten repeat newer ones, and lie outside any window."""
        keys, values = (torch.cat(self._views(ring, begin, end), 2) for ring in (self.keys, self.values))
        return keys, values

    def _views(self, ring: Tensor, begin: int, end: int) -> list[Tensor]:
        laps = range(begin - begin % self.capacity, max(end, begin + 1), self.capacity)
        return [ring[:, :, max(begin - lap, 0) : end - lap] for lap in laps]


class RingLayer(FixedLayer):
    """For this package's attention, which stores the new tokens itself."""

    checked_masks: set[tuple[object, int | None]] | None = None  # while a model is being probed

    def __init__(self, shape: LayerShape, capacity: int, starts: Tensor, lengths: Tensor) -> None:
        super().__init__(shape, min(capacity, (shape.window or capacity) + MOST_TOKENS), starts, lengths)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Tags them, so that attention finds this layer, and knows that nothing came between."""
        keys, values = key_states[:], value_states[:]
        vars(keys)["ring"] = vars(values)["ring"] = self
        return keys, values

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scores: Scores,
        rotation: Any = NO_ROTATION,
        norm: Any = NO_NORM,
    ) -> Tensor:
        """All are [B, T, heads, D]."""
        held = self.keys, self.values, self.starts, self.lengths, self.window or self.capacity
        sinks = None if scores.sinks is None else scores.sinks.float()
        return ring_attention(q, k, v, *held, scores.scale, scores.softcap, sinks, *rotation, *norm)


class _Mask(NamedTuple):
    """In place of a tensor. Lengths and starts do its work, once its rule is known to be theirs."""

    rule: Callable[..., Tensor]

    def expect_window(self, window: int | None) -> None:
        far, zero = window or _FAR, torch.zeros((), dtype=torch.int64, device="cpu")
        queries = zero.new_tensor([[0], [5], [far], [2 * far + 1]])
        positions = torch.arange(2 * far + 3, device="cpu")
        wanted = (positions <= queries) & (queries - positions < (window or len(positions)))
        expect(
            self.rule(zero, zero, queries, positions).equal(wanted), "its mask is not causal within a window"
        )


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    ring: Any = vars(key).get("ring")
    expect(ring and ring is vars(value).get("ring"), "it changes what it has cached before it attends")
    expect(isinstance(attention_mask, _Mask), "it builds a mask of its own")
    if ring.checked_masks is not None and (attention_mask, ring.window) not in ring.checked_masks:
        attention_mask.expect_window(ring.window)
        ring.checked_masks.add((attention_mask, ring.window))
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    return ring.attend(q, k, v, scores_of(query, options)), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: _Mask(mask_function))
