"""What one call of `generate` asks for, sorted into what the kernels do and what stays transformers' code."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, StaticCache

from kernels_py._hf.decode.cache import FP8Cache, cache_argument
from kernels_py._hf.decode.chooser import GREEDY, Chooser
from kernels_py._hf.decode.rings import MOST_TOKENS
from kernels_py._hf.decode.trial import EMPTY_LAYER, KV_LAYERS, RECURRENT_LAYER
from kernels_py._hf.modules.edits import is_stock

# In the order of the op's settings, each with its attribute.
_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
_CALLS_THE_USER = (transformers.PrefixConstrainedLogitsProcessor,)
_CALLBACK_METHODS = ("put", "on_finalized_text", "__call__")


def _is_stock(callback: Any) -> bool:
    """Whether a streamer or a criterion is transformers' own, and has none of the user's methods."""
    if isinstance(callback, list) and not all(map(_is_stock, callback)):  # criteria may nest
        return False
    methods = (getattr(callback, name, None) for name in _CALLBACK_METHODS)
    return type(callback).__module__.startswith("transformers.") and all(map(is_stock, methods))


class Request:
    def __init__(
        self,
        model: Any,
        ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        streamer: Any,
        inputs: dict[str, Any],
    ) -> None:
        self.model, self.ids, self.config, self.streamer, self.inputs = model, ids, config, streamer, inputs
        self.cache_name = cache_argument(model)
        self.cache: Any = inputs.get(self.cache_name)
        self.all_processors = processors
        self.processors: Any = transformers.LogitsProcessorList(processors)
        self.keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        self.keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
        self.settings = self._take_warpers() if config.do_sample else GREEDY

        self.criteria, self.ends, lengths = transformers.StoppingCriteriaList(), list[int](), []
        for each in criteria:
            if type(each) is transformers.MaxLengthCriteria:
                lengths.append(each.max_length)
            elif (
                type(each) is transformers.EosTokenCriteria and not vars(each).get("new_token_length", 1) > 1
            ):
                self.ends += each.eos_token_id.flatten().tolist()
            else:
                self.criteria.append(each)
        self.most_tokens = max(1, min(lengths, default=2**30) - ids.shape[1])
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.pad = int(config._pad_token_tensor) if self.pads and config._pad_token_tensor is not None else -1

        self.calls_back = bool(self.criteria) or streamer is not None
        self.calls_the_user = not all(map(_is_stock, [*self.criteria, *[streamer] * (streamer is not None)]))
        self.needs_logits = bool(self.processors) or self.keeps_scores or self.keeps_logits
        self.keeps_cache = bool(
            config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)
        )

    def _take_warpers(self) -> tuple[float, ...]:
        """Those at the end, unless their result is asked for."""
        settings = [1.0, *GREEDY[1:]]
        for i, (kind, name) in reversed(list(enumerate(_WARPERS))):
            if self.keeps_scores or not self.processors or type(self.processors[-1]) is not kind:
                continue
            held = vars(self.processors[-1])
            if held.get("filter_value", -math.inf) == -math.inf and held.get("min_tokens_to_keep", 1) == 1:
                settings[i] = float(held[name])
                self.processors.pop()
        settings[0] = max(settings[0], torch.finfo(torch.float32).tiny)  # 0 would mean greedy
        return tuple(settings)

    def chooser(self, rows: int) -> Chooser:
        return Chooser.start(self.settings, [self.pad, *self.ends], rows, self.model.device)

    def obstacle(self) -> str | None:
        config, cache = self.config, self.cache
        wishes = [name for name in self.inputs if name.startswith("output_") and self.inputs[name]]
        wishes += [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)]
        wishes += [name for name in ("compile_config", "disable_compile") if getattr(config, name)]
        if wishes:
            return f"the call has {wishes[0]}"
        for each in self.all_processors:
            if not type(each).__module__.startswith("transformers.") or isinstance(each, _CALLS_THE_USER):
                return "the call has a processor of its own"
        if (
            not self.inputs.get("use_cache")
            or type(cache) not in (DynamicCache, StaticCache, FP8Cache)
            or cache.offloading
        ):
            return "the call has another kind of cache, or none"
        if any(
            type(each).__name__ not in (*KV_LAYERS, RECURRENT_LAYER, EMPTY_LAYER) for each in cache.layers
        ):
            return "the call has another kind of cache"
        recording = {type(each).__name__ for each in cache.layers if vars(each).get("record_past")}
        if RECURRENT_LAYER in recording or (recording and self.most_tokens > MOST_TOKENS):
            return "the cache records more of its past than a lane keeps"
        if self.ids.dim() != 2 or not len(self.ids) or (self.pads and self.pad < 0 and len(self.ids) > 1):
            return "the call has no plain batch of tokens"
        if torch.is_autocast_enabled(self.model.device.type) or torch.compiler.is_compiling():
            return "autocast or the compiler is on"
        return None
