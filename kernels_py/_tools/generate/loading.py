"""Chooses the device and loads the model onto it."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernels_py._base.arguments import name_of
from kernels_py._runtime.native import extension_of_layout
from kernels_py._tools import convert
from kernels_py._tools.generate import ranks
from kernels_py._tools.harness import options

if TYPE_CHECKING:
    from kernels_py._checkpoints.checkpoint import Checkpoint


def choose_device(name: str | None) -> torch.device:
    device = options.choose_device(name)
    if device.type == "cuda" and name is None and not extension_of_layout["gemm"].is_built:
        ranks.tell(f"Using the CPU, because {extension_of_layout['gemm'].problem}.")
        return torch.device("cpu")
    if device.type == "cuda":
        extension_of_layout["gemm"].require()
    if device.type == "cuda" and ranks.is_split():
        return options.choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return device


@contextlib.contextmanager
def loaded(checkpoint: "Checkpoint", device: torch.device, arguments: argparse.Namespace) -> Iterator[Any]:
    from kernels_py._hf.convert.rewrite import rewrite
    from kernels_py._hf.load.load import load_model

    folder, is_trusted = checkpoint.folder, arguments.trust_remote_code
    with contextlib.ExitStack() as stack:
        if ranks.is_split():
            stack.enter_context(ranks.process_group(device))
        if checkpoint.scheme is None and not arguments.as_stored:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "packed")
            ranks.tell(
                convert.describe(rewrite(checkpoint, folder, "awq", arguments.group_size, device, is_trusted))
            )
            ranks.tell("Rounding loses some quality, and much of a merged fine-tune. --as-stored skips it.")
        elif arguments.group_size is not None:
            reason = f"{arguments.model} is quantized" if checkpoint.scheme else "--as-stored leaves it dense"
            raise ValueError(f"--group-size is for rounding a dense model, and {reason}")
        model = load_model(
            folder,
            device=device,
            dtype=arguments.dtype,
            tensor_parallel=ranks.is_split(),
            trust_remote_code=is_trusted,
            activations=arguments.activations,
        )
        prompts = ", with FP8 activations for long prompts," if arguments.activations else ""
        ranks.tell(f"Running in {name_of(model.dtype)}{prompts} on {options.describe_device(device)}.")
        yield model
