"""One call's way through the model: on a lane, or by the model's own forward method where none can serve."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.utils.generic import ModelOutput

from kernels_py._hf.decode.cache import FP8Cache
from kernels_py._hf.decode.chooser import Chooser
from kernels_py._hf.decode.decoder import Decoder, capacity_for
from kernels_py._hf.decode.lane import Lane, Size, held_by, padded_width
from kernels_py._hf.decode.request import Request
from kernels_py._hf.decode.rings import MOST_TOKENS, LayerShape
from kernels_py._hf.decode.tripwire import Tripwire
from kernels_py._hf.forms.probe import UnlikeError, failing_as_unlike

_PLAIN_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep")
# Of batch x new tokens x length. Each token sweeps the cache by itself, so torch's attention wins beyond.
_MOST_PAIRS = 2**18
_STEPS_BEFORE_CAPTURE = 3  # of a prompt's graph, so that the first tokens do not wait for it


class Steps:
    """`length` counts the positions that have gone through the model."""

    def __init__(self, request: Request, decoder: Decoder, chooser: Chooser) -> None:
        self.chooser = chooser
        self.lane: Lane | None = None
        self.is_cache_in_use = False  # by the caller's code, which the model's own steps must then follow
        self._tripwire: Tripwire | None = None
        self._request, self._decoder, self._recipe = request, decoder, decoder.recipe
        self._model, self._cache, self._inputs = request.model, request.cache, request.inputs
        self._positions = self._inputs.get("position_ids")
        self._extras = {name for name, value in self._inputs.items() if value is not None}
        self._extras -= {*_PLAIN_INPUTS, request.cache_name}
        # What the caller's cache holds, and what the model's inputs describe.
        self.length = self._settled = self._stored = int(self._cache.get_seq_length())
        self._prompt_length = self._described = 0
        self.vocabulary = decoder.recipe.vocabulary
        mask = self._inputs.get("attention_mask")
        self._mask = None if mask is None else mask.bool().cpu()
        self._has_holes = self._mask is not None and bool((self._mask[:, :-1] > self._mask[:, 1:]).any())

    def prompt(self) -> Tensor:
        """The logits of its last token."""
        request, ids, past = self._request, self._request.ids, self.length
        total = vars(request.config).get("_mask_length") if self._mask is None else self._mask.shape[1]
        is_short = (
            0 < ids.shape[1] - past <= MOST_TOKENS and ids.numel() * (ids.shape[1] - past) <= _MOST_PAIRS
        )
        is_plain = total == ids.shape[1] and not (
            self._extras or self._has_holes or request.config.prefill_chunk_size
        )
        self._prompt_length = ids.shape[1]
        # A rotary embedding that changes with the length must see each prompt, by which it resets itself.
        is_fused = self._recipe.takes_several_tokens and not self._recipe.reach
        if is_short and is_plain and is_fused and (lane := self._enter()):
            device = self._model.device
            positions = None if self._positions is None else self._positions[..., past:].to(device)
            may_pad = past + padded_width(ids.shape[1] - past) <= min(
                lane.size.capacity, self._decoder.safe_length
            )
            logits = lane.prompt(ids[:, past:].to(device), positions, self.vocabulary, may_pad)
            self.length = ids.shape[1]
            self._place()
        else:
            logits = self._stock_prompt()
        self._described = self._settled = self._prompt_length
        if self.lane and request.calls_back and request.keeps_cache:
            self._tripwire = Tripwire(self._cache, self._catch_up)
        return logits

    def _stock_prompt(self) -> Tensor:
        request = self._request
        output = self._model._prefill(
            request.ids, request.config, self._inputs, is_first_iteration=not request.config.is_assistant
        )
        logits: Tensor = output.logits[:, -1].clone()
        is_same_cache, self._cache = (
            output.get(request.cache_name) is self._cache,
            output.get(request.cache_name),
        )
        self._inputs[request.cache_name] = self._cache
        del output
        self.length = self._stored = self._prompt_length = int(self._cache.get_seq_length())
        if not is_same_cache or request.most_tokens == 1 or not (lane := self._enter()):
            return logits
        if self._extras and not self._ignores_extras(lane):
            self._release()
        elif type(self._cache) is DynamicCache and not (
            request.keeps_cache or self._has_holes or self._recipe.is_recurrent
        ):
            # The lane has all that this second copy holds, and can give it back.
            self._cache.layers[:], self._stored = DynamicCache(config=self._model.config).layers, 0
        return logits

    def _ignores_extras(self, lane: Lane) -> bool:
        """Such as an image's sizes, which transformers would go on passing."""
        ids = torch.nn.functional.pad(self._request.ids, (0, 1))
        later = self._model._update_model_kwargs_for_generation(ModelOutput(), dict(self._inputs))
        given = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **later)
        extras = {name: given[name] for name in self._extras if given.get(name) is not None}

        def logits(**more: Any) -> Tensor:
            result = lane.forward(given["input_ids"], **more)
            if self._recipe.is_recurrent:
                lane.load(self._cache.layers, self.length, self._order())
            return result

        with contextlib.suppress(UnlikeError), failing_as_unlike():
            return not extras or logits(**extras).equal(logits())
        return False

    def _fits(self) -> bool:
        """Whether a lane would attend to just what the caller's cache and mask mean."""
        length, longest = self._prompt_length, self._prompt_length + self._request.most_tokens - 1
        described = [each.shape[-1] for each in (self._mask, self._positions) if each is not None]
        is_fp8 = isinstance(self._cache, FP8Cache)
        if any(each != length for each in described) or (is_fp8 and not self._recipe.has_rings):
            return False
        if self._recipe.reach and not self._is_within(self._recipe.reach):
            return False
        if self.length and len(self._cache.layers) != len(self._recipe.layers):
            return False
        for shape, layer in zip(self._recipe.layers, self._cache.layers, strict=False):
            if not isinstance(shape, LayerShape):
                continue
            reach, room = min(longest, shape.window or longest), layer.get_max_length()
            if 0 <= room < reach or (self._has_holes and reach < longest):
                return False
            if self.length and len(held_by(layer, self.length)[0]) != len(self._request.ids):
                return False
        return True

    def _is_within(self, reach: int) -> bool:
        """Positions then stay below the length, which is watched from here on."""
        return self._positions is not None and int(self._positions.max()) < self._prompt_length < reach

    def _order(self) -> Tensor | None:
        """Holes in the mask move to the front, where they are padding."""
        if self._mask is None or not self._has_holes:
            return None
        return torch.argsort(self._mask.byte(), dim=1, stable=True).to(self._model.device)

    def _enter(self) -> Lane | None:
        if not self._fits():
            return None
        with contextlib.suppress(torch.OutOfMemoryError):
            self._move_to(self._prompt_length, self._cache.layers, self._order())
        return self.lane

    def _move_to(self, length: int, layers: Any, order: Tensor | None) -> None:
        """A lane with room past `length`, which holds what `layers` do."""
        batch, left = len(self._request.ids), self._prompt_length + self._request.most_tokens - length
        axes = None if self._positions is None else tuple(self._positions.shape[:-2])
        is_fp8 = isinstance(self._cache, FP8Cache)
        size = Size(batch, capacity_for(batch, length, max(left, 1)), axes, is_fp8, len(self.chooser.stops))
        lane = self._decoder.take(size, self.chooser)
        if self.length:
            lane.load(layers, self.length, order)
        self._release()
        self.lane, self.chooser = lane, lane.chooser
        self._place()

    def _place(self) -> None:
        assert self.lane
        starts = torch.zeros(1, dtype=torch.int64) if self._mask is None else (~self._mask).sum(1)
        later = self.length - self._prompt_length + 1
        positions = None if self._positions is None else self._positions[..., -1:] + later
        self.lane.place(starts.to(self._model.device), self.length, positions)

    def _release(self) -> None:
        if self.lane:
            self.chooser = self.chooser.clone()
            self._decoder.give_back(self.lane)
            self.lane = None

    def make_room(self, count: int) -> None:
        """For so many more positions. Where no lane can hold them, the model's own steps take over."""
        if self.lane is None:
            return
        if self.length >= self._prompt_length + _STEPS_BEFORE_CAPTURE:
            self.lane.capture_prompts()
        if self.length + count >= (self._recipe.reach or math.inf):
            self.leave_lane(True)
        elif self.length + count > self.lane.size.capacity:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._move_to(self.length + count, self.lane.cache.layers, None)
            self.leave_lane(True, is_short_of_memory=True)

    def use_lane(self, count: int) -> Lane:
        """For a step of so many positions."""
        assert self.lane
        self.length += count
        return self.lane

    def can_undo(self, count: int) -> bool:
        """Whether so many positions may run before it is known that they are wanted."""
        is_state_kept = self._recipe.is_recurrent and (self._request.keeps_cache or self._request.calls_back)
        return (
            self.lane is not None and not is_state_kept and self.length + count <= self._decoder.safe_length
        )

    def settle(self) -> None:
        """The positions so far are wanted, whatever comes."""
        self._settled = self.length

    def _catch_up(self) -> None:
        self.is_cache_in_use = True
        if self.lane and self._settled > self._stored:
            self.lane.store(self._cache, self._stored, self._settled, False)
            self._stored = self._settled

    def abandon(self) -> None:
        """After an interruption, the caller's cache holds what it would after one in the stock loop."""
        self.length = min(self.length, self._settled)
        self.leave_lane(self._request.keeps_cache)

    def undo(self, count: int) -> None:
        assert self.lane
        self.length -= count
        self.lane.advance(-count)

    def step(self, ids: Tensor) -> Tensor:
        """The float32 logits of the chooser's tokens, until the next step. `ids` end with those tokens."""
        if self.lane:
            return self.use_lane(1).step(self.chooser.tokens[:, None], self.vocabulary)[:, 0]
        self.length += 1
        self._inputs = self._model._update_model_kwargs_for_generation(
            ModelOutput(), self._inputs, num_new_tokens=self.length - self._described
        )
        given = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self._inputs)
        output = self._model(**given, return_dict=True)
        self._cache = self._inputs[self._request.cache_name] = output[self._request.cache_name]
        self._described = self._stored = self.length
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def leave_lane(self, needs_cache: bool, is_short_of_memory: bool = False) -> Any:
        """Gives the caller's cache, which holds copies of all positions if it is needed."""
        if self._tripwire:
            self._tripwire.remove()
            self._tripwire = None
        if self.lane and needs_cache and self.length > self._stored:
            lane, begin, self._stored = self.lane, self._stored, self.length
            if is_last := is_short_of_memory or not self._decoder.may_keep(lane):
                self.lane = None
            lane.store(self._cache, begin, self.length, is_last)
        self._release()
        return self._cache
