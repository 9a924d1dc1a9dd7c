"""Gives a model a `generate` that takes the fast path where that changes nothing but rounding."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from transformers.generation.candidate_generator import AssistedCandidateGenerator
from transformers.utils.generic import ModelOutput

from kernels_py._hf.decode.cudnn import sparing_cudnn
from kernels_py._hf.decode.decoder import Decoder
from kernels_py._hf.decode.guessing import Assistant, Lookup, decode_guessing
from kernels_py._hf.decode.loop import decode
from kernels_py._hf.decode.obstacles import obstacle_in
from kernels_py._hf.decode.request import Request
from kernels_py._hf.decode.snapshot import Snapshot
from kernels_py._hf.decode.steps import Steps
from kernels_py._hf.decode.trial import find_recipe
from kernels_py._hf.forms.probe import UnlikeError

_ATTRIBUTE = "_fast_path"
_ASSISTANCE = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")


class FastPath:
    """One model's. A copy or a pickle of the model gets a new one."""

    def __init__(self, model: Any) -> None:
        self.model, self._lock = model, threading.RLock()
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a caller's wrapper of `generate`, which is copied with the model."""
        return FastPath, (self.model,)

    def reduce_model(self, protocol: int) -> tuple[Any, ...]:
        """Even a shallow copy must generate by its own attributes."""
        own, state = self.attributes(), self.model.__getstate__()
        return (
            _blank,
            (type(self.model),),
            {name: each for name, each in state.items() if name not in own or own[name] != each},
        )

    def forget(self) -> None:
        self._snapshot: Snapshot | None = None
        self._found: Decoder | str = ""
        self._refused: list[int] | None = None  # the modules of a trial that failed

    def attributes(self) -> dict[str, Any]:
        """For the model, in which they take the place of its class's."""
        return {
            _ATTRIBUTE: self,
            "generate": self.generate,
            "_apply": self.apply,
            "__reduce_ex__": self.reduce_model,
        }

    def apply(self, convert: Any, *args: Any, **kwargs: Any) -> Any:
        """Behind `to`, after which nothing may be left on the old device."""
        sample = torch.empty(0, dtype=self.model.dtype, device=self.model.device)
        if convert(sample) is not sample:
            self.forget()
        return type(self.model)._apply(self.model, convert, *args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' own, with all its arguments."""
        model = self.model
        if kwargs.get("custom_generate") is not None:
            return type(model).generate(model, *args, **kwargs)
        # transformers takes its loops from the class, so they run on a double that shares every attribute.
        double: Any = object.__new__(_with_our_loops(model.__class__))
        object.__setattr__(double, "__dict__", vars(model))
        with sparing_cudnn:
            return type(model).generate(double, *args, **kwargs)

    def find(self) -> tuple[Decoder, Snapshot] | str:
        """For the model as it is now. Or why it has no fast path."""
        with self._lock:
            if self._snapshot is None or not self._snapshot.is_current():
                if reason := obstacle_in(self.model):
                    return reason
                try:
                    self._renew()
                except torch.OutOfMemoryError:
                    return "the GPU's memory ran out"
            assert self._snapshot
            return self._found if isinstance(self._found, str) else (self._found, self._snapshot)

    def _renew(self) -> None:
        def snapshot() -> Snapshot:
            return Snapshot(self.model, {} if isinstance(self._found, str) else self._found.recipe.volatile)

        modules = list(map(id, self.model.modules()))
        # A model without a fast path may change itself at every call, and must not be tried out each time.
        if modules != self._refused and not (self._snapshot and snapshot().means_the_same_as(self._snapshot)):
            self.forget()
            try:
                self._found = Decoder(find_recipe(self.model), self.model)
            except UnlikeError as error:
                self._found, self._refused = str(error), modules
        self._snapshot = snapshot()


def _blank(kind: type) -> Any:
    model: Any = object.__new__(kind)
    vars(model).update(FastPath(model).attributes())
    return model


@functools.cache
def _with_our_loops(kind: type) -> type:
    def loop(name: str) -> Any:
        @functools.wraps(getattr(kind, name))  # transformers reads the signature
        def run(double: Any, ids: Tensor, **kwargs: Any) -> Any:
            return _run(vars(double)[_ATTRIBUTE], name, ids, **kwargs)

        return run

    def call(double: Any, *args: Any, **kwargs: Any) -> Any:
        return vars(double)[_ATTRIBUTE].model(*args, **kwargs)  # so that hooks see the model itself

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__call__": call}
    return type(
        kind.__name__, (kind,), names | {name: loop(name) for name in ("_sample", "_assisted_decoding")}
    )


def _run(path: FastPath, name: str, ids: Tensor, **kwargs: Any) -> Any:
    model, inputs = path.model, dict(kwargs)
    processors, criteria, config, streamer, is_synced = (
        inputs.pop(each, None)
        for each in ("logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus")
    )
    assistance = {each: inputs.pop(each, None) for each in _ASSISTANCE}
    request = Request(model, ids, processors, criteria, config, streamer, inputs)
    found = "other ranks take part" if is_synced else request.obstacle() or path.find()
    if not isinstance(found, str):
        decoder, snapshot = found
        guesser = None if name == "_sample" else _guesser(request, decoder, assistance)
        if name == "_sample" or guesser:
            steps = Steps(request, decoder, request.chooser(len(ids)))
            # With adapters, a look at every module takes longer than a step.
            is_unchanged = snapshot.is_current if request.calls_the_user else lambda: True
            try:
                if guesser:
                    return decode_guessing(request, steps, guesser, is_unchanged)
                return decode(request, steps, is_unchanged)
            except torch.OutOfMemoryError:
                steps.leave_lane(False)
                decoder.drop_lanes()  # for the caller's next try
                raise
            except BaseException:
                steps.abandon()
                raise
    return getattr(type(model), name)(model, ids, **kwargs)


def _guesser(request: Request, decoder: Decoder, assistance: dict[str, Any]) -> Lookup | Assistant | None:
    config = request.config
    if (
        len(request.ids) != 1
        or not decoder.recipe.takes_several_tokens
        or config.assistant_early_exit is not None
    ):
        return None
    if config.prompt_lookup_num_tokens is not None:
        return Lookup(request)
    if assistance["assistant_tokenizer"] is not None or config.assistant_ensemble_weight is not None:
        return None
    generator = request.model._get_candidate_generator(
        generation_config=config,
        input_ids=request.ids,
        inputs_tensor=assistance["inputs_tensor"],
        assistant_model=assistance["assistant_model"],
        logits_processor=request.all_processors,
        # Its first guess follows the prompt's own token.
        model_kwargs=request.model._update_model_kwargs_for_generation(ModelOutput(), dict(request.inputs)),
    )
    return Assistant(generator) if type(generator) is AssistedCandidateGenerator else None


def install(model: Any) -> None:
    if model.can_generate():
        vars(model).update(FastPath(model).attributes())


def fast_path_of(model: Any) -> FastPath | None:
    path: FastPath | None = vars(model).get(_ATTRIBUTE)
    return path
