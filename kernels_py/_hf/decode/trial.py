"""Finds the fastest shadow of a model that gives transformers' own logits on a short padded prompt."""

import copy
import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from kernels_py._hf.decode import rings
from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.decode.chooser import GREEDY, Chooser
from kernels_py._hf.decode.lane import Lane, Size
from kernels_py._hf.decode.obstacles import RefusingHostReads
from kernels_py._hf.decode.rotary import table_rotaries
from kernels_py._hf.decode.shadow import fuse, recording, shadow_of
from kernels_py._hf.decode.snapshot import Snapshot, Volatile
from kernels_py._hf.forms.probe import UnlikeError, expect, failing_as_unlike

KV_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
RECURRENT_LAYER, EMPTY_LAYER = "LinearAttentionLayer", "DummyLayer"
_PROMPT, _STEPS, _PADDING = 6, 2, (0, 2)
_CAPACITY = {True: 32, False: 1024}  # with rings, and for attention that sees the whole buffer
# Two roundings of a deep model stay far below these. The forms' own checks are the sharp ones.
_MOST_ERROR = {torch.float16: 0.05, torch.bfloat16: 0.15}


class _Pass(NamedTuple):
    tokens: Tensor
    positions: Tensor | None
    logits: Tensor


@dataclasses.dataclass
class Recipe:
    """How lanes are made for one state of a model."""

    shadow: Any
    layers: list[Any]
    has_rings: bool
    is_recurrent: bool
    volatile: Volatile
    vocabulary: int
    reach: int | None  # the most positions that it serves
    takes_several_tokens: bool = False
    verdicts: dict[str, str] = dataclasses.field(default_factory=dict)

    def lane(self, size: Size, chooser: Chooser) -> Lane:
        return Lane(self.shadow, self.layers, self.has_rings, size, chooser)


