"""Notices any change to a model that a graph, or a copy of its modules, would miss."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig, PreTrainedModel

from kernels_py._nn.storage import Storage
from kernels_py._nn.watched import unwatched

_FORWARD_STATE = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_IDLE_STATE = vars(nn.Module()).keys() - {*_FORWARD_STATE, "training"}  # such as hooks for loading
_DEEPEST = 4  # of containers within an attribute

Volatile = Mapping[nn.Module, frozenset[str]]


class _ModelAttributes:
    """A live view without those that `generate` itself sets."""

    def __init__(self, model: nn.Module, volatile: frozenset[str]) -> None:
        self._held, self._ignored = vars(model), volatile | {"generation_config"}

    def __iter__(self) -> Iterator[Any]:
        for name, value in list(self._held.items()):
            if name in _FORWARD_STATE or not (name.startswith("_") or name in self._ignored):
                yield value


class Snapshot:
    """Holds live views of every container in the model, and what each held."""

    def __init__(self, model: nn.Module, volatile: Volatile) -> None:
        self._views: list[Iterable[Any]] = []
        self._meaning: list[Any] = []
        self._visited: set[int] = set()
        modules = list(model.modules())
        for module in modules:
            held = vars(module)
            is_a_model = isinstance(module, PreTrainedModel)
            view = (
                _ModelAttributes(module, volatile.get(module, frozenset())) if is_a_model else held.values()
            )
            self._visited.update(id(held[name]) for name in _IDLE_STATE if name in held)
            self._add_view(view, 0)
        self._add(torch_module._global_forward_hooks, 0)
        self._add(torch_module._global_forward_pre_hooks, 0)
        for namespace in namespaces_of(modules):
            self._views.append(namespace.values())
            self._meaning += [value for value in namespace.values() if isinstance(value, FunctionType)]
        self._held = list(itertools.chain.from_iterable(self._views))
        parameters = [t for each in modules for t in each._parameters.values() if t is not None]
        buffers = [unwatched(t) for each in modules for t in _settled_buffers(each)]
        self._tensors = [*parameters, *buffers]
        self._aliases = [t.detach() for t in self._tensors]  # a replay under way must find their memory
        self._versioned = [t for t in self._tensors if not t.is_inference()]
        self._numbers = self._read_numbers()
        # A graph follows writes to parameters. A layer may have derived tables from a buffer.
        self._meaning += [
            *map(Tensor.data_ptr, self._tensors),
            *(t._version for t in buffers if not t.is_inference()),
        ]

    def is_current(self) -> bool:
        """Quick, and false after any write at all."""
        live = itertools.chain(*self._views, [self])
        try:
            are_same = all(map(operator.is_, live, itertools.chain(self._held, [self])))
        except RuntimeError:  # another thread is changing a dict
            return False
        return are_same and self._read_numbers() == self._numbers

    def means_the_same_as(self, other: "Snapshot") -> bool:
        """As after an adapter is switched off and on again, or trained."""

        def are_equal(a: Any, b: Any) -> bool:
            return a is b or (type(a) is type(b) and isinstance(a, str | int | float) and a == b)

        return len(self._meaning) == len(other._meaning) and all(
            map(are_equal, self._meaning, other._meaning)
        )

    def _read_numbers(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(operator.attrgetter("_version"), self._versioned)]

    def _add_view(self, view: Iterable[Any], depth: int) -> None:
        self._views.append(view)
        for value in list(view):
            self._add(value, depth)

    def _add(self, value: Any, depth: int) -> None:
        if id(value) in self._visited:
            return
        contents = vars(value) if isinstance(value, PreTrainedConfig | Storage) else value
        if depth == _DEEPEST or not isinstance(contents, dict | list | set):
            self._meaning.append(value)
            return
        self._visited.add(id(value))
        self._meaning.append(len(contents))
        self._add_view(contents.values() if isinstance(contents, dict) else contents, depth + 1)


def _settled_buffers(module: nn.Module) -> list[Tensor]:
    is_rewritten = vars(module).get("rope_type") == "longrope"  # by every forward pass
    return [
        t
        for name, t in module._buffers.items()
        if t is not None and not (is_rewritten and name == "inv_freq")
    ]


def namespaces_of(modules: Iterable[nn.Module]) -> list[Mapping[str, Any]]:
    """Where a patch would go: their classes, and the files that define transformers' models."""
    kinds = dict.fromkeys(base for kind in dict.fromkeys(map(type, modules)) for base in kind.__mro__[:-1])
    files = dict.fromkeys(
        kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")
    )
    return [*map(vars, kinds), *(vars(sys.modules[name]) for name in files)]
