"""Options that several commands share."""

import argparse
import importlib.util
import re

import torch

from kernels_py._arguments import reject
from kernels_py._bench.samples import SAMPLES
from kernels_py._plans import MAIN_LOOPS

Arguments = argparse._ActionsContainer  # a parser, or a group of its arguments

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def any_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected KxN, such as 4096x6144, got {text!r}")
    return int(match[1]), int(match[2])


def shape(text: str) -> tuple[int, int]:
    k, n = any_shape(text)
    if n % 8 != 0:
        raise argparse.ArgumentTypeError(
            f"expected KxN with N a multiple of 8, such as 4096x6144, got {text!r}"
        )
    return k, n


def add_device(parser: Arguments) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def add_group_size(parser: Arguments, default: int) -> None:
    parser.add_argument(
        "--group-size", type=int, default=default, help="rows per scale, or -1 for all (default: %(default)s)"
    )


def add_rounding(parser: Arguments) -> None:
    parser.add_argument(
        "--group-size",
        type=int,
        help="rows per scale when a dense model is rounded, or -1 for all (default: 128, 64 or 32, as fits)",
    )


def expect_group_size(size: int | None) -> None:
    if size is not None and size <= 0 and size != -1:
        reject("--group-size", "a positive number or -1", size)


def add_trust_remote_code(parser: Arguments) -> None:
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own Python code"
    )


def need_transformers(what: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError(f"{what} needs transformers: pip install 'transformers>=5.17'")


def add_layouts(parser: Arguments) -> None:
    parser.add_argument("--layouts", choices=SAMPLES, nargs="+", default=list(SAMPLES), help="(default: all)")


def add_main_loop(parser: Arguments) -> None:
    parser.add_argument("--main-loop", choices=MAIN_LOOPS, help="force one of the GPU's main loops")


def choose_device(name: str | None) -> torch.device:
    if name is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    card = torch.cuda.get_device_properties(device)
    kind = card.gcnArchName if torch.version.hip else f"compute capability {card.major}.{card.minor}"
    return f"{device} ({card.name}, {kind})"
