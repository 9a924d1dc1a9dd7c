"""Turns a Linux wheel into a manylinux one."""

import argparse
import tempfile
from pathlib import Path

from common import FROM_TORCH, MANYLINUX, existing_file, python, run


def repair(wheel: Path, folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        python("wheel", "unpack", "--dest", work, wheel)
        (contents,) = work.iterdir()
        # Compilers and Pythons add their own folders, which auditwheel leaves when it grafts nothing.
        run("patchelf", "--remove-rpath", *sorted(contents.rglob("*.so")))
        python("wheel", "pack", "--dest-dir", work, contents)
        excluded = [f"--exclude={pattern}" for pattern in FROM_TORCH]
        options = ["--plat", MANYLINUX, "--only-plat", *excluded, "--wheel-dir", str(folder)]
        python("auditwheel", "repair", *options, *work.glob("*.whl"))
    return folder / wheel.name.replace("linux_x86_64", MANYLINUX)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=existing_file)
    parser.add_argument("folder", type=Path, help="where the repaired wheel goes")
    arguments = parser.parse_args()
    repair(arguments.wheel, arguments.folder)
