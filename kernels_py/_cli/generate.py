"""Pack a Hugging Face model's linear layers to 4 bits and stream text from it."""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import torch

from kernels_py._arguments import name_of, reject
from kernels_py._cli import options
from kernels_py._native import extension_of_layout
from kernels_py._plans import force_main_loop

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument("--prompt", default="Explain in two sentences why the sky is blue.")
    parser.add_argument("--max-new-tokens", type=options.positive, default=48, help="(default: %(default)s)")
    parser.add_argument("--dtype", choices=options.DTYPES, help="of the activations (default: the model's)")
    options.add_group_size(parser, 64)
    options.add_device(parser)
    options.add_main_loop(parser)


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError("this command needs transformers: pip install 'transformers>=5'")
    if arguments.group_size <= 0 and arguments.group_size != -1:
        reject("--group-size", "a positive number or -1", arguments.group_size)
    device = _device(arguments.device)
    if arguments.main_loop and device.type != "cuda":
        raise ValueError("--main-loop chooses among GPU kernels, but the model would run on the CPU")
    if arguments.model.startswith(("/", ".", "~")) and not Path(arguments.model).is_dir():
        raise ValueError(f"--model: {arguments.model} is not a folder")
    import transformers

    model = _load_packed(arguments, device)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    inputs = _encode(arguments, tokenizer).to(device)
    prompt_length = inputs["input_ids"].shape[1]
    length = prompt_length + arguments.max_new_tokens
    if length > (limit := getattr(model.config, "max_position_embeddings", length)):
        raise ValueError(f"the prompt and --max-new-tokens come to {length} tokens; the model holds {limit}")

    start = time.perf_counter()
    with force_main_loop(arguments.main_loop):
        try:
            tokens = model.generate(
                **inputs,
                max_new_tokens=arguments.max_new_tokens,
                do_sample=False,
                streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            )
        except AttributeError as error:
            if "QuantLinear" not in str(error):
                raise
            raise ValueError(
                f"{type(model).__name__} reads its layers' dense weights itself: {error}"
            ) from error
    _tell(f"{tokens.shape[1] - prompt_length} tokens in {time.perf_counter() - start:.1f} s")
    return 0


def _encode(arguments: argparse.Namespace, tokenizer: Any) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise ValueError(f"{arguments.model} has no tokenizer, or it finds no token in {arguments.prompt!r}")
    return inputs


def _device(name: str | None) -> torch.device:
    device = options.choose_device(name)
    if device.type == "cuda" and name is None and not extension_of_layout["gemm"].is_built:
        _tell(f"Using the CPU, because {extension_of_layout['gemm'].problem}.")
        return torch.device("cpu")
    if device.type == "cuda":
        extension_of_layout["gemm"].require()
    return device


def _load_packed(arguments: argparse.Namespace, device: torch.device) -> Any:
    import transformers
    from safetensors import SafetensorError

    from kernels_py._pack_model import pack_model

    config = transformers.AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{arguments.model} is already quantized; this command packs a dense model")
    own_dtype = torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16
    dtype = options.DTYPES.get(arguments.dtype, own_dtype)
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {arguments.model} are damaged: {error}") from error
    report = pack_model(model, arguments.group_size)
    if report.left_dense:
        name, reason = next(iter(report.left_dense.items()))
        _tell(f"Left {len(report.left_dense)} layers dense, such as {name}: {reason}.")
    if report.packed == 0:
        raise ValueError(f"no layer of {arguments.model} can be packed")
    where = options.describe_device(device)
    _tell(f"Packed {report.packed} layers to 4 bits; running in {name_of(dtype)} on {where}.")
    return model.to(device)


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
