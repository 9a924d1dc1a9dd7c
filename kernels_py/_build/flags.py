"""The compilers' and the linker's flags."""

import os
import shlex
import sys
from collections.abc import Sequence

from kernels_py._build.toolkit import Toolkit


def compile_flags(toolkit: Toolkit, architectures: Sequence[str], source_digest: str) -> dict[str, list[str]]:
    """By torch's names for the host compiler and the device compiler."""
    digest = f"-DAWQ_SOURCE_DIGEST={source_digest}"
    definitions = [
        "-DTORCH_TARGET_VERSION=0x020a000000000000",  # the stable ABI of torch 2.10
        f"-DAWQ_TOOLKIT={toolkit.version}",
        f"-DAWQ_ARCHITECTURES={','.join(architectures)}",
        digest,
    ]
    if sys.platform == "win32":
        # The sources need MSVC's conforming modes. Not /Zc:__cplusplus: cuda.h would then align a type beyond
        # what MSVC can pass by value.
        shared = ["/permissive-", "/Zc:preprocessor", "/bigobj", "/utf-8"]
        host = ["/O2", *shared, *definitions]
    else:
        shared = ["-fvisibility=hidden"]
        host = ["-O2", "-g0", *shared, *definitions]
    if toolkit.is_rocm:
        # torch does not tell ninja which headers hipcc reads, so the digest stands in for them.
        offload = [f"--offload-arch={name}" for name in architectures]
        return {
            "cxx": [*host, "-DAWQ_HIP=1"],
            "nvcc": ["-O3", "-std=c++17", "-DAWQ_HIP=1", *shared, *offload, digest],
        }
    passed_on = [f"-Xcompiler={flag}" for flag in shared]
    gencode = [f"-gencode=arch={name.replace('sm_', 'compute_')},code={name}" for name in architectures]
    return {"cxx": host, "nvcc": ["-O3", "-std=c++17", *passed_on, "-Xfatbin=-compress-all", *gencode]}


def libraries(toolkit: Toolkit) -> list[str]:
    """Neither torch's GPU library nor a shared CUDA runtime, so that one file loads under any torch."""
    if sys.platform == "win32":
        return ["torch_cpu", "cudart_static"]
    return ["torch_cpu", "amdhip64" if toolkit.is_rocm else "cudart_static", "dl", "rt", "pthread"]


def link_flags() -> list[str]:
    # On Windows, the static CUDA runtime names the static C library, and torch uses the shared one.
    return ["/NODEFAULTLIB:LIBCMT"] if sys.platform == "win32" else ["-Wl,--exclude-libs,ALL", "-s"]


def whole_link_line(toolkit: Toolkit, folders: Sequence[str]) -> list[str]:
    """For torch's JIT loader, which quotes its flags only on Windows."""
    if sys.platform == "win32":
        python = os.path.join(sys.base_exec_prefix, "libs")
        search = [f"/LIBPATH:{folder}" for folder in (*folders, python)]
        return [*search, *(f"{name}.lib" for name in libraries(toolkit)), *link_flags()]
    search = [shlex.quote(f"-L{folder}") for folder in folders]
    return [*search, *(f"-l{name}" for name in libraries(toolkit)), *link_flags()]
