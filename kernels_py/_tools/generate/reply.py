"""Generates one reply, prints it as it comes, and measures it."""

import argparse
import sys
import time
from typing import Any, NamedTuple

import torch

from kernels_py._tools.generate import ranks

_WARM_UP_TOKENS = 2  # from the prompt, and from the step that captures the graph
_COLDEST = 1e-5  # a lower temperature means greedy, and could make the logits overflow


class Reply(NamedTuple):
    text: str
    is_cut_off: bool
    figures: str


def stream_reply(model: Any, tokenizer: Any, inputs: Any, most: int, arguments: argparse.Namespace) -> Reply:
    from transformers import TextStreamer

    from kernels_py._hf.decode.cache import FP8Cache, cache_argument

    start = inputs["input_ids"].shape[1]
    streamer = _Stopwatch(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    cache = {cache_argument(model): FP8Cache(model.config)} if arguments.fp8_cache else {}
    # Whatever the checkpoint's generation config says.
    plain = {"max_new_tokens": None, "num_beams": 1, "num_return_sequences": 1, "cache_implementation": None}
    settings = plain | _sampling(arguments) | {"return_dict_in_generate": False}
    try:
        ids = model.generate(**inputs, **cache, **settings, max_length=start + most, streamer=streamer)
    except KeyboardInterrupt:
        streamer.end()
        raise
    tokens, ends = ids[0, start:].tolist(), model.generation_config.eos_token_id
    return Reply(
        tokenizer.decode(tokens, skip_special_tokens=True),
        len(tokens) == most and tokens[-1] not in (ends if isinstance(ends, list) else [ends]),
        f"{streamer.summary()}; peak {_peak_memory(model.device)}",
    )


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Any of the three options turns it on, and those left out then restrict nothing."""
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
    given = {name: value for name in neutral if (value := getattr(arguments, name)) is not None}
    if not given or given.get("temperature", 1) < _COLDEST:
        return {"do_sample": False}
    return {"do_sample": True} | neutral | given


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self, printer: Any) -> None:
        self._printer = printer if ranks.is_first() else None
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._printer:
            self._printer.put(tokens)

    def end(self) -> None:
        if self._printer:
            self._printer.end()

    def summary(self) -> str:
        count, seconds = len(self._times) - 1, self._times[-1] - self._times[0]
        steady = self._times[_WARM_UP_TOKENS:] if count > 2 * _WARM_UP_TOKENS else self._times
        return (
            f"{count} tokens in {seconds:.1f} s; {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s"
        )


def _peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU memory {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB"
    if sys.platform == "win32":
        return "memory unknown"
    import resource

    return f"memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
