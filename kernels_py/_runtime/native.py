"""Loads each extension: the installed one, or one compiled on demand. Or remembers why it cannot."""

import functools
import importlib.util
import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch  # loads the libtorch that the extensions link to

from kernels_py._base import folders
from kernels_py._build import architectures
from kernels_py._build.manifest import BUILT_FOR, EXTENSIONS, LAYOUTS
from kernels_py._runtime import devices, on_demand

SWITCH = "AWQ_KERNELS_COMPILE"

# Called when an extension loads after this module, so that it gets the settings that the others have.
after_late_load: list[Callable[[], None]] = []
_late_load = threading.Lock()


@dataclass(eq=False)
class Extension:
    name: str
    module: ModuleType | None
    is_built: bool
    problem: str = ""
    is_pending: bool = False  # until the first call on a GPU, which may start CUDA and compile

    def require(self) -> ModuleType:
        if self.is_pending:
            self.settle(may_compile=is_compiling_allowed())
        if self.module is None:
            raise RuntimeError(f"autoawq-kernels cannot run on a GPU: {self.problem}")
        return self.module

    def load(self, spec: ModuleSpec | None) -> "Extension":
        assert spec
        try:
            self.module, self.problem = importlib.util.module_from_spec(spec), ""
        except ImportError as error:
            self.problem = f"{self.name} failed to load: {error}"
            if (path := Path(spec.origin or "")).is_relative_to(folders.cache()):
                self.problem += f". Delete {path} to have it compiled again"
        self.is_built = True
        return self

    def settle(self, may_compile: bool) -> None:
        """Chooses again, now for the very GPUs that this process sees."""
        name = self.name.rpartition(".")[2]
        with _late_load:
            if not self.is_pending or not (may_compile or on_demand.holds(name)):
                return
            if not torch.cuda.is_available():
                return
            torch.cuda.init()
            if not (gpus := gpus_for(name, devices.names())):
                self.problem = _needs_a_newer_gpu(name)
                return
            spec = _binary_for_all(name, gpus) or _installed_for_some(name, gpus)
            if not spec and not may_compile:
                return
            try:
                targets = architectures.for_gpus(gpus)
                self.load(spec or _spec_of(name, on_demand.compile_once(name, targets)))
            except (RuntimeError, OSError) as error:
                self.problem = f"nothing that is installed serves this GPU, and {error}"
            for callback in after_late_load:
                callback()
            self.is_pending = False  # a failure would take as long again on every call


def is_compiling_allowed() -> bool:
    return os.environ.get(SWITCH) != "0"


def gpus_for(name: str, gpus: Sequence[str]) -> list[str]:
    return architectures.from_capability(gpus, EXTENSIONS[name].oldest_capability)


@functools.cache
def installed_architectures() -> list[str] | None:
    """None for a build without kernels, and for an editable one."""
    record = folders.PACKAGE / BUILT_FOR
    return json.loads(record.read_bytes()) if record.exists() else None


def _may_lack_code() -> bool:
    installed = installed_architectures() or []
    is_complete = not torch.version.hip and architectures.serves_all_of_nvidia(installed)
    return not is_complete and on_demand.SOURCES.is_dir()


@functools.cache
def _gpus_in_doubt() -> list[str]:
    """Asking the driver takes a moment, which a build for every GPU can spare its users."""
    return devices.names() if _may_lack_code() else []


def _spec_of(name: str, path: Path) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(f"kernels_py.{name}", path)


def _installed_for_some(name: str, gpus: Sequence[str]) -> ModuleSpec | None:
    """On any other GPU it raises, and names `awq-kernels compile`."""
    installed = installed_architectures()
    if installed and gpus and not any(architectures.serves(gpus_for(name, installed), c) for c in gpus):
        return None
    return importlib.util.find_spec(f"kernels_py.{name}")


def _binary_for_all(name: str, gpus: Sequence[str]) -> ModuleSpec | None:
    if not gpus:
        return None
    installed = [_installed_for_some(name, [gpu]) for gpu in gpus]
    if all(installed):
        return installed[0]
    return _spec_of(name, path) if (path := on_demand.find(name, gpus)) else None


def _needs_a_newer_gpu(name: str) -> str:
    return f"{name.lstrip('_')} needs compute capability {EXTENSIONS[name].oldest_capability / 10} or later"


def _why_absent(name: str, gpus: Sequence[str]) -> str:
    installed = installed_architectures()
    if installed and not gpus_for(name, installed):
        return f"{_needs_a_newer_gpu(name)}, and this build is only for older GPUs"
    if installed:
        others = f", not for {', '.join(gpus)}" if gpus else " only"
        return f"this build holds {name.lstrip('_')} for {', '.join(installed)}{others}"
    return (
        f"{folders.PACKAGE} holds no compiled kernels ({name}). Either it was built without a GPU "
        "or a toolkit, or it is a source checkout that hides the installed package"
    )


def _choose(name: str) -> Extension:
    extension = Extension(f"kernels_py.{name}", None, False)
    gpus = gpus_for(name, _gpus_in_doubt())
    if spec := _binary_for_all(name, gpus):
        return extension.load(spec)
    # The driver may have named no GPUs, or hidden ones, and so a guess could pass a cached binary over.
    has_a_choice = _may_lack_code() and on_demand.holds(name)
    if not has_a_choice and (spec := _installed_for_some(name, gpus)):
        return extension.load(spec)
    extension.problem = _why_absent(name, gpus)
    if on_demand.SOURCES.is_dir():
        extension.is_pending = True
        by = "`awq-kernels compile`"
        if is_compiling_allowed():
            by = f"the first call on a GPU, or {by},"
        extension.problem += f"; {by} builds it for this machine"
    return extension


extensions = {name: _choose(name) for name in EXTENSIONS}
extension_of_layout = {name: extensions[row.extension] for name, row in LAYOUTS.items()}
