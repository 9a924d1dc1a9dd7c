"""Declares the extensions. The decisions behind them are in kernels_py/_build."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from setuptools import Extension, find_packages, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from kernels_py._build import architectures, cuda, manifest, rocm, version  # noqa: E402
from kernels_py._build.compiling import Build  # noqa: E402
from kernels_py._build.errors import BuildError  # noqa: E402
from kernels_py._build.toolkit import Toolkit  # noqa: E402


def declare_kernels(toolkit: Toolkit) -> tuple[list[Extension], type]:
    """The extensions, and the command that builds them."""
    if toolkit.is_rocm:
        targets = architectures.parse_rocm(os.environ.get("PYTORCH_ROCM_ARCH"))
    else:
        targets = architectures.parse_cuda(os.environ.get("TORCH_CUDA_ARCH_LIST"), toolkit.capabilities)
    layouts = manifest.parse_layouts(os.environ.get("AWQ_KERNELS_LAYOUTS"))
    has_all_tiles = os.environ.get("AWQ_KERNELS_ALL_TILES") == "1"
    print(f"autoawq-kernels: compiling {','.join(targets)} with {toolkit}")
    targets_of = {}
    for name, contents in manifest.EXTENSIONS.items():
        if own_targets := architectures.from_capability(targets, contents.oldest_capability):
            targets_of[name] = own_targets
        else:
            print(f"autoawq-kernels: leaving out {name}, which none of these architectures can run")

    class BuildTogether(build_ext):  # type: ignore[misc]
        def run(self) -> None:
            kernels = Build(
                toolkit, ROOT / manifest.FOLDER, ROOT / BASE / "+".join(targets).replace(":", "_")
            )
            files = {name: kernels.add(name, own, layouts, has_all_tiles) for name, own in targets_of.items()}
            try:
                kernels.run(os.environ)
            except BuildError as error:
                sys.exit(f"autoawq-kernels: {error}")
            for name, file in files.items():
                path = Path(self.get_ext_fullpath(f"kernels_py.{name}"))
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, path)
            path.with_name(manifest.BUILT_FOR).write_text(json.dumps(targets))

    return [Extension(f"kernels_py.{name}", [], py_limited_api=True) for name in targets_of], BuildTogether


class FreshBuild(build):  # type: ignore[misc]
    def run(self) -> None:
        shutil.rmtree(
            ROOT / FOLDERS["build_lib"], ignore_errors=True
        )  # or an earlier build's files get packed
        super().run()


commands: dict[str, type] = {"build": FreshBuild}
extensions: list[Extension] = []
try:
    wants_rocm = rocm.is_wanted(os.environ, torch.version.hip is not None)
    toolkit = rocm.find(os.environ) if wants_rocm else cuda.find(os.environ)
    if toolkit:
        extensions, commands["build_ext"] = declare_kernels(toolkit)
    else:
        print("autoawq-kernels: no CUDA toolkit found, so this build has no GPU kernels")
except BuildError as error:
    sys.exit(f"autoawq-kernels: {error}")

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
    options={"build": FOLDERS, "bdist_wheel": {"py_limited_api": "cp310"}},
)
