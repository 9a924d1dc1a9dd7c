"""Installs a toolkit: CUDA from conda-forge into build/toolchains/, or ROCm from AMD with dnf."""

import argparse
from pathlib import PurePath
from typing import TypeVar

from common import CUDA, ROCM, ROOT, TOOLKITS, WINDOWS, run

AnyPath = TypeVar("AnyPath", bound=PurePath)

# The versions of nvcc, the runtime and cuobjdump, which NVIDIA numbers apart.
PINS = {"cu128": ("12.8.93", "12.8.90", "12.8.90"), "cu130": ("13.0.88", "13.0.96", "13.0.85")}
MANYLINUX_COMPILER = ("gxx_linux-64=13.4.0", "sysroot_linux-64=2.28")
AMD = "https://repo.radeon.com/rocm"


def prefix(toolkit: str, root: AnyPath) -> AnyPath:
    return root / "build" / "toolchains" / toolkit


def cuda_home(toolkit: str, root: AnyPath) -> AnyPath:
    return prefix(toolkit, root) / "Library" if WINDOWS else prefix(toolkit, root)


def variables(toolkit: str, root: PurePath) -> dict[str, str]:
    """What makes setup.py use the toolkit that was installed for the checkout at root."""
    if toolkit in ROCM:
        return {"ROCM_HOME": f"/opt/rocm-{ROCM[toolkit]}", "ROCM_VERSION": ROCM[toolkit]}
    cuda = {"CUDA_HOME": str(cuda_home(toolkit, root)), "CUDA_VERSION": CUDA[toolkit]}
    if WINDOWS:
        return cuda
    return {
        **cuda,
        "CC": str(prefix(toolkit, root) / "bin" / "x86_64-conda-linux-gnu-gcc"),
        "CXX": str(prefix(toolkit, root) / "bin" / "x86_64-conda-linux-gnu-g++"),
        "LDFLAGS": "-static-libstdc++",  # the compiler's own is newer than manylinux_2_28 allows
    }


def install_cuda(toolkit: str) -> None:
    nvcc, runtime, cuobjdump = PINS[toolkit]
    packages = [
        f"cuda-version={CUDA[toolkit]}",
        f"cuda-nvcc-impl={nvcc}",
        f"cuda-cudart-static={runtime}",
        f"cuda-cuobjdump={cuobjdump}",
        *(() if WINDOWS else (*MANYLINUX_COMPILER, "ccache")),
    ]
    folder = prefix(toolkit, ROOT)
    # Installing again would touch the headers, and ninja would compile everything again.
    record = folder / "provisioned.txt"
    if record.is_file() and record.read_text().split() == packages:
        return
    run("micromamba", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *packages)
    record.write_text("\n".join(packages))


def install_rocm(toolkit: str) -> None:
    """For the manylinux_2_28 image, which is AlmaLinux 8. conda-forge has no ROCm 7."""
    repository = [
        f"--repofrompath=rocm,{AMD}/rhel8/{ROCM[toolkit]}/main",
        f"--setopt=rocm.gpgkey={AMD}/rocm.gpg.key",
        "--setopt=rocm.gpgcheck=1",
    ]
    run("dnf", "install", "-y", *repository, "hipcc", "hip-devel", "rocm-llvm", "rocm-device-libs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=TOOLKITS)
    chosen = parser.parse_args().toolkit
    (install_cuda if chosen in CUDA else install_rocm)(chosen)
