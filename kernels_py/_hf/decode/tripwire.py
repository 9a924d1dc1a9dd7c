"""Notices that a streamer or a criterion looks at the caller's cache, which lags behind the lane."""

import threading
from collections.abc import Callable, Iterator
from typing import Any


class Tripwire:
    """Stands for the cache's list of layers, until it is used or removed."""

    _layers: list[Any]

    def __init__(self, cache: Any, before_use: Callable[[], None]) -> None:
        self._cache, self._layers, self._before_use = cache, cache.layers, before_use
        self._thread = threading.get_ident()
        cache.layers = self

    def remove(self) -> None:
        if self._cache.layers is self:
            self._cache.layers = self._layers

    def _used(self) -> list[Any]:
        if self._cache.layers is self and threading.get_ident() == self._thread:
            self.remove()
            self._before_use()
        return self._layers

    def __len__(self) -> int:
        return len(self._used())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._used())

    def __getitem__(self, index: Any) -> Any:
        return self._used()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._used(),)
