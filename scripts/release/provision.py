"""Installs a toolkit and its host compiler from conda-forge into build/toolchains/."""

import argparse

from common import CUDA, run, toolchain

# The versions of nvcc, and of the runtime and cuobjdump, which NVIDIA numbers apart.
PINS = {"cu128": ("12.8.93", "12.8.90", "12.8.90"), "cu130": ("13.0.88", "13.0.96", "13.0.85")}
MANYLINUX_COMPILER = ("gxx_linux-64=13.4.0", "sysroot_linux-64=2.28")


def packages(toolkit: str) -> list[str]:
    nvcc, runtime, cuobjdump = PINS[toolkit]
    return [
        f"cuda-version={CUDA[toolkit]}",
        f"cuda-nvcc-impl={nvcc}",
        f"cuda-cudart-static={runtime}",
        f"cuda-cuobjdump={cuobjdump}",
        *MANYLINUX_COMPILER,
    ]


def provision(toolkit: str) -> None:
    prefix, wanted = toolchain(toolkit), packages(toolkit)
    # Installing again would touch the headers, and ninja would compile everything again.
    record = prefix / "provisioned.txt"
    if record.is_file() and record.read_text().split() == wanted:
        return
    run("micromamba", "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", *wanted)
    record.write_text("\n".join(wanted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=CUDA)
    provision(parser.parse_args().toolkit)
