"""Builds, repairs and audits a CUDA wheel for Linux in dist/, without Docker, against this Python's torch."""

import argparse
import os
import shutil

from audit import audit
from common import CUDA, ROOT, python
from provision import install_cuda, variables
from repair import repair

# A shell's own settings would change the wheel, and make ninja compile everything again.
OTHER_TARGETS = ("TORCH_CUDA_ARCH_LIST", "PYPI_BUILD", "ROCM_HOME", "ROCM_VERSION")
OTHER_FLAGS = ("CXXFLAGS", "AWQ_KERNELS_LAYOUTS", "AWQ_KERNELS_ALL_TILES")


def build(toolkit: str) -> None:
    install_cuda(toolkit)
    unrepaired = ROOT / "build" / "unrepaired" / toolkit
    shutil.rmtree(unrepaired, ignore_errors=True)
    kept = {name: value for name, value in os.environ.items() if name not in OTHER_TARGETS + OTHER_FLAGS}
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", str(unrepaired)]
    python("pip", "wheel", *options, ROOT, env=kept | variables(toolkit, ROOT))
    (wheel,) = unrepaired.iterdir()
    audit(toolkit, repair(wheel, ROOT / "dist"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=CUDA)
    build(parser.parse_args().toolkit)
