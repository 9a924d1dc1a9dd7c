"""Declares the extensions. The decisions behind them are in kernels_py/_build."""

import copy
import os
import sys
from pathlib import Path
from typing import Any

from setuptools import find_packages, setup

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from kernels_py._build import flags, manifest, toolkit, version  # noqa: E402


def cuda_extensions(cuda: toolkit.Toolkit) -> dict[str, Any]:
    from torch.utils import cpp_extension

    # A CPU-only torch leaves this unset. The runtime is linked statically, so torch's own may differ.
    cpp_extension.CUDA_HOME = str(cuda.home)
    cpp_extension._check_cuda_version = lambda *_: None
    targets = flags.parse_targets(os.environ.get("TORCH_CUDA_ARCH_LIST"), cuda.capabilities)
    print(f"autoawq-kernels: compiling {flags.describe(targets)} with CUDA {cuda.version}")
    extensions = []
    for name, contents in manifest.EXTENSIONS.items():
        own_targets = [target for target in targets if target.capability >= contents.oldest_capability]
        if not own_targets:
            print(f"autoawq-kernels: leaving out {name}, which none of these architectures can run")
            continue
        extension = cpp_extension.CUDAExtension(
            f"kernels_py.{name}",
            [f"{manifest.FOLDER}/{source}" for source in manifest.sources(name)],
            include_dirs=[str(ROOT / manifest.FOLDER)],
            library_dirs=list(cuda.library_dirs),
            extra_compile_args=flags.compile_flags(own_targets, cuda.version, manifest.source_digest(ROOT)),
            extra_link_args=list(flags.LINK_FLAGS),
            py_limited_api=True,
        )
        extension.libraries = list(flags.LIBRARIES)
        extensions.append(extension)

    class BuildEachApart(cpp_extension.BuildExtension):
        """Extensions compile the shared sources with their own flags, so they cannot share the objects."""

        build_temp: str

        def build_extension(self, extension: Any) -> None:
            own = copy.copy(self)
            own.build_temp = str(Path(self.build_temp, extension.name))
            cpp_extension.BuildExtension.build_extension(own, extension)

    # Forced, so that ninja decides what is stale: setuptools sees neither headers nor flags.
    # Each extension ends with one long compile, so two are built at a time, unless MAX_JOBS sets a limit.
    build_ext = {"force": True, "parallel": 1 if "MAX_JOBS" in os.environ else 2}
    return {
        "ext_modules": extensions[::-1],  # the first has two long compiles, and so makes the best last
        "cmdclass": {"build_ext": BuildEachApart},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": build_ext},
    }


try:
    cuda = toolkit.find(os.environ)
    native = cuda_extensions(cuda) if cuda else {}
except toolkit.BuildError as error:
    sys.exit(f"autoawq-kernels: {error}")
if not cuda:
    print("autoawq-kernels: no CUDA toolkit found, so this build has no GPU kernels and runs on the CPU only")

setup(
    version=version.full_version(
        cuda, os.environ, is_sdist="sdist" in sys.argv or (ROOT / "PKG-INFO").exists()
    ),
    packages=find_packages(include=["kernels_py*"]),
    package_dir={"": "modules", "kernels_py": "kernels_py"},
    package_data={"kernels_py": ["py.typed"]},
    py_modules=[path.stem for path in (ROOT / "modules").glob("*.py")],
    **native,
)
