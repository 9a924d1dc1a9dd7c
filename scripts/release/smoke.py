"""Installs a wheel in a fresh environment, and runs `awq-kernels check` there."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from common import BINARIES, WINDOWS, execute, existing_file, run


def check(programs: Path) -> None:
    # Neither the working directory nor PYTHONPATH may lead to a checkout.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = execute(programs / "awq-kernels", "check", env=env, cwd=programs, capture=True)
    print(result.stdout + result.stderr, end="")
    if result.returncode:
        sys.exit(f"awq-kernels check failed with status {result.returncode}")
    # Without a GPU, the command itself passes a build that has no kernels.
    lines = result.stdout.splitlines()
    if missing := [name for name in BINARIES if f"ok    kernels_py.{name} loads" not in lines]:
        sys.exit(f"awq-kernels check did not load {', '.join(missing)}")


def smoke(wheel: Path, python: str, torch: str, torch_index: str | None) -> None:
    with tempfile.TemporaryDirectory() as venv:
        run(python, "-m", "venv", venv)
        programs = Path(venv, "Scripts" if WINDOWS else "bin")
        # Isolated, or pip would count what is on PYTHONPATH as installed.
        install = [str(programs / "python"), "-I", "-m", "pip", "install", "--quiet", "--no-cache-dir"]
        if torch_index:
            run(*install, "--index-url", torch_index, torch)
        run(*install, torch, wheel)
        run(
            programs / "python",
            "-I",
            "-c",
            "import sys, torch; print(sys.version, 'torch', torch.__version__)",
        )
        check(programs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=existing_file)
    parser.add_argument("--python", default=sys.executable, help="the interpreter (default: this one)")
    parser.add_argument("--torch", default="torch", help="a requirement, such as torch==2.10.0")
    parser.add_argument("--torch-index", help="where to get torch (default: pip's own index)")
    arguments = parser.parse_args()
    smoke(arguments.wheel, arguments.python, arguments.torch, arguments.torch_index)
