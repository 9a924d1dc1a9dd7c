"""Declares the extensions. The decisions behind them are in kernels_py/_build."""

import copy
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import find_packages, setup
from setuptools.command.build import build

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from kernels_py._build import architectures, cuda, flags, manifest, rocm, torch_builder, version  # noqa: E402
from kernels_py._build.errors import BuildError  # noqa: E402
from kernels_py._build.toolkit import Toolkit  # noqa: E402

SOURCES = ROOT / manifest.FOLDER


def declare_extension(builder: Any, toolkit: Toolkit, name: str, targets: list[str]) -> Any:
    # For ROCm, CUDAExtension would translate the sources, which need no translation, and litter the tree.
    extension = (builder.CppExtension if toolkit.is_rocm else builder.CUDAExtension)(
        f"kernels_py.{name}",
        [f"{manifest.FOLDER}/{source}" for source in manifest.sources(name, for_rocm=toolkit.is_rocm)],
        include_dirs=[str(SOURCES)],
        library_dirs=list(toolkit.library_dirs),
        extra_compile_args=flags.compile_flags(toolkit, targets, manifest.source_digest(SOURCES)),
        extra_link_args=flags.link_flags(),
        py_limited_api=True,
    )
    extension.libraries = flags.libraries(toolkit)
    return extension


def declare_kernels(toolkit: Toolkit) -> tuple[list[Any], type]:
    """The extensions, and the command that builds them."""
    if toolkit.is_rocm:
        targets = architectures.parse_rocm(os.environ.get("PYTORCH_ROCM_ARCH"))
    else:
        targets = architectures.parse_cuda(os.environ.get("TORCH_CUDA_ARCH_LIST"), toolkit.capabilities)
    print(f"autoawq-kernels: compiling {','.join(targets)} with {toolkit}")
    builder: Any = torch_builder.for_toolkit(toolkit)
    extensions = []
    for name, contents in manifest.EXTENSIONS.items():
        if own_targets := architectures.from_capability(targets, contents.oldest_capability):
            extensions.append(declare_extension(builder, toolkit, name, own_targets))
        else:
            print(f"autoawq-kernels: leaving out {name}, which none of these architectures can run")

    class BuildEachApart(builder.BuildExtension):  # type: ignore[misc]
        """Extensions compile the shared sources with their own flags, so they cannot share the objects."""

        def build_extension(self, extension: Any) -> None:
            own = copy.copy(self)
            own.build_temp = str(Path(self.build_temp, extension.name))
            builder.BuildExtension.build_extension(own, extension)

        def run(self) -> None:
            super().run()
            Path(self.build_lib, "kernels_py", manifest.BUILT_FOR).write_text(json.dumps(targets))

    return extensions[::-1], BuildEachApart  # the first has two long compiles, and so makes the best last


class FreshBuild(build):  # type: ignore[misc]
    def run(self) -> None:
        shutil.rmtree(
            ROOT / FOLDERS["build_lib"], ignore_errors=True
        )  # or an earlier build's files get packed
        super().run()


commands: dict[str, type] = {"build": FreshBuild}
extensions: list[Any] = []
try:
    wants_rocm = rocm.is_wanted(os.environ, torch.version.hip is not None)
    toolkit = rocm.find(os.environ) if wants_rocm else cuda.find(os.environ)
    if toolkit:
        extensions, commands["build_ext"] = declare_kernels(toolkit)
    else:
        print("autoawq-kernels: no CUDA toolkit found, so this build has no GPU kernels")
except BuildError as error:
    sys.exit(f"autoawq-kernels: {error}")

# Each toolkit keeps its own objects.
BASE = f"build/{toolkit.tag if toolkit else 'cpu'}"
FOLDERS = {"build_base": BASE, "build_lib": f"{BASE}/lib"}
INSTALLED_SOURCES = f"kernels_py.{manifest.INSTALLED_SOURCES}"

setup(
    version=version.full_version(
        toolkit, os.environ, is_sdist="sdist" in sys.argv or (ROOT / "PKG-INFO").exists()
    ),
    packages=[*find_packages(include=["kernels_py*"]), INSTALLED_SOURCES],
    package_dir={"": "modules", "kernels_py": "kernels_py", INSTALLED_SOURCES: manifest.FOLDER},
    package_data={"kernels_py": ["py.typed"], INSTALLED_SOURCES: ["**/*"]},
    include_package_data=False,
    py_modules=[path.stem for path in (ROOT / "modules").glob("*.py")],
    ext_modules=extensions,
    cmdclass=commands,
    options={
        "build": FOLDERS,
        # Forced, so that ninja decides what is stale: setuptools sees neither headers nor flags.
        # Each extension ends with one long compile, so two are built at a time, unless MAX_JOBS sets a limit.
        "build_ext": {"force": True, "parallel": 1 if "MAX_JOBS" in os.environ else 2},
        "bdist_wheel": {"py_limited_api": "cp310"},
    },
)
