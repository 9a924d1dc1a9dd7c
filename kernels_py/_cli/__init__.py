"""The awq-kernels command."""

import argparse
import os
import sys
from collections.abc import Sequence

from kernels_py import __version__
from kernels_py._tools import run


def build_parser() -> argparse.ArgumentParser:
    from kernels_py._cli.commands import COMMANDS

    parser = argparse.ArgumentParser(prog="awq-kernels", description="Kernels for quantized language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (tool, add_options) in COMMANDS.items():
        # No abbreviations: a flag added later would make today's ambiguous.
        command = commands.add_parser(name, help=tool.__doc__, description=tool.__doc__, allow_abbrev=False)
        add_options(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # Before argparse, which would drop a "--" among the command's arguments, and before torch is imported.
    match sys.argv[1:] if argv is None else argv:
        case ["run", "--", program, *rest] | ["run", program, *rest] if not program.startswith("-"):
            return run.run(argparse.Namespace(program=program, arguments=rest))
    try:
        try:
            return _run(build_parser().parse_args(argv))
        finally:
            print(end="", flush=True)  # at exit it would be too late to catch
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 141  # as if ended by SIGPIPE


def _run(arguments: argparse.Namespace) -> int:
    from kernels_py._cli.commands import COMMANDS
    from kernels_py._runtime.native import extensions

    try:
        for extension in extensions.values():
            extension.settle(may_compile=False)
        tool, _ = COMMANDS[arguments.command]
        status: int = tool.run(arguments)
    except BrokenPipeError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        print(f"awq-kernels {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
