"""The awq-kernels command."""

import argparse
import os
import sys
from collections.abc import Sequence

from kernels_py import __version__
from kernels_py._cli import bench, check, compile, convert, generate, info, tune
from kernels_py._native import extensions

COMMANDS = {
    "info": info,
    "check": check,
    "compile": compile,
    "generate": generate,
    "convert": convert,
    "bench": bench,
    "tune": tune,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="awq-kernels", description="GPU kernels for 4-bit language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # No abbreviations: a flag added later would make today's ambiguous.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(build_parser().parse_args(argv))
        finally:
            print(end="", flush=True)  # at exit it would be too late to catch
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 141  # as if ended by SIGPIPE


def _run(arguments: argparse.Namespace) -> int:
    try:
        for extension in extensions.values():
            extension.settle(may_compile=False)
        status: int = COMMANDS[arguments.command].run(arguments)
    except BrokenPipeError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        print(f"awq-kernels {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
