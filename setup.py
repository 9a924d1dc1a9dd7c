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

from kernels_py._build import architectures, cuda, flags, manifest, rocm, version  # noqa: E402
from kernels_py._build.compiling import Build  # noqa: E402
from kernels_py._build.errors import BuildError  # noqa: E402
from kernels_py._build.toolkit import Toolkit  # noqa: E402
from kernels_py._runtime import devices  # noqa: E402


def choose_targets() -> tuple[Toolkit | None, list[str]]:
    if rocm.is_wanted(os.environ, torch.version.hip is not None):
        return rocm.find(os.environ), architectures.parse_rocm(os.environ.get("PYTORCH_ROCM_ARCH"))
    text = architectures.cuda_list(os.environ)
    gpus = architectures.from_capability(devices.names(), architectures.OLDEST)
    if text == "native" and not gpus:
        print("autoawq-kernels: torch sees no GPU to compile for; TORCH_CUDA_ARCH_LIST can name some")
    elif toolkit := cuda.find(os.environ):
        return toolkit, architectures.choose_cuda(text, gpus, toolkit.capabilities)
    else:
        print("autoawq-kernels: no CUDA toolkit found, so this build has no GPU kernels")
    return None, []


def targets_by_extension() -> dict[str, list[str]]:
    """Of those for a GPU."""
    print(f"autoawq-kernels: compiling {','.join(targets)} with {toolkit}")
    found = {}
    for name, contents in manifest.EXTENSIONS.items():
        if own_targets := architectures.from_capability(targets, contents.oldest_capability):
            found[name] = own_targets
        else:
            print(f"autoawq-kernels: leaving out {name}, which none of these architectures can run")
    return found


class BuildTogether(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        kernels = Build(toolkit, ROOT / manifest.FOLDER, ROOT / BASE / "+".join(targets).replace(":", "_"))
        has_all_tiles = os.environ.get("AWQ_KERNELS_ALL_TILES") == "1"
        files = {name: kernels.add(name, own, layouts, has_all_tiles) for name, own in targets_of.items()}
        files |= {name: kernels.add_cpu() for name in for_the_cpu}
        try:
            kernels.run(os.environ)
        except BuildError as error:
            sys.exit(f"autoawq-kernels: {error}")
        for name, file in files.items():
            path = Path(self.get_ext_fullpath(f"kernels_py.{name}"))
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, path)
        if targets:
            path.with_name(manifest.BUILT_FOR).write_text(json.dumps(targets))


class FreshBuild(build):  # type: ignore[misc]
    def run(self) -> None:
        shutil.rmtree(
            ROOT / FOLDERS["build_lib"], ignore_errors=True
        )  # or an earlier build's files get packed
        super().run()


try:
    toolkit, targets = choose_targets()
    layouts = manifest.parse_layouts(os.environ.get("AWQ_KERNELS_LAYOUTS"))
except BuildError as error:
    sys.exit(f"autoawq-kernels: {error}")
targets_of = targets_by_extension() if toolkit else {}
for_the_cpu = [manifest.CPU_EXTENSION] if flags.instruction_sets() else []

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
    ext_modules=[
        Extension(f"kernels_py.{name}", [], py_limited_api=True) for name in (*targets_of, *for_the_cpu)
    ],
    cmdclass={"build": FreshBuild, "build_ext": BuildTogether},
    options={"build": FOLDERS, "bdist_wheel": {"py_limited_api": "cp310"}},
)
