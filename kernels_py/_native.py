"""Loads the compiled extension, or remembers why it cannot."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch  # noqa: F401  (loads the libtorch that the extension links to)

NAME = "kernels_py._awq_ext"


class Extension(NamedTuple):
    module: ModuleType | None
    is_built: bool
    problem: str = ""

    def require(self) -> ModuleType:
        if self.module is None:
            raise RuntimeError(f"autoawq-kernels cannot run on a GPU: {self.problem}")
        return self.module


def _load() -> Extension:
    if importlib.util.find_spec(NAME) is None:
        problem = (
            f"{Path(__file__).parent} holds no compiled kernels. Either it was built without a CUDA toolkit, "
            "or it is a source checkout that hides the installed package"
        )
        return Extension(None, False, problem)
    try:
        return Extension(importlib.import_module(NAME), True)
    except ImportError as error:
        return Extension(None, True, f"{NAME} failed to load: {error}")


extension = _load()
