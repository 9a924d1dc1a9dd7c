"""The cache of extensions that were compiled on this machine, and how one gets there."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from kernels_py import __version__
from kernels_py._base import folders
from kernels_py._build import architectures, manifest

SOURCES = folders.PACKAGE / manifest.INSTALLED_SOURCES
SUFFIX = ".pyd" if sys.platform == "win32" else ".so"


def _folder() -> Path:
    """A file serves any Python, and any torch but one with another ROCm."""
    runtime = f"rocm{torch.version.hip.partition('.')[0]}" if torch.version.hip else "cuda"
    key = f"{__version__}-{manifest.source_digest(SOURCES)}-{platform.machine()}-{runtime}"
    return folders.cache() / "kernels" / key


def holds(name: str) -> bool:
    """For any GPU."""
    return find(name, []) is not None


def find(name: str, gpus: Sequence[str]) -> Path | None:
    for path in sorted(_folder().glob(f"*/{name}{SUFFIX}")):
        if all(architectures.serves(path.parent.name.split(","), gpu) for gpu in gpus):
            return path
    return None


def compile_once(name: str, targets: Sequence[str]) -> Path:
    """Of several processes, one compiles and the others wait. A file appears whole or not at all."""
    path = _folder() / ",".join(targets) / f"{name}{SUFFIX}"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    what = f"{name.lstrip('_')} for {', '.join(targets)}"
    lock = FileLock(path.with_suffix(".lock"))  # the system releases it if its holder dies
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _tell(f"waiting for another process to compile {what}")
        lock.acquire()
    try:
        if not path.exists():
            _tell(f"compiling {what}, which takes minutes and happens once (log: {path.with_suffix('.log')})")
            _compile(name, targets, path)
            _tell(f"compiled {path}")
    finally:
        lock.release()
    return path


def _compile(name: str, targets: Sequence[str], path: Path) -> None:
    log = path.with_suffix(".log")
    # The child must find this very package, and ninja in an environment that was never activated.
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")]),
    }
    with tempfile.TemporaryDirectory(dir=path.parents[1]) as folder, log.open("wb") as output:
        command = [
            sys.executable,
            "-m",
            "kernels_py._build.jit",
            name,
            ",".join(targets),
            str(SOURCES),
            folder,
        ]
        status = subprocess.call(command, cwd=folder, env=environ, stdout=output, stderr=subprocess.STDOUT)
        if status == 0:
            os.replace(Path(folder, path.name), path)
            return
    lines = log.read_text(errors="replace").strip().splitlines()
    cause = next(
        (line for line in lines if "error" in line.lower()), lines[-1] if lines else f"status {status}"
    )
    raise RuntimeError(f"compiling {name.lstrip('_')} failed: {cause[:300]} (log: {log})")


def _tell(message: str) -> None:
    print(f"autoawq-kernels: {message}", file=sys.stderr, flush=True)
