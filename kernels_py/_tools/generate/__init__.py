"""Stream text from a quantized Hugging Face model, or chat with it. A dense one is rounded to 4 bits."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernels_py._runtime.plans import force_main_loop
from kernels_py._tools.generate import loading, ranks
from kernels_py._tools.generate.conversation import Conversation
from kernels_py._tools.generate.reply import stream_reply
from kernels_py._tools.harness import options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."
NEW_TOKENS, NEW_TOKENS_IN_CHAT = 48, 1024


def run(arguments: argparse.Namespace) -> int:
    options.need_transformers("this command")
    options.expect_group_size(arguments.group_size)
    if arguments.chat and ranks.is_split():
        raise ValueError("--chat reads its turns in one process, so it cannot run under torchrun")
    device = loading.choose_device(arguments.device)
    if arguments.main_loop and device.type != "cuda":
        raise ValueError("--main-loop chooses among GPU kernels, but the model would run on the CPU")
    options.expect_activations(arguments.activations, device, arguments.main_loop)

    from kernels_py._checkpoints.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(arguments.model)
    conversation = Conversation(checkpoint, arguments)
    first = DEFAULT_PROMPT if arguments.prompt is None and not arguments.chat else arguments.prompt
    most = arguments.max_new_tokens or (NEW_TOKENS_IN_CHAT if arguments.chat else NEW_TOKENS)
    conversation.expect_room(first or "", 1 if arguments.chat else most)

    with loading.loaded(checkpoint, device, arguments) as model, force_main_loop(arguments.main_loop):
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        for turn in _turns(first, arguments.chat):
            _answer(model, conversation, turn, most, arguments)
    return 0


def _answer(
    model: Any, conversation: Conversation, turn: str, most: int, arguments: argparse.Namespace
) -> None:
    inputs = conversation.encode(turn).to(model.device)
    room = conversation.room_after(inputs)
    reply = stream_reply(model, conversation.tokenizer, inputs, int(min(most, room)), arguments)
    conversation.add(turn, reply.text)
    if reply.is_cut_off:
        ranks.tell(f"Cut off by {'--max-new-tokens' if most < room else 'the length that the model holds'}.")
    ranks.tell(reply.figures)


def _turns(first: str | None, is_chat: bool) -> Iterator[str]:
    if first is not None:
        yield first
    if not is_chat:
        return
    if is_typed := sys.stdin.isatty():
        ranks.tell("Each line is a turn. Ctrl-D or Ctrl-C ends the conversation.")
        with contextlib.suppress(ImportError):  # Windows has none
            import readline  # noqa: F401  (gives input() editing and history)
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt) as end:
            if is_typed:
                ranks.tell("")
            if isinstance(end, EOFError):
                return
            raise
        if line.strip():
            yield line.strip()
