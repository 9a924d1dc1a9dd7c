"""What the release scripts share: the toolkits, where they go, and running a program."""

import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = sys.platform == "win32"
MANYLINUX = "manylinux_2_28_x86_64"
CUDA = {"cu128": "12.8", "cu130": "13.0"}


def toolchain(toolkit: str) -> Path:
    return ROOT / "build" / "toolchains" / toolkit


def cuda_home(toolkit: str) -> Path:
    return toolchain(toolkit) / "Library" if WINDOWS else toolchain(toolkit)


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    """Ends the script if the program fails. This Python's own programs are found as if it were activated."""
    words = [str(word) for word in command]
    print("+", shlex.join(words), flush=True)
    environment = dict(os.environ if env is None else env)
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), environment["PATH"]])
    try:
        status = subprocess.run(words, env=environment).returncode
    except FileNotFoundError:
        sys.exit(f"{words[0]} was not found; docs/releasing.md lists what these scripts need")
    if status:
        sys.exit(f"{shlex.join(words)} failed with status {status}")


def python(module: str, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
    run(sys.executable, "-m", module, *arguments, env=env)
