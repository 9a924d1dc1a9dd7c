"""What the release scripts share: the toolkits, the version, and running a program."""

import argparse
import os
import re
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
ROCM = {"rocm71": "7.1.1"}  # the newest that torch 2.10 was built for
TOOLKITS = (*CUDA, *ROCM)
EXTENSIONS = ("_awq_ext", "_awq_v2_ext", "_exl_ext", "_exlv2_ext", "_awq_ft_ext", "_tiled_ext")
BINARIES = (*EXTENSIONS, *(() if WINDOWS else ["_cpu_ext"]))
# torch loads these before any extension is imported. A second copy would not share its state.
FROM_TORCH = ("libtorch*.so", "libc10*.so", "libamdhip64.so*")


def version() -> str:
    source = (ROOT / "kernels_py" / "__init__.py").read_text(encoding="utf-8")
    (found,) = re.findall(r'^__version__ = "(.+)"$', source, re.MULTILINE)
    return str(found)


def existing_file(argument: str) -> Path:
    if not Path(argument).is_file():
        raise argparse.ArgumentTypeError(f"{argument} is not a file")
    return Path(argument).resolve()


def execute(
    *command: str | Path,
    env: Mapping[str, str] = os.environ,
    cwd: Path | None = None,
    capture: bool = False,
) -> subprocess.CompletedProcess[str]:
    """This Python's own programs are found as if its environment were activated."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
    try:
        return subprocess.run(command, env={**env, "PATH": path}, cwd=cwd, capture_output=capture, text=True)
    except FileNotFoundError:
        sys.exit(f"{command[0]} was not found; docs/internals/releasing.md lists what these scripts need")


def run(*command: str | Path, env: Mapping[str, str] = os.environ, cwd: Path | None = None) -> None:
    """Shows the command and what it prints, and ends the script if it fails."""
    line = shlex.join(map(str, command))
    print("+", line, flush=True)
    if status := execute(*command, env=env, cwd=cwd).returncode:
        sys.exit(f"{line} failed with status {status}")


def python(
    module: str, *arguments: str | Path, env: Mapping[str, str] = os.environ, cwd: Path | None = None
) -> None:
    run(sys.executable, "-m", module, *arguments, env=env, cwd=cwd)
