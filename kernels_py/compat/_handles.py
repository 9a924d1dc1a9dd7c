"""The integers that stand for matrices in ExLlama's interfaces.

Clients never free a handle, so the handle itself owns the matrix, and the table for plain ints is weak.
"""

import itertools
import secrets
import weakref
from typing import Any

from kernels_py._base.arguments import reject
from kernels_py._ops.matrices import Matrix

# Never reused, and from a random start, so that an int kept from another process names nothing here.
_numbers = itertools.count((1 << 48) + secrets.randbits(47))


class _Owner:
    """What a handle owns. An int cannot be referred to weakly, so the table refers to this."""

    def __init__(self, family: str, matrix: Matrix | None) -> None:
        self.family, self.matrix = family, matrix


class Handle(int):
    owner: _Owner

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new handle, to a copy of the matrix if the copy is deep or pickled."""
        return _remake, (self.owner.family, self.owner.matrix)


class Handles:
    """The handles of one module."""

    def __init__(self, family_name: str) -> None:
        self._family = family_name
        # Not a WeakValueDictionary, which torch.compile cannot trace.
        self._owners: dict[int, weakref.ref[_Owner]] = {}

    def make(self, matrix: Matrix | None) -> int:
        """Without a matrix, the handle is stale from the start."""
        number = next(_numbers)
        handle = Handle(number)
        handle.owner = _Owner(self._family, matrix)
        self._owners[number] = weakref.ref(handle.owner, lambda _: self._owners.pop(number, None))
        return handle

    def matrix(self, handle: int, name: str = "handle") -> Matrix:
        if isinstance(handle, Handle):
            owner: _Owner | None = handle.owner
        elif isinstance(handle, int):
            reference = self._owners.get(handle)
            owner = None if reference is None else reference()
        else:
            reject(name, "an int", type(handle).__name__)
        if owner is None:
            reject(name, f"a live handle of {self._family}", f"{handle}, which names none")
        if owner.family != self._family:
            reject(name, f"a live handle of {self._family}", f"one of {owner.family}")
        matrix = owner.matrix
        if matrix is None:
            reject(name, f"a live handle of {self._family}", "one that has been freed")
        return matrix

    def clear(self) -> None:
        for reference in self._owners.copy().values():  # other threads may be making or dropping handles
            if (owner := reference()) is not None:
                owner.matrix = None


EXL, EXLV2 = Handles("exl_ext"), Handles("exlv2_ext")


def _remake(family: str, matrix: Matrix | None) -> int:
    return {"exl_ext": EXL, "exlv2_ext": EXLV2}[family].make(matrix)
