"""Builds one toolkit's release wheel into dist/, without Docker, against this Python's torch."""

import argparse
import os
import shutil

from common import CUDA, ROOT, cuda_home, python, toolchain
from provision import provision
from repair import repair

# A shell's own settings would change the wheel, and make ninja compile everything again.
IGNORED = (
    "TORCH_CUDA_ARCH_LIST",
    "PYPI_BUILD",
    "ROCM_HOME",
    "ROCM_VERSION",
    "CFLAGS",
    "CXXFLAGS",
    "CPPFLAGS",
)


def environment(toolkit: str) -> dict[str, str]:
    compilers = toolchain(toolkit) / "bin"
    return {
        **{name: value for name, value in os.environ.items() if name not in IGNORED},
        "CUDA_HOME": str(cuda_home(toolkit)),
        "CUDA_VERSION": CUDA[toolkit],
        "CC": str(compilers / "x86_64-conda-linux-gnu-gcc"),
        "CXX": str(compilers / "x86_64-conda-linux-gnu-g++"),
        "LDFLAGS": "-static-libstdc++",  # the compiler's own is newer than manylinux_2_28 allows
    }


def build(toolkit: str) -> None:
    provision(toolkit)
    unrepaired = ROOT / "build" / "unrepaired" / toolkit
    shutil.rmtree(unrepaired, ignore_errors=True)
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", str(unrepaired)]
    python("pip", "wheel", *options, ROOT, env=environment(toolkit))
    (wheel,) = unrepaired.iterdir()
    print(f"Built {repair(wheel, ROOT / 'dist')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=CUDA)
    build(parser.parse_args().toolkit)
