"""Loads the compiled extensions, or remembers why it cannot."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch  # noqa: F401  (loads the libtorch that the extensions link to)

from kernels_py._build.flags import OLDEST
from kernels_py._build.manifest import EXTENSIONS


class Extension(NamedTuple):
    name: str
    module: ModuleType | None
    is_built: bool
    problem: str = ""

    def require(self) -> ModuleType:
        if self.module is None:
            raise RuntimeError(f"autoawq-kernels cannot run on a GPU: {self.problem}")
        return self.module


def _is_built(name: str) -> bool:
    return importlib.util.find_spec(f"kernels_py.{name}") is not None


def _why_absent(name: str) -> str:
    oldest = EXTENSIONS[name].oldest_capability
    if oldest > OLDEST and any(map(_is_built, EXTENSIONS)):
        return (
            f"{name.lstrip('_')} needs compute capability {oldest / 10} or later, "
            "and this build is only for older cards"
        )
    return (
        f"{Path(__file__).parent} holds no compiled kernels ({name}). Either it was built without a CUDA "
        "toolkit, or it is a source checkout that hides the installed package"
    )


def _load(name: str) -> Extension:
    full_name = f"kernels_py.{name}"
    if not _is_built(name):
        return Extension(full_name, None, False, _why_absent(name))
    try:
        return Extension(full_name, importlib.import_module(full_name), True)
    except ImportError as error:
        return Extension(full_name, None, True, f"{full_name} failed to load: {error}")


extensions = {name: _load(name) for name in EXTENSIONS}
extension_of_layout = {layout: extensions[name] for name in EXTENSIONS for layout in EXTENSIONS[name].layouts}
