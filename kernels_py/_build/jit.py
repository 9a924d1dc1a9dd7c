"""Compiles one extension into an empty folder, as a process of its own, whose output is the log."""

import os
import sys
from pathlib import Path

from kernels_py._build import architectures, cuda, rocm
from kernels_py._build.compiling import Build
from kernels_py._build.errors import BuildError


def main(name: str, targets: list[str], sources: Path, folder: Path) -> None:
    toolkit = rocm.find(os.environ) if architectures.are_amd(targets) else cuda.find(os.environ)
    if toolkit is None:
        raise BuildError(cuda.NONE_FOUND)
    build = Build(toolkit, sources, folder)
    build.add(name, targets)
    build.run(os.environ)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2].split(","), Path(sys.argv[3]), Path(sys.argv[4]))
    except BuildError as error:
        sys.exit(str(error))
