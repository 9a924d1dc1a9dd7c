"""Builds one toolkit's wheel for this system into wheelhouse/ with cibuildwheel. Linux needs Docker."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path, PurePosixPath

from common import CUDA, ROOT, TOOLKITS, WINDOWS, python
from provision import prefix, variables


def environment(toolkit: str) -> str:
    """The value of CIBW_ENVIRONMENT, which is in bash's syntax on every system."""
    root = ROOT if WINDOWS else PurePosixPath("/project")
    values = {"TOOLKIT": toolkit, **variables(toolkit, root)}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    if toolkit in CUDA and not WINDOWS:
        micromamba = shutil.which("micromamba") or sys.exit("micromamba was not found on PATH")
        # It is linked statically, and cibuildwheel mounts this machine's files at /host.
        tools = prefix(toolkit, root) / "bin"  # for its ccache
        assignments.append(f'PATH="$PATH:/host{Path(micromamba).resolve().parent}:{tools}"')
        if cache := os.environ.get("CCACHE_DIR"):
            assignments.append(f"CCACHE_DIR={shlex.quote(f'/host{cache}')}")
    return " ".join(assignments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to cibuildwheel.")
    parser.add_argument("toolkit", choices=CUDA if WINDOWS else TOOLKITS)
    arguments, others = parser.parse_known_args()
    env = {**os.environ, "CIBW_ENVIRONMENT": environment(arguments.toolkit)}
    python("cibuildwheel", *others, env=env, cwd=ROOT)
