"""Each command's options, and the tool that runs it."""

import argparse
import math
import re
from pathlib import Path

from kernels_py._checkpoints.formats import WRITTEN_FORMATS
from kernels_py._formats import exl2
from kernels_py._runtime.plans import MAIN_LOOPS
from kernels_py._tools import bench, check, compile, convert, generate, info, run, tune
from kernels_py._tools.bench import matmul, model
from kernels_py._tools.bench.peers import ALL_PEERS
from kernels_py._tools.harness.options import DTYPES
from kernels_py._tools.harness.samples import SAMPLES

Parser = argparse.ArgumentParser
Arguments = argparse._ActionsContainer  # a parser, or a group of its arguments


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number that is 0 or more, got {text!r}")
    return float(text)


def probability(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, got {text!r}")
    return float(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 2**64 - 1, got {text!r}")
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


def add_trust_remote_code(parser: Arguments) -> None:
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own Python code"
    )


def add_layouts(parser: Arguments) -> None:
    parser.add_argument("--layouts", choices=SAMPLES, nargs="+", default=list(SAMPLES), help="(default: all)")


def add_main_loop(parser: Arguments) -> None:
    parser.add_argument("--main-loop", choices=MAIN_LOOPS, help="force one of the GPU's main loops")


def add_activations(parser: Arguments, meaning: str) -> None:
    parser.add_argument("--activations", choices=["fp8"], help=f"{meaning} (needs a Hopper GPU)")


def _info(parser: Parser) -> None:
    add_device(parser)
    parser.add_argument(
        "--shape", type=shape, default="4096x4096", help="the layer's KxN (default: %(default)s)"
    )
    add_group_size(parser, 128)
    add_layouts(parser)
    parser.add_argument(
        "--model", help="a hub name or a folder: say instead which path each of its parts takes"
    )
    add_trust_remote_code(parser)


def _compile(parser: Parser) -> None:
    parser.add_argument(
        "--architectures",
        metavar="LIST",
        help="such as '8.6;9.0' or gfx1030, whatever is installed (default: this machine's GPUs)",
    )


def _generate(parser: Parser) -> None:
    parser.add_argument(
        "--model", default=generate.DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument("--prompt", help="with --chat, the first turn (default: a question about the sky)")
    parser.add_argument("--chat", action="store_true", help="hold a conversation: a turn per line of input")
    parser.add_argument("--system", metavar="TEXT", help="a system message, for a model with a chat template")
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        help=f"in a reply (default: {generate.NEW_TOKENS}, or {generate.NEW_TOKENS_IN_CHAT} with --chat)",
    )
    _sampling(parser.add_argument_group("sampling", "Decoding is greedy without one of the first three."))
    parser.add_argument("--dtype", choices=DTYPES, help="of the activations (default: the model's)")
    parser.add_argument("--fp8-cache", action="store_true", help="keep keys and values in 8 bits")
    add_activations(parser, "trade some accuracy for faster long prompts")
    parser.add_argument("--as-stored", action="store_true", help="do not round a dense model to 4 bits")
    add_rounding(parser)
    add_device(parser)
    add_main_loop(parser)
    add_trust_remote_code(parser)


def _sampling(parser: Arguments) -> None:
    parser.add_argument("--temperature", type=temperature, help="divides the logits; 0 is greedy")
    parser.add_argument("--top-p", type=probability, help="keep the likeliest tokens, up to this probability")
    parser.add_argument("--top-k", type=positive, help="keep this many of the likeliest tokens")
    parser.add_argument("--seed", type=seed, help="for the same text on every run (default: a random one)")


def _run(parser: Parser) -> None:
    parser.add_argument(
        "program", metavar="COMMAND", help="any program; each Python that it starts is patched"
    )
    rest = parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")
    rest.required = False


def _convert(parser: Parser) -> None:
    parser.add_argument("input", help="a hub name or a folder")
    parser.add_argument("output", type=Path, help="a folder that is new or empty")
    parser.add_argument("--format", choices=WRITTEN_FORMATS, default="awq", help="(default: %(default)s)")
    parser.add_argument("--adapter", help="a LoRA adapter's hub name or folder, to merge into the weights")
    add_rounding(parser)
    add_device(parser)
    add_trust_remote_code(parser)


def _bench(parser: Parser) -> None:
    parser.add_argument(
        "--suite",
        choices=[*bench.SUITES, bench.CPU_SUITE],
        nargs="+",
        default=["matmul"],
        help="(default: matmul)",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="float16",
        help="of the activations; the gemm layout's matmul runs in both (default: %(default)s)",
    )
    add_device(parser)
    group = parser.add_argument_group("the matmul, experts, step and model suites")
    add_group_size(group, 128)
    add_main_loop(group)
    add_activations(parser.add_argument_group("the matmul and model suites"), "time FP8 activations too")
    _matmul_suite(parser.add_argument_group("the matmul suite"))
    _model_suite(parser.add_argument_group("the model suite"))


def _matmul_suite(parser: Arguments) -> None:
    parser.add_argument(
        "--shapes",
        type=shape,
        nargs="+",
        default=matmul.LLAMA_3_8B_BLOCK,
        metavar="KxN",
        help="layers that run in turn (default: the four of a Llama-3-8B block)",
    )
    parser.add_argument("--rows", type=positive, nargs="+", default=matmul.ROWS, metavar="M")
    parser.add_argument("--peers", choices=ALL_PEERS, nargs="*", help="(default: all that are installed)")
    add_layouts(parser)
    parser.add_argument(
        "--as-ampere",
        action="store_true",
        help="add a row without wgmma, clusters or dependent launch, as on an A100",
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the block time against M, as .svg or .png"
    )


def _model_suite(parser: Arguments) -> None:
    parser.add_argument(
        "--modes",
        choices=model.MODES,
        nargs="*",
        default=list(model.MODES),
        help="of decoding; with none, only the prompt is timed (default: all)",
    )


def _tune(parser: Parser) -> None:
    parser.add_argument("--model", help="a hub name, a folder or a config.json; no weights are read")
    parser.add_argument(
        "--shapes",
        type=shape,
        nargs="*",
        metavar="KxN",
        help="quantized layers, in the order that they run (default: the model's)",
    )
    parser.add_argument(
        "--dense",
        type=any_shape,
        nargs="*",
        metavar="KxN",
        help="unquantized layers, for TunableOp (default: the model's, such as its output head)",
    )
    parser.add_argument(
        "--rows", type=positive, nargs="+", default=tune.ROWS, metavar="M", help="(default: 1 2 4 ... 256)"
    )
    parser.add_argument("--layouts", choices=SAMPLES, nargs="+", help="(default: the model's, or gemm)")
    parser.add_argument(
        "--group-size", type=int, help="rows per scale, or -1 for all (default: the model's, or 128)"
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, help="of the activations (default: the model's, or float16)"
    )
    parser.add_argument("--scale-dtype", choices=DTYPES, default="float16", help="(default: %(default)s)")
    parser.add_argument(
        "--exl2-bits",
        type=int,
        choices=sorted(exl2.WIDTHS),
        nargs="+",
        default=[4],
        help="the widths of the EXL2 layers' widest codes (default: 4)",
    )
    add_device(parser)


COMMANDS = {
    "info": (info, _info),
    "check": (check, add_device),
    "compile": (compile, _compile),
    "generate": (generate, _generate),
    "run": (run, _run),
    "convert": (convert, _convert),
    "bench": (bench, _bench),
    "tune": (tune, _tune),
}
