"""Stream text from a 4-bit Hugging Face model. A dense one is rounded to 4 bits first."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from kernels_py._base.arguments import name_of
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import force_main_loop
from kernels_py._tools import convert
from kernels_py._tools.harness import options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WARM_UP_TOKENS = 2  # from the prompt, and from the step that captures the graph


def run(arguments: argparse.Namespace) -> int:
    options.need_transformers("this command")
    options.expect_group_size(arguments.group_size)
    is_split = int(os.environ.get("WORLD_SIZE", 1)) > 1 and dist.is_torchelastic_launched()
    device = _device(arguments.device, is_split)
    if arguments.main_loop and device.type != "cuda":
        raise ValueError("--main-loop chooses among GPU kernels, but the model would run on the CPU")
    options.expect_activations(arguments.activations, device, arguments.main_loop)
    import transformers

    from kernels_py._checkpoints.checkpoint import open_checkpoint
    from kernels_py._hf.convert.rewrite import rewrite
    from kernels_py._hf.load.load import load_model

    checkpoint, is_trusted = open_checkpoint(arguments.model), arguments.trust_remote_code
    folder = checkpoint.folder
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted)
    inputs = _encode(arguments, tokenizer).to(device)
    length = inputs["input_ids"].shape[1] + arguments.max_new_tokens
    if (limit := _length_limit(checkpoint.config)) and length > limit:
        raise ValueError(f"the prompt and --max-new-tokens come to {length} tokens; the model holds {limit}")
    with contextlib.ExitStack() as stack:
        if is_split:
            stack.enter_context(_process_group(device))
        if checkpoint.scheme is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "packed")
            _tell(
                convert.describe(rewrite(checkpoint, folder, "awq", arguments.group_size, device, is_trusted))
            )
        elif arguments.group_size is not None:
            raise ValueError(
                f"--group-size is for rounding a dense model, and {arguments.model} is quantized"
            )
        model = load_model(
            folder,
            device=device,
            dtype=arguments.dtype,
            tensor_parallel=is_split,
            trust_remote_code=is_trusted,
            activations=arguments.activations,
        )
        prompts = ", with FP8 activations for long prompts," if arguments.activations else ""
        _tell(f"Running in {name_of(model.dtype)}{prompts} on {options.describe_device(device)}.")
        streamer = _Stopwatch(
            transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        )
        with force_main_loop(arguments.main_loop):
            _generate(model, inputs, length, streamer, arguments.fp8_cache)
        _tell(f"{streamer.summary()}; peak {_peak_memory(device)}")
    return 0


def _length_limit(config: dict[str, Any]) -> int | None:
    places, keys = (config.get("text_config") or {}, config), ("max_position_embeddings", "n_positions")
    return next((place[key] for place in places for key in keys if place.get(key)), None)


def _generate(model: Any, inputs: Any, length: int, streamer: Any, is_fp8: bool) -> None:
    from kernels_py._hf.decode.cache import FP8Cache, cache_argument

    settings = {cache_argument(model): FP8Cache(model.config)} if is_fp8 else {}
    plain = {"max_new_tokens": None, "do_sample": False, "num_beams": 1, "cache_implementation": None}
    model.generate(**inputs, **settings, **plain, max_length=length, streamer=streamer)


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self, printer: Any) -> None:
        self._printer = printer if _is_first_rank() else None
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


def _encode(arguments: argparse.Namespace, tokenizer: Any) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise ValueError(f"{arguments.model} has no tokenizer, or it finds no token in {arguments.prompt!r}")
    return inputs


def _device(name: str | None, is_split: bool) -> torch.device:
    device = options.choose_device(name)
    if device.type == "cuda" and name is None and not extension_of_layout["gemm"].is_built:
        _tell(f"Using the CPU, because {extension_of_layout['gemm'].problem}.")
        return torch.device("cpu")
    if device.type == "cuda":
        extension_of_layout["gemm"].require()
    if device.type == "cuda" and is_split:
        return options.choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return device


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def _is_first_rank() -> bool:
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


def _tell(message: str) -> None:
    if _is_first_rank():
        print(message, file=sys.stderr)
