"""The integers that stand for matrices in ExLlama's interfaces.

Clients never free a handle, so the handle itself owns the matrix, and the table for plain ints is weak.
"""

import itertools
import secrets
import threading
import weakref
from typing import Any

from kernels_py._arguments import reject
from kernels_py._matrices import Matrix

# Never reused, and from a random start, so that an int kept from another process names nothing here.
_numbers = itertools.count((1 << 48) + secrets.randbits(47))


class _Slot:
    """What a handle owns. An int cannot be referred to weakly, so the table refers to this."""

    def __init__(self, family: str, matrix: Matrix | None) -> None:
        self.family, self.matrix = family, matrix


class Handle(int):
    slot: _Slot

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new handle, to a copy of the matrix if the copy is deep or pickled."""
        return _remake, (self.slot.family, self.slot.matrix)


class Handles:
    """The handles of one module."""

    def __init__(self, family_name: str) -> None:
        self._family = family_name
        self._slots: weakref.WeakValueDictionary[int, _Slot] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def make(self, matrix: Matrix | None) -> int:
        """Without a matrix, the handle is stale from the start."""
        handle = Handle(next(_numbers))
        handle.slot = _Slot(self._family, matrix)
        with self._lock:
            self._slots[int(handle)] = handle.slot
        return handle

    def matrix(self, handle: int) -> Matrix:
        # Reading the slot and not the number lets torch.compile share a graph between layers.
        if isinstance(handle, Handle):
            slot: _Slot | None = handle.slot
        elif isinstance(handle, int):
            slot = self._slots.get(handle)
        else:
            reject("handle", "an int", type(handle).__name__)
        if slot is None:
            reject("handle", f"a live handle of {self._family}", f"{handle}, which names none")
        if slot.family != self._family:
            reject("handle", f"a live handle of {self._family}", f"one of {slot.family}")
        matrix = slot.matrix
        if matrix is None:
            reject("handle", f"a live handle of {self._family}", "one that has been freed")
        return matrix

    def clear(self) -> None:
        with self._lock:
            for slot in self._slots.values():
                slot.matrix = None
            self._slots.clear()


EXL, EXLV2 = Handles("exl_ext"), Handles("exlv2_ext")


def _remake(family: str, matrix: Matrix | None) -> int:
    return {"exl_ext": EXL, "exlv2_ext": EXLV2}[family].make(matrix)
