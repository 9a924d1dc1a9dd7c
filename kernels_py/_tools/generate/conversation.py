"""The turns so far, as the tokens that the model reads."""

import argparse
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernels_py._checkpoints.checkpoint import Checkpoint


class Conversation:
    def __init__(self, checkpoint: "Checkpoint", arguments: argparse.Namespace) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=arguments.trust_remote_code
            )
        except ValueError as error:  # for missing files, transformers blames a missing library
            raise ValueError(
                f"{arguments.model} has no tokenizer that loads. If it lacks tokenizer.json, save the "
                f"tokenizer there too. transformers said: {error}"
            ) from None
        self._name, self._limit = arguments.model, _length_limit(checkpoint.config)
        self._is_chat, has_system = arguments.chat, arguments.system is not None
        if (self._is_chat or has_system) and not self.tokenizer.chat_template:
            raise ValueError(
                f"{'--chat' if self._is_chat else '--system'} needs a chat template, and {self._name} has "
                "none; --prompt alone continues a text"
            )
        self._messages = [{"role": "system", "content": arguments.system}] if has_system else []

    def encode(self, turn: str) -> Any:
        """The model's inputs for its reply to `turn`."""
        from jinja2 import TemplateError

        messages = [*self._messages, {"role": "user", "content": turn}]
        for message in messages:
            _expect_text(message["content"])
        if self.tokenizer.chat_template:
            try:
                return self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_tensors="pt"
                )
            except TemplateError as error:
                raise ValueError(f"the chat template of {self._name} failed: {error}") from None
        inputs = self.tokenizer(turn, return_tensors="pt", return_token_type_ids=False)
        if inputs["input_ids"].numel() == 0:
            raise ValueError(f"{self._name} has no tokenizer, or it finds no token in {turn!r}")
        return inputs

    def add(self, turn: str, reply: str) -> None:
        self._messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]

    def room_after(self, inputs: Any) -> float:
        """In tokens, and at least one."""
        length: int = inputs["input_ids"].shape[1]
        if length >= self._limit:
            raise ValueError(
                f"the {'conversation' if self._is_chat else 'prompt'} comes to {length} tokens and leaves no "
                f"room for a reply; the model holds {self._limit}"
            )
        return self._limit - length

    def expect_room(self, turn: str, new_tokens: int) -> None:
        inputs = self.encode(turn)
        if new_tokens > self.room_after(inputs):
            length = inputs["input_ids"].shape[1] + new_tokens
            raise ValueError(
                f"the prompt and --max-new-tokens come to {length} tokens; the model holds {self._limit}"
            )


def _length_limit(config: dict[str, Any]) -> float:
    places, keys = (config.get("text_config") or {}, config), ("max_position_embeddings", "n_positions")
    return next((place[key] for place in places for key in keys if place.get(key)), math.inf)


def _expect_text(text: str) -> None:
    """Python passes on undecodable bytes as surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!a} holds bytes that are not text in this locale's encoding") from None
