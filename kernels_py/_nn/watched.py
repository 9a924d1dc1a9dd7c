"""Tensors that tell their owner when they are written to, because it computes with another form of them."""

import contextlib
import copy
import weakref
from collections import Counter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_REBINDING = (Tensor.data.__set__, Tensor.set_)  # type: ignore[attr-defined]


class Owner(Protocol):
    _revisions: Counter[str]  # how often each tensor has changed

    def _after_write(self, name: str, tensor: Tensor) -> None: ...


class _Watch:
    def __init__(self, owner: Owner, name: str, whole: Tensor, is_a_copy: bool) -> None:
        self.owner, self.name, self.whole = weakref.ref(owner), name, whole
        self._revision = owner._revisions[name] if is_a_copy else None

    def report(self) -> None:
        if (owner := self.owner()) is None:
            return
        if self._revision not in (None, owner._revisions[self.name]):  # it would undo that change
            raise RuntimeError(f"{self.name} has changed since this state dict was taken; write to a new one")
        try:
            owner._after_write(self.name, self.whole)
        finally:
            owner._revisions[self.name] += 1
            if self._revision is not None:
                self._revision = owner._revisions[self.name]


class Watched(Tensor):
    """Its views and its `.data` are watched too. Clones and pickles are plain tensors."""

    _watch: _Watch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Watched)]
        with torch._C.DisableTorchFunctionSubclass():
            versions = [each._version for each in given]
            if func in _REBINDING and isinstance(args[0], Watched):
                func = Tensor.copy_  # new memory would not be watched
            # A view of another dtype that is made in inference mode does not count its writes.
            with torch.inference_mode(False) if func is Tensor.view else contextlib.nullcontext():
                result = func(*args, **kwargs or {})
            is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
            for each, version in zip(given, versions, strict=True):
                if is_collective or each._version != version:
                    each._watch.report()
            if isinstance(result, Tensor | tuple | list):
                return tree_map(lambda leaf: _watched_if_shared(leaf, given), result)
        if func in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = result.flags.owndata
        return result

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        plain: Tensor = unwatched(self)
        return copy.deepcopy(plain, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unwatched(self))


def watched(tensor: Tensor, owner: Owner, name: str, *, is_a_copy: bool = False) -> Tensor:
    if is_watched_by(tensor, owner):
        return tensor
    with torch.inference_mode(False):  # inference tensors do not count their writes
        whole = tensor.clone() if tensor.is_inference() else unwatched(tensor)
    return _with_watch(whole, _Watch(owner, name, whole, is_a_copy))


def is_watched_by(value: Any, owner: Owner) -> bool:
    return isinstance(value, Watched) and value._watch.owner() is owner


def unwatched(value: Any) -> Any:
    if not isinstance(value, Watched):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return value.detach()


def _with_watch(tensor: Tensor, watch: _Watch) -> Watched:
    with torch.inference_mode(False):
        result = Tensor._make_subclass(Watched, tensor)
    result._watch = watch
    return result


def _watched_if_shared(leaf: Any, given: list[Watched]) -> Any:
    for each in given if type(leaf) is Tensor else ():
        if torch._C._is_alias_of(leaf, each):  # type: ignore[attr-defined]
            return _with_watch(leaf, each._watch)
    return leaf
