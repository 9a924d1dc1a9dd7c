"""Finds the CUDA toolkit that will compile the kernels."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from kernels_py._build import msvc
from kernels_py._build.errors import BuildError
from kernels_py._build.toolkit import Toolkit

OLDEST_VERSION = (12, 8)
SYSTEM_PREFIX = Path("/usr/local")
NONE_FOUND = "no CUDA toolkit was found; install CUDA 12.8 or later, or set CUDA_HOME"


def parse_version(text: str) -> str:
    """The "12.8" in any of the ways that CUDA_VERSION is written: 12.8, 12.8.1, 128 or cu128."""
    match = re.fullmatch(r"(?:cu)?(\d\d)\.?(\d)(?:\.\d+)*", text.strip())
    if not match:
        raise BuildError(f"CUDA_VERSION: expected a version such as 12.8, got {text!r}")
    return f"{match[1]}.{match[2]}"


def parse_toolkit(dry_run: str, gpu_codes: str) -> Toolkit:
    """Reads nvcc's own account of itself, since the nvcc on PATH may be a wrapper or a link."""
    here = re.search(r"_HERE_=(.+)", dry_run)
    version = re.search(r"__CUDACC_VER_MAJOR__=(\d+) -D__CUDACC_VER_MINOR__=(\d+)", dry_run)
    if not here or not version:
        raise BuildError(f"nvcc did not describe itself; it printed:\n{dry_run}")
    return Toolkit(
        home=Path(here[1].strip()).parent,
        version=f"{version[1]}.{version[2]}",
        library_dirs=tuple(re.findall(r'"(?:-L|/LIBPATH:)([^"]+)"', dry_run)),
        capabilities=frozenset(int(number) for number in re.findall(r"sm_(\d+)", gpu_codes)),
    )


def compilers(environ: Mapping[str, str], wanted: str | None, prefix: Path) -> list[Path]:
    """The compilers to consider, in order. CUDA_HOME, when set, is the only one."""
    if home := environ.get("CUDA_HOME"):
        nvcc = Path(home, "bin", "nvcc.exe" if sys.platform == "win32" else "nvcc")
        if not nvcc.is_file():
            raise BuildError(f"CUDA_HOME is {home}, but {nvcc} does not exist")
        return [nvcc]
    on_path = shutil.which("nvcc", path=environ.get("PATH", ""))
    folders = [f"cuda-{wanted}", "cuda"] if wanted else ["cuda"]
    installed = [prefix / folder / "bin" / "nvcc" for folder in folders]
    return ([Path(on_path)] if on_path else []) + [nvcc for nvcc in installed if nvcc.is_file()]


def inspect(nvcc: Path) -> Toolkit:
    def output(*arguments: str) -> str:
        return subprocess.run(
            [nvcc, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout

    if sys.platform == "win32":
        msvc.prepare_environment()
    return parse_toolkit(output("--dryrun", "-E", "-x", "cu", os.devnull), output("--list-gpu-code"))


def find(environ: Mapping[str, str], prefix: Path = SYSTEM_PREFIX) -> Toolkit | None:
    """The toolkit to use, or None if there is none and nothing asks for one."""
    wanted = parse_version(environ["CUDA_VERSION"]) if environ.get("CUDA_VERSION") else None
    found = [inspect(nvcc) for nvcc in compilers(environ, wanted, prefix)]
    matching = [toolkit for toolkit in found if wanted in (None, toolkit.version)]
    usable = [
        toolkit for toolkit in matching if tuple(map(int, toolkit.version.split("."))) >= OLDEST_VERSION
    ]
    if usable:
        return usable[0]
    if matching:
        raise BuildError(
            f"the kernels need CUDA 12.8 or later, but the toolkit in {matching[0].home} is "
            f"{matching[0].version}; point CUDA_HOME at a newer one"
        )
    if found:
        raise BuildError(
            f"CUDA_VERSION asks for {wanted}, but the toolkit in {found[0].home} is {found[0].version}; "
            "point CUDA_HOME at the right one, or unset CUDA_VERSION"
        )
    if environ.get("PYPI_BUILD") == "1":
        raise BuildError("PYPI_BUILD=1 needs a CUDA toolkit, and no nvcc was found; set CUDA_HOME")
    return None
