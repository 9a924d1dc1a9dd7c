"""Tensors that tell their owner when they are written to, because it computes with another form of them."""

import copy
import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class Owner(Protocol):
    def _after_write(self, name: str, tensor: Tensor) -> None: ...


class _Watch(NamedTuple):
    owner: "weakref.ref[Owner]"
    name: str
    whole: Tensor


class Watched(Tensor):
    """Its views and its `.data` are watched too. Copies and pickles are plain tensors."""

    _watch: _Watch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Watched)]
        with torch._C.DisableTorchFunctionSubclass():
            versions = [each._version for each in given]
            if func == Tensor.data.__set__ and isinstance(args[0], Watched):  # type: ignore[attr-defined]
                func = Tensor.copy_  # new memory would not be watched
            result = func(*args, **kwargs or {})
            is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
            for each, version in zip(given, versions, strict=True):
                owner, name, whole = each._watch
                if (is_collective or each._version != version) and (alive := owner()) is not None:
                    alive._after_write(name, whole)
            if isinstance(result, Tensor | tuple | list):
                return tree_map(lambda leaf: _watched_if_shared(leaf, given), result)
        if func in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = result.flags.owndata
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        plain: Tensor = unwatched(self)
        return copy.deepcopy(plain, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unwatched(self))


def watched(tensor: Tensor, owner: Owner, name: str) -> Tensor:
    if isinstance(tensor, Watched) and tensor._watch.owner() is owner:
        return tensor
    with torch.inference_mode(False):  # inference tensors do not count their writes
        whole = tensor.clone() if tensor.is_inference() else unwatched(tensor)
    return _with_watch(whole, _Watch(weakref.ref(owner), name, whole))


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
