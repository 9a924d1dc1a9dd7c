"""Checks that a wheel holds what a release promises, and prints what it measured."""

import argparse
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from common import (
    BINARIES,
    CUDA,
    EXTENSIONS,
    FROM_TORCH,
    MANYLINUX,
    ROOT,
    TOOLKITS,
    WINDOWS,
    execute,
    existing_file,
    version,
)
from provision import cuda_home, install_cuda

# The promise is written out here, not imported from the build, so that a change to the build fails it.
HOPPER = "sm_90" if WINDOWS else "sm_90a"
FROM_AMPERE = ("sm_80", "sm_86", "sm_89", HOPPER, "sm_100", "sm_120", "compute_120")
CUDA_CODE = {name: FROM_AMPERE if name == "_awq_v2_ext" else ("sm_75", *FROM_AMPERE) for name in EXTENSIONS}
ROCM_CODE = dict.fromkeys(EXTENSIONS, ("gfx90a", "gfx942", "gfx1100"))
NEWEST_GLIBC = (2, 28)
MOST_MEGABYTES = 40


class Finding(NamedTuple):
    subject: str
    measured: str
    wanted: str
    passed: bool


def output(*command: str | Path) -> str:
    result = execute(*command, capture=True)
    if result.returncode:
        sys.exit(f"{command[0]} could not read {command[-1]}:\n{result.stderr}")
    return result.stdout


def listed(names: Collection[str]) -> str:
    return " ".join(sorted(names, key=lambda name: (len(name.rstrip("a")), name))) or "none"


def exactly(subject: str, measured: Collection[str], wanted: Collection[str]) -> Finding:
    return Finding(subject, listed(measured), listed(wanted), set(measured) == set(wanted))


def cuda_code(toolkit: str, binary: Path) -> set[str]:
    listing = output(cuda_home(toolkit, ROOT) / "bin" / "cuobjdump", "--list-elf", "--list-ptx", binary)
    files = re.findall(r"\.sm_(\w+)\.(cubin|ptx)$", listing, re.MULTILINE)
    return {f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in files}


def rocm_code(binary: Path) -> set[str]:
    # The names of the offload bundles. A bare gfx name could be the build's own description of itself.
    names = re.findall(rb"hip(?:v4)?-amdgcn-amd-amdhsa--(gfx[0-9a-f]+)", binary.read_bytes())
    return {name.decode() for name in names}


def check_file(toolkit: str, wheel: Path) -> Iterator[Finding]:
    platform = "win_amd64" if WINDOWS else MANYLINUX
    yield exactly("name", [wheel.name], [f"autoawq_kernels-{version()}+{toolkit}-cp310-abi3-{platform}.whl"])
    megabytes = wheel.stat().st_size / 1e6
    yield Finding("size", f"{megabytes:.1f} MB", f"under {MOST_MEGABYTES} MB", megabytes < MOST_MEGABYTES)


def check_binaries(toolkit: str, contents: Path) -> Iterator[Finding]:
    paths = [path for path in contents.rglob("*") if {".so", ".pyd", ".dll"} & set(path.suffixes)]
    binaries = {path.name.partition(".")[0]: path for path in paths}
    yield exactly("binaries", binaries, BINARIES)
    for name, promised in (CUDA_CODE if toolkit in CUDA else ROCM_CODE).items():
        if binary := binaries.get(name):
            code = cuda_code(toolkit, binary) if toolkit in CUDA else rocm_code(binary)
            yield exactly(name, code, promised)
    if not WINDOWS:
        rpaths = {rpath for path in paths for rpath in output("patchelf", "--print-rpath", path).split()}
        yield exactly("RPATH", rpaths, ())


def check_manylinux(wheel: Path) -> Iterator[Finding]:
    # With no folders to search, it cannot follow an installed HIP runtime and report that one's needs.
    report = json.loads(output(sys.executable, "-m", "auditwheel", "show", "--json", "--ldpaths=", wheel))
    tag = report["sym_tag"]  # overall_tag counts torch's libraries against the wheel
    glibc = re.fullmatch(r"manylinux_(\d+)_(\d+)_x86_64", tag)
    fits = glibc is not None and (int(glibc[1]), int(glibc[2])) <= NEWEST_GLIBC
    yield Finding("auditwheel's tag", tag, f"{MANYLINUX} or older", fits)
    needed = report["external_libs"]
    only_torch = all(any(fnmatch(name, pattern) for pattern in FROM_TORCH) for name in needed)
    yield Finding("libraries outside manylinux", listed(needed), "only those that torch loads", only_torch)


def check_abi3(wheel: Path) -> Finding:
    result = execute(sys.executable, "-m", "abi3audit", "--strict", "--verbose", wheel, capture=True)
    measured = (result.stdout + result.stderr).strip() if result.returncode else "no violations"
    return Finding("abi3audit --strict", measured, "no violations", not result.returncode)


def audit(toolkit: str, wheel: Path) -> None:
    if toolkit in CUDA:
        install_cuda(toolkit)  # for cuobjdump
    with tempfile.TemporaryDirectory() as contents, zipfile.ZipFile(wheel) as archive:
        archive.extractall(contents)
        findings = [
            *check_file(toolkit, wheel),
            *check_binaries(toolkit, Path(contents)),
            *(() if WINDOWS else check_manylinux(wheel)),
            check_abi3(wheel),
        ]
    for subject, measured, wanted, passed in findings:
        print(f"ok    {subject}: {measured}" if passed else f"FAIL  {subject}: {measured}; wanted {wanted}")
    if failed := [finding.subject for finding in findings if not finding.passed]:
        sys.exit(f"{wheel.name} fails its audit: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=TOOLKITS)
    parser.add_argument("wheel", type=existing_file)
    arguments = parser.parse_args()
    audit(arguments.toolkit, arguments.wheel)
