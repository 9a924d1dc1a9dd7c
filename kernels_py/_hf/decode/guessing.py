"""Prompt lookup and assisted generation: one step checks several guessed tokens.

Each position's token is chosen as in the plain loop, and the guesses hold for as long as they equal those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernels_py._hf.decode.chooser import Chooser
from kernels_py._hf.decode.loop import Transcript, expect_distributions
from kernels_py._hf.decode.request import Request
from kernels_py._hf.decode.steps import Steps

_MOST_GUESSES = 31
_WIDTH_MULTIPLE = 4  # of a step, so that few graphs serve


class Lookup:
    """Guesses what followed the first earlier match of the longest ending, as transformers does."""

    def __init__(self, request: Request) -> None:
        self._count, self._longest = (
            request.config.prompt_lookup_num_tokens,
            request.config.max_matching_ngram_size or 2,
        )
        if self._count <= 0 or self._longest <= 0:
            raise ValueError("prompt_lookup_num_tokens and max_matching_ngram_size must be above 0")
        self._tokens: list[int] = []
        self._first_ends: dict[tuple[int, ...], int] = {}
        self.accept(request.ids[0].tolist())

    def accept(self, tokens: list[int], *_: Any) -> None:
        for token in tokens:
            self._tokens.append(token)
            for ending in self._endings():
                self._first_ends.setdefault(ending, len(self._tokens))

    def guess(self, transcript: Transcript) -> list[int]:
        for ending in self._endings():
            if (end := self._first_ends[ending]) < len(self._tokens):
                return self._tokens[end : end + self._count]
        return []

    def finish(self) -> None:
        pass

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self._tokens[-size:]) for size in range(self._longest, 0, -1)]


class Assistant:
    """Guesses by one of transformers' candidate generators."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._has_guessed = generator, False

    def accept(self, tokens: list[int], transcript: Transcript, scores: Tensor) -> None:
        if self._has_guessed:
            self._generator.update_candidate_strategy(transcript.ids, scores[None], len(tokens) - 1)

    def guess(self, transcript: Transcript) -> list[int]:
        self._has_guessed, ids = True, transcript.ids
        guesses: list[int] = self._generator.get_candidates(ids)[0][0, ids.shape[1] :].tolist()
        return guesses

    def finish(self) -> None:
        config = self._generator.assistant_model.generation_config
        if config.num_assistant_tokens_schedule == "heuristic":
            config.num_assistant_tokens = self._generator.num_assistant_tokens


def _choose_each(chooser: Chooser, scores: Tensor, count: int) -> list[list[int]]:
    """With the seeds that the plain loop would use for the tokens from number `count` on."""
    seeds = chooser.seeds + torch.arange(count, count + len(scores), device=scores.device)
    each = Chooser(chooser.settings, seeds, chooser.stops, seeds.new_zeros(2, len(scores)))
    each.choose(scores)
    result: list[list[int]] = each.result.tolist()
    return result


def _first_stop(request: Request, transcript: Transcript, tokens: list[int], count: int) -> int | None:
    """The index of the token at which the plain loop would meet one of the caller's criteria."""
    for i in range(len(tokens) if request.criteria else 0):
        ids = torch.cat([transcript.ids, transcript.ids.new_tensor([tokens[: i + 1]])], 1)
        if request.criteria(ids, transcript.scores and transcript.scores[: count + i + 1]):
            return i
    return None


def decode_guessing(
    request: Request, steps: Steps, guesser: Lookup | Assistant, is_unchanged: Callable[[], bool]
) -> Any:
    transcript, guesses, count = Transcript(request), list[int](), 0
    scores = steps.prompt()
    while True:
        if request.needs_logits:
            ids = torch.cat([transcript.ids, transcript.ids.new_tensor([guesses])], 1)
            prefixes = [ids[:, : transcript.ids.shape[1] + i] for i in range(len(scores))]
            scores = torch.cat(list(map(transcript.processed, prefixes, scores.split(1))))
        tokens, statuses = _choose_each(steps.chooser, scores, count)
        right = next(
            (i for i, guess in enumerate(guesses) if guess != tokens[i] or statuses[i]), len(guesses)
        )
        expect_distributions(statuses[: right + 1])
        stop = _first_stop(request, transcript, tokens[: right + 1], count)
        right = right if stop is None else stop
        if right < len(guesses):
            steps.undo(len(guesses) - right)
        tokens, count = tokens[: right + 1], count + right + 1
        transcript.append_later([tokens])
        steps.settle()
        transcript.scores, transcript.logits = (
            each and each[:count] for each in (transcript.scores, transcript.logits)
        )
        if request.streamer is not None:
            request.streamer.put(torch.tensor([tokens], device="cpu"))
        guesser.accept(tokens, transcript, scores)
        if stop is not None or statuses[right] or count >= request.most_tokens:
            break
        if request.calls_back and steps.lane and (steps.is_cache_in_use or not is_unchanged()):
            steps.leave_lane(True)

        most = min(_MOST_GUESSES, request.most_tokens - count - 1)
        steps.make_room(most + _WIDTH_MULTIPLE)
        guesses = guesser.guess(transcript)[:most] if most and steps.can_undo(most + _WIDTH_MULTIPLE) else []
        guesses = [min(guess, steps.vocabulary - 1) for guess in guesses]  # an assistant may know more tokens
        if not steps.lane:
            scores = steps.step(transcript.ids)
            continue
        padding = -(1 + len(guesses)) % _WIDTH_MULTIPLE if guesses else 0
        given = torch.tensor([[tokens[-1], *guesses, *[tokens[-1]] * padding]], device="cpu")
        scores = steps.use_lane(given.shape[1]).step(given, steps.vocabulary)[0, : 1 + len(guesses)]
        if padding:
            steps.undo(padding)
    guesser.finish()
    return transcript.result(steps.leave_lane(request.keeps_cache))
