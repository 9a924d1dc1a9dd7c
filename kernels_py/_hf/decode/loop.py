"""The loop of greedy search and of sampling. The host reads each token while the next step already runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kernels_py._hf.decode.request import Request
from kernels_py._hf.decode.steps import Steps
from kernels_py._ops.sample import Status


class Transcript:
    """The tokens so far, and the scores and logits that were asked for."""

    def __init__(self, request: Request) -> None:
        self._request, self._ids = request, request.ids
        self._later: list[list[int]] = [[] for _ in range(len(request.ids))]
        self.scores: tuple[Tensor, ...] | None = () if request.keeps_scores else None
        self.logits: tuple[Tensor, ...] | None = () if request.keeps_logits else None

    @property
    def ids(self) -> Tensor:
        if self._later[0]:
            tokens, self._later = torch.tensor(self._later, device="cpu"), [[] for _ in self._later]
            self.append(tokens)
        return self._ids

    def processed(self, ids: Tensor, logits: Tensor) -> Tensor:
        raw = logits.to(ids.device, torch.float32, copy=True)
        scores: Tensor = self._request.processors(ids, raw)
        if self.logits is not None:
            self.logits += (raw,)
        if self.scores is not None:
            self.scores += (scores,)
        return scores.to(logits.device)

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self.ids, tokens.to(self._ids.device)], 1)

    def append_later(self, rows: list[list[int]]) -> None:
        """They go to the device only when `ids` is read, since that copy waits for the GPU."""
        for held, row in zip(self._later, rows, strict=True):
            held += row

    def result(self, cache: Any) -> Any:
        request = self._request
        if request.streamer is not None:
            request.streamer.end()
        if not request.config.return_dict_in_generate:
            return self.ids
        count = self.ids.shape[1] - request.ids.shape[1]
        scores, logits = (each and each[:count] for each in (self.scores, self.logits))
        fields = {"sequences": self.ids, "scores": scores, "logits": logits, request.cache_name: cache}
        return GenerateDecoderOnlyOutput(**fields)


class Mailbox:
    """Takes a small tensor to the host, without waiting for what is queued after it."""

    def __init__(self, like: Tensor) -> None:
        self._held = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._event = torch.cuda.Event() if like.is_cuda else None

    def send(self, tensor: Tensor) -> None:
        self._held.copy_(tensor, non_blocking=self._event is not None)
        if self._event:
            self._event.record(torch.cuda.current_stream(tensor.device))

    def receive(self) -> Any:
        if self._event:
            self._event.synchronize()
        return self._held.tolist()


def expect_distributions(statuses: list[int]) -> None:
    if Status.HAS_NO_DISTRIBUTION in statuses:
        raise RuntimeError("cannot sample: a sequence's logits hold NaN or infinity, or forbid every token")


def decode(request: Request, steps: Steps, is_unchanged: Callable[[], bool]) -> Any:
    transcript, mailbox = Transcript(request), Mailbox(steps.chooser.result)
    logits: Tensor | None = steps.prompt()
    # Then the graph chooses the tokens, and nothing needs them as a tensor until the end.
    may_close = not (request.needs_logits or request.calls_back)
    count = 0

    def step() -> Tensor | None:
        if steps.lane is None or not may_close:
            return steps.step(transcript.ids)
        steps.use_lane(1).step_and_choose()
        return None

    while True:
        steps.settle()
        if logits is not None:
            steps.chooser.choose(
                transcript.processed(transcript.ids, logits) if request.needs_logits else logits
            )
        if not may_close:
            transcript.append(steps.chooser.tokens[:, None])
        if request.criteria:
            statuses = steps.chooser.statuses
            is_met = request.criteria(transcript.ids, transcript.scores).to(statuses.device)
            statuses.masked_fill_(is_met & (statuses == Status.RUNNING), Status.FINISHED)
        mailbox.send(steps.chooser.result)
        count += 1
        is_last = count == request.most_tokens
        if not is_last:
            steps.make_room(1)
        if is_ahead := not is_last and steps.can_undo(1):
            logits = step()
        tokens, statuses = mailbox.receive()
        expect_distributions(statuses)
        if may_close:
            transcript.append_later([[token] for token in tokens])
        if request.streamer is not None:
            request.streamer.put(torch.tensor(tokens, device="cpu"))
        is_done = is_last or all(statuses)
        # The caller's code may have switched an adapter, say, which this very step must follow.
        is_stale = not is_done and request.calls_back and steps.lane is not None
        is_stale = is_stale and (steps.is_cache_in_use or not is_unchanged())
        if is_ahead and (is_done or is_stale):
            steps.undo(1)
        if is_done:
            break
        if is_stale:
            steps.leave_lane(True)
        if is_stale or not is_ahead:
            logits = step()
    return transcript.result(steps.leave_lane(request.keeps_cache))
