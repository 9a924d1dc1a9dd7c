"""Run a command, such as `transformers serve` or `lm_eval`, with transformers using these kernels."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # a shell's statuses


def run(arguments: argparse.Namespace) -> int:
    """Becomes the command, so that signals, streams and the exit status are its own."""
    name = arguments.program
    # This environment's own commands are found even if it has not been activated.
    path = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if path is None and not (os.path.dirname(name) and os.path.exists(name)):
        hint = f"; for a script, try: awq-kernels run python {name}" if name.endswith(".py") else ""
        print(f"awq-kernels run: {name!r}: command not found{hint}", file=sys.stderr)
        return _NOT_FOUND
    # Every Python below the command then starts with this folder's sitecustomize.
    folders = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [path or name, *arguments.arguments]
    try:
        if sys.platform == "win32":  # where exec returns to the shell before the command ends
            return subprocess.call(command, env=environment)
        for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        print(f"awq-kernels run: {name!r} cannot be run: {error.strerror}", file=sys.stderr)
        return _NOT_EXECUTABLE
