"""Copies CUDA 13.0 wheels without their local suffix, which PyPI refuses. Nothing is compiled again."""

import argparse
import sys
import tempfile
from pathlib import Path

from common import existing_file, python

SUFFIX = "+cu130"


def strip_suffix(wheel: Path, folder: Path) -> None:
    if f"{SUFFIX}-" not in wheel.name:
        sys.exit(f"PyPI gets only {SUFFIX} wheels, and {wheel.name} is not one")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        python("wheel", "unpack", "--dest", work, wheel)
        (contents,) = Path(work).iterdir()
        python("wheel", "pack", "--local-version", "", "--dest-dir", folder, contents)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=existing_file, nargs="+")
    parser.add_argument("folder", type=Path, help="where the copies go")
    arguments = parser.parse_args()
    for wheel in arguments.wheels:
        strip_suffix(wheel, arguments.folder)
