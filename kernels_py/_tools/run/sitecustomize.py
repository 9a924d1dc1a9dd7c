"""What every Python under `awq-kernels run` starts with: patch_transformers(), put off until its first use.

Patching during transformers' import would be circular for a module that is itself importing transformers.
This file also meets Pythons that are older than ours or lack the package, so it imports little.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_CLASS_METHODS = {
    "transformers.configuration_utils": ("PreTrainedConfig", "get_config_dict"),
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained"),
}
_warned: set[str] = set()


class _Watcher:
    """A finder that leaves the finding to the others, and adds a step to two modules' import."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _CLASS_METHODS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None:
            loader: Any = _Loader(spec.loader)
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._original
        self._original.exec_module(module)
        _patch_on_first_use(module)


def _patch_on_first_use(module: ModuleType) -> None:
    import functools
    import importlib.util

    class_name, name = _CLASS_METHODS[module.__name__]
    if importlib.util.find_spec("kernels_py") is None:
        return _warn("autoawq-kernels is not installed for it")
    if tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) < (5, 17):
        return _warn("its transformers is older than 5.17")
    owner = getattr(module, class_name)
    original = vars(owner)[name].__func__

    @functools.wraps(original)
    def patched(cls: type, *args: Any, **kwargs: Any) -> Any:
        try:
            from kernels_py._hf.load.patch import WRAPPERS, register_methods
        except Exception as error:
            raise RuntimeError(f"awq-kernels run could not patch transformers: {error!r}") from error
        register_methods()
        return WRAPPERS[owner, name](functools.partial(original, cls), *args, **kwargs)

    setattr(owner, name, classmethod(patched))


def _warn(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        print(f"awq-kernels run: {sys.executable} runs unpatched, because {reason}", file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    for _name in _CLASS_METHODS.keys() & sys.modules.keys():  # a .pth file has imported them
        _patch_on_first_use(sys.modules[_name])
    _run_the_hidden_sitecustomize()