class _Reference:
    """transformers' own `generate`, on a copy, so that the model keeps the state of the call under way."""

    def __init__(self, model: Any, implementation: str | None) -> None:
        twin, self.passes = shadow_of(model, implementation, {}), list[_Pass]()
        pairs = [
            (each, twin.get_submodule(path))
            for path, each in model.named_modules()
            if isinstance(each, PreTrainedModel)
        ]
        before = [dict(vars(copied)) for _, copied in pairs]
        special = [
            value
            for name, value in vars(model.config).items()
            if name.endswith(("_token_id", "_token_index"))
        ]
        plain = [token for token in range(3, 60) if token not in special][: _PROMPT * len(_PADDING)]
        tokens = torch.tensor(plain, device=model.device).view(len(_PADDING), _PROMPT)
        self.starts = tokens.new_tensor(_PADDING)
        mask = (torch.arange(_PROMPT, device=model.device) >= self.starts[:, None]).long()
        twin.generation_config = GenerationConfig(max_new_tokens=1 + _STEPS, do_sample=False, pad_token_id=0)
        with twin.register_forward_hook(self._note, with_kwargs=True):
            twin.generate(input_ids=tokens, attention_mask=mask)
        self.volatile: Volatile = {
            module: frozenset(
                name for name, value in vars(copied).items() if held.get(name, self) is not value
            )
            for (module, copied), held in zip(pairs, before, strict=True)
        }

    def _note(self, twin: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if not self.passes:
            self.cache: Any = copy.deepcopy(kwargs.get(cache_argument(twin)))
        self.passes.append(_Pass(kwargs["input_ids"], kwargs.get("position_ids"), output.logits[:, -1]))

    def layers(self) -> list[Any]:
        expect(type(self.cache) is DynamicCache, "it has a cache of its own")
        found = []
        for layer in self.cache.layers:
            kind = type(layer).__name__
            expect(kind in (*KV_LAYERS, RECURRENT_LAYER, EMPTY_LAYER), f"its cache has a {kind}")
            if kind in KV_LAYERS and layer.is_initialized:
                key, value = (tuple(each.shape[1::2]) for each in (layer.keys, layer.values))
                layer = rings.LayerShape(key, value, layer.keys.dtype, vars(layer).get("sliding_window"))
            found.append(layer)
        expect(any(isinstance(each, rings.LayerShape) for each in found), "it caches no keys")
        return found

    def lane(self, recipe: Recipe, is_past_the_prompt: bool) -> Lane:
        positions = self.passes[0].positions
        size = Size(
            len(_PADDING),
            _CAPACITY[recipe.has_rings],
            None if positions is None else tuple(positions.shape[:-2]),
        )
        lane = recipe.lane(size, Chooser.start(GREEDY, [], size.batch, self.starts.device))
        if is_past_the_prompt:
            lane.load(self.cache.layers, _PROMPT)
        lane.place(
            self.starts, _PROMPT * is_past_the_prompt, None if positions is None else positions[..., -1:] + 1
        )
        return lane

    def steps(self, lane: Lane) -> list[Tensor]:
        logits = []
        for each in self.passes[1:]:
            logits.append(lane.forward(each.tokens)[:, -1])
            lane.advance(1)
        return logits

    def agrees_with(self, logits: list[Tensor]) -> bool:
        """With the last so many passes. The median, since a near tie in a router may go either way."""
        got = torch.cat(logits).float()
        wanted = torch.cat([each.logits for each in self.passes[-len(logits) :]])
        errors = (got - wanted).norm(dim=-1) / wanted.float().norm(dim=-1)
        return bool(errors.median() < _MOST_ERROR.get(wanted.dtype, _MOST_ERROR[torch.float16]))


class _Trial:
    def __init__(self, model: Any) -> None:
        self._model, self._reference = model, _Reference(model, None)
        self._eager: _Reference | None = None

    def best(self) -> Recipe:
        try:
            with failing_as_unlike():
                return self._recipe(True)
        except UnlikeError as error:
            # Attention of its own may count the keys, and a fixed cache would give it too many.
            expect(self._model._can_compile_fullgraph, f"{error}, and it takes no static cache")
            recipe = self._recipe(False)
            recipe.verdicts = {
                "attention": f"transformers' code over a mask, since {error}",
                **recipe.verdicts,
            }
            return recipe

    def _recipe(self, has_rings: bool) -> Recipe:
        reference, layers = self._reference, self._reference.layers()
        is_recurrent = any(type(layer).__name__ == RECURRENT_LAYER for layer in layers)

        def fresh() -> Recipe:
            shadow = shadow_of(self._model, rings.IMPLEMENTATION if has_rings else None, reference.volatile)
            vocabulary, reach = reference.passes[0].logits.shape[-1], table_rotaries(shadow)
            return Recipe(shadow, layers, has_rings, is_recurrent, reference.volatile, vocabulary, reach)

        plain, fused = fresh(), fresh()
        lane = reference.lane(plain, True)
        checked: set[Any] = set()
        for layer in lane.cache.layers:
            vars(layer)["checked_masks"] = checked
        with recording(plain.shadow) as calls:
            lane.forward(reference.passes[1].tokens)
        expect(checked or not has_rings, "it does not use transformers' attention functions")
        self._expect_right_steps(plain)
        try:
            with failing_as_unlike():
                fused.verdicts = fuse(fused.shadow, calls, has_rings)
                self._expect_right_steps(fused, is_vetted=True)
        except UnlikeError as error:
            fused, fused.verdicts = plain, {"all modules": f"transformers' code, since when fused {error}"}
        if (
            has_rings
            and not is_recurrent
            and "logits_to_keep" in inspect.signature(self._model.forward).parameters
        ):
            fused.takes_several_tokens = self._takes_the_prompt(fused)
        return fused

    def _expect_right_steps(self, recipe: Recipe, is_vetted: bool = False) -> None:
        reference = self._reference
        if not is_vetted:
            lane, snapshot = reference.lane(recipe, True), Snapshot(recipe.shadow, {})
            with RefusingHostReads(self._model.device):
                lane.forward(reference.passes[1].tokens)
            expect(snapshot.is_current(), "its step changes the model")
        if reference.agrees_with(reference.steps(reference.lane(recipe, True))):
            return
        # torch's attention leaves out a softcap, which the model's own formula has.
        self._eager = eager = self._eager or _Reference(self._model, "eager")
        expect(eager.agrees_with(eager.steps(eager.lane(recipe, True))), "its logits differ")

    def _takes_the_prompt(self, recipe: Recipe) -> bool:
        reference = self._eager or self._reference
        lane, (tokens, positions, _) = reference.lane(recipe, False), reference.passes[0]
        try:
            with failing_as_unlike():
                first = lane.prompt(tokens, positions, recipe.vocabulary, True)
        except UnlikeError:
            return False
        lane.place(reference.starts, _PROMPT, None if positions is None else positions[..., -1:] + 1)
        return reference.agrees_with([first, *reference.steps(lane)])


def find_recipe(model: Any) -> Recipe:
    """Raises UnlikeError, with the reason, if there is none."""
    with failing_as_unlike(), torch.inference_mode(False), torch.no_grad():
        return _Trial(model).best()
