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

from kernels_py import _cards, _on_demand
from kernels_py._build import architectures
from kernels_py._build.manifest import BUILT_FOR, EXTENSIONS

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
    awaits_compile: bool = False

    def require(self) -> ModuleType:
        if self.awaits_compile:
            with _late_load:
                if self.awaits_compile:
                    self._compile()
        if self.module is None:
            raise RuntimeError(f"autoawq-kernels cannot run on a GPU: {self.problem}")
        return self.module

    def load(self, spec: ModuleSpec | None) -> "Extension":
        assert spec
        try:
            self.module, self.problem = importlib.util.module_from_spec(spec), ""
        except ImportError as error:
            self.problem = f"{self.name} failed to load: {error}"
        self.is_built = True
        return self

    def load_file(self, path: Path) -> "Extension":
        return self.load(importlib.util.spec_from_file_location(self.name, path))

    def _compile(self) -> None:
        name = self.name.rpartition(".")[2]
        if not torch.cuda.is_available():
            return
        torch.cuda.init()  # torch then tells which cards this process sees
        if not (cards := cards_for(name, _cards.names())):
            self.problem = _needs_a_newer_card(name)
            return
        try:
            targets = architectures.for_cards(cards)
            self.load_file(_on_demand.find(name, cards) or _on_demand.compile_once(name, targets))
        except (RuntimeError, OSError) as error:
            self.problem = f"nothing that is installed serves this GPU, and {error}"
        for callback in after_late_load:
            callback()
        self.awaits_compile = False  # a failure would take as long again on every call


def cards_for(name: str, cards: Sequence[str]) -> list[str]:
    return architectures.from_capability(cards, EXTENSIONS[name].oldest_capability)


@functools.cache
def installed_architectures() -> list[str] | None:
    """None for a build without kernels, and for an editable one."""
    record = Path(__file__).with_name(BUILT_FOR)
    return json.loads(record.read_bytes()) if record.exists() else None


@functools.cache
def _cards_in_doubt() -> list[str]:
    """Asking the driver takes a moment, which a build for every card can spare its users."""
    is_complete = not torch.version.hip and architectures.serves_all_of_nvidia(
        installed_architectures() or []
    )
    return [] if is_complete or not _on_demand.SOURCES.is_dir() else _cards.names()


def _needs_a_newer_card(name: str) -> str:
    return f"{name.lstrip('_')} needs compute capability {EXTENSIONS[name].oldest_capability / 10} or later"


def _why_absent(name: str, cards: Sequence[str]) -> str:
    installed = installed_architectures()
    if installed and not cards_for(name, installed):
        return f"{_needs_a_newer_card(name)}, and this build is only for older cards"
    if installed and cards:
        return f"this build holds {name.lstrip('_')} for {', '.join(installed)}, not for {', '.join(cards)}"
    return (
        f"{Path(__file__).parent} holds no compiled kernels ({name}). Either it was built without a "
        "toolkit, or it is a source checkout that hides the installed package"
    )


def _choose(name: str) -> Extension:
    extension = Extension(f"kernels_py.{name}", None, False)
    spec, installed = importlib.util.find_spec(extension.name), installed_architectures()
    cards = cards_for(name, _cards_in_doubt())
    served = [installed is None or architectures.serves(cards_for(name, installed), card) for card in cards]
    if spec and all(served):
        return extension.load(spec)
    if cards and (path := _on_demand.find(name, cards)):
        return extension.load_file(path)
    if spec and any(served):  # the other cards raise, and name `awq-kernels compile`
        return extension.load(spec)
    extension.problem = _why_absent(name, cards)
    if _on_demand.SOURCES.is_dir():
        extension.awaits_compile = os.environ.get(SWITCH) != "0"
        by = (
            "the first call on a GPU, or `awq-kernels compile`,"
            if extension.awaits_compile
            else "`awq-kernels compile`"
        )
        extension.problem += f"; {by} builds it for this machine"
    return extension


extensions = {name: _choose(name) for name in EXTENSIONS}
extension_of_layout = {layout: extensions[name] for name in EXTENSIONS for layout in EXTENSIONS[name].layouts}
