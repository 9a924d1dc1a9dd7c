"""Finds the ROCm installation that will compile the kernels."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from kernels_py._build.errors import BuildError
from kernels_py._build.toolkit import Toolkit

SYSTEM_HOME = Path("/opt/rocm")


def is_wanted(environ: Mapping[str, str], torch_is_for_rocm: bool) -> bool:
    return torch_is_for_rocm or any(environ.get(name) for name in ("ROCM_HOME", "ROCM_VERSION"))


def find(environ: Mapping[str, str], system_home: Path = SYSTEM_HOME) -> Toolkit:
    on_path = shutil.which("hipcc", path=environ.get("PATH", ""))
    found = Path(on_path).resolve().parents[1] if on_path else system_home
    home = Path(environ.get("ROCM_HOME") or environ.get("ROCM_PATH") or found).absolute()
    header = home / "include" / "hip" / "hip_version.h"
    for needed in home / "bin" / "hipcc", header:
        if not needed.is_file():
            raise BuildError(f"a ROCm build needs {needed}; install ROCm's HIP SDK, or set ROCM_HOME")
    own = ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", header.read_text()))
    return Toolkit(
        home, parse_version(environ.get("ROCM_VERSION") or own), (str(home / "lib"),), is_rocm=True
    )


def parse_version(text: str) -> str:
    """The "7.1" in 7.1, 7.1.1, 71, 711 or rocm7.1."""
    match = re.fullmatch(r"(?:rocm)?(?:(\d+)\.(\d+)(?:\.\d+)*|(\d)(\d)\d?)", text.strip())
    if not match:
        raise BuildError(f"ROCM_VERSION: expected a version such as 7.1, got {text!r}")
    return ".".join(filter(None, match.groups()))
