"""Compiles one extension with torch's JIT loader, into an empty folder.

It runs as a process of its own: it reconfigures torch, and the loader also loads what it has built.
"""

import os
import sys
from pathlib import Path

import torch

from kernels_py._build import architectures, cuda, flags, manifest, rocm, torch_builder
from kernels_py._build.errors import BuildError


def main(name: str, targets: list[str], sources: Path, folder: Path) -> None:
    toolkit = rocm.find(os.environ) if architectures.are_amd(targets) else cuda.find(os.environ)
    if toolkit is None:
        raise BuildError(cuda.NONE_FOUND)
    builder = torch_builder.for_toolkit(toolkit)
    # It would add torch's GPU libraries and a shared CUDA runtime, which tie the file to one torch.
    vars(builder)["_prepare_ldflags"] = lambda own, *_, **__: own
    if toolkit.is_rocm:
        from torch.utils.hipify import hipify_python

        os.environ["PYTORCH_ROCM_ARCH"] = ";".join(targets)  # or the loader adds targets of its own
        vars(hipify_python)["hipify"] = lambda **_: {}  # the sources need no translation
    compile_flags = flags.compile_flags(toolkit, targets, manifest.source_digest(sources))
    folders = [str(Path(torch.__file__).parent / "lib"), *toolkit.library_dirs]
    builder.load(
        name,
        [str(sources / source) for source in manifest.sources(name, for_rocm=toolkit.is_rocm)],
        extra_cflags=[*compile_flags["cxx"], "-DPy_LIMITED_API=0x030A0000"],
        extra_cuda_cflags=compile_flags["nvcc"],
        extra_ldflags=flags.whole_link_line(toolkit, folders),
        extra_include_paths=[str(sources)],
        build_directory=str(folder),
        verbose=True,
        is_python_module=False,
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2].split(","), Path(sys.argv[3]), Path(sys.argv[4]))
    except (RuntimeError, ImportError) as error:
        sys.exit(str(error))
