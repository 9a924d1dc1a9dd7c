"""The compilers' and the linker's command lines, less their inputs and outputs."""

import os
import platform
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from kernels_py._build.toolkit import Toolkit

# Not /Zc:__cplusplus: cuda.h would then align a type beyond what MSVC can pass by value.
_MSVC = ["/MD", "/EHsc", "/permissive-", "/Zc:preprocessor", "/bigobj", "/utf-8"]
_GCC = ["-fPIC", "-fvisibility=hidden"]


def _cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def host(toolkit: Toolkit | None, sources: Path, torch_folder: Path, own: Sequence[str] = ()) -> list[str]:
    includes = [f"-I{each}" for each in (sources, torch_folder / "include", sysconfig.get_path("include"))]
    # The stable ABIs of torch 2.10 and Python 3.10.
    abi = ["-DTORCH_TARGET_VERSION=0x020a000000000000", "-DPy_LIMITED_API=0x030A0000"]
    shared = [*includes, *abi, "-DNDEBUG", *["-DAWQ_HIP=1"] * bool(toolkit and toolkit.is_rocm)]
    if sys.platform == "win32":
        return ["cl", "/nologo", "/O2", "/std:c++20", *_MSVC, *shared]
    return [
        *_cxx(),
        "-O2",
        "-std=c++20",
        "-Wall",
        *_GCC,
        *shared,
        *own,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def instruction_sets() -> dict[str, list[str]]:
    """The variants of the CPU's kernels for this machine. They are written for GCC and Clang."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return {}
    baseline = ["-O3", "-ffp-contract=fast"]
    avx2 = [*baseline, "-mavx2", "-mfma", "-mf16c"]
    wider = {"avx2": avx2, "avx512": [*avx2, "-mavx512f", "-mavx512bw"]}
    return {"baseline": baseline, **(wider if platform.machine() == "x86_64" else {})}


def device(toolkit: Toolkit, sources: Path, targets: Sequence[str]) -> list[str]:
    shared = ["-O3", "-std=c++17", f"-I{sources}"]
    if toolkit.is_rocm:
        offload = [f"--offload-arch={name}" for name in targets]
        return [str(toolkit.home / "bin" / "hipcc"), *shared, "-DAWQ_HIP=1", "-fno-gpu-rdc", *_GCC, *offload]
    passed_on = [f"-Xcompiler={flag}" for flag in (_MSVC if sys.platform == "win32" else _GCC)]
    chosen = [f"-ccbin={os.environ['CC']}"] if os.environ.get("CC") else []
    gencode = [f"-gencode=arch={name.replace('sm_', 'compute_')},code={name}" for name in targets]
    nvcc = str(toolkit.home / "bin" / "nvcc")
    return [
        nvcc,
        *chosen,
        *shared,
        "--expt-relaxed-constexpr",
        *passed_on,
        "-Xfatbin=-compress-all",
        *gencode,
    ]


def linker() -> list[str]:
    return ["link", "/nologo", "/DLL"] if sys.platform == "win32" else [*_cxx(), "-shared"]


def libraries(toolkit: Toolkit | None, torch_folder: Path) -> list[str]:
    """Neither torch's GPU library nor a shared CUDA runtime, so that one file loads under any torch."""
    folders = [torch_folder / "lib", *(toolkit.library_dirs if toolkit else ())]
    if sys.platform == "win32":
        search = [f"/LIBPATH:{folder}" for folder in (*folders, Path(sys.base_exec_prefix, "libs"))]
        # The static CUDA runtime names the static C library, and torch uses the shared one.
        return [*search, "torch_cpu.lib", "cudart_static.lib", "/NODEFAULTLIB:LIBCMT"]
    runtime = ["amdhip64" if toolkit.is_rocm else "cudart_static", "dl", "rt", "pthread"] if toolkit else []
    own = shlex.split(os.environ.get("LDFLAGS", ""))
    return [
        *(f"-L{each}" for each in folders),
        *(f"-l{name}" for name in ("torch_cpu", *runtime)),
        "-Wl,--exclude-libs,ALL",
        "-s",
        *own,
    ]
