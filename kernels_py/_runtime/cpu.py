"""Loads and calls the CPU's kernels. A build for Windows and a source checkout have none."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernels_py._build.manifest import CPU_EXTENSION
from kernels_py._runtime import tapes

NAME = f"kernels_py.{CPU_EXTENSION}"
ABSENCE = "this build has no kernels for the CPU, where matmuls take plain PyTorch"
_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # Float in awq_ext/cpu/operands.h

module = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else None
_info = module.build_info() if module else {}
# Those that this CPU can run, the narrowest first. The last is used wherever a matrix is wide enough.
instruction_sets: tuple[str, ...] = _info.get("instruction_sets", ())
# Whether torch's dense matmul has instructions for bfloat16 here, which outrun ours for float32.
multiplies_bfloat16: bool = _info.get("multiplies_bfloat16", False)


def serves(tensor: Tensor) -> bool:
    return module is not None and tensor.is_cpu


def widest() -> int:
    return len(instruction_sets) - 1


def instruction_set_for(layout: str, k: int, n: int, group_size: int) -> str | None:
    """None if no kernel takes such a matrix."""
    return module.instruction_set((layout, widest(), *[0] * 6, k, n, group_size, False)) if module else None


def call(
    name: str, views: Sequence[Tensor | None], others: Sequence[Tensor | None], *arguments: object
) -> bool:
    """Says whether a kernel ran. `arguments` hold the addresses of `others`."""
    described = [
        None if each is None else (each.data_ptr(), _TYPES[each.dtype], *(0, 0, 0, *each.stride())[-4:])
        for each in views
    ]
    kernel = functools.partial(getattr(module, name), described, *arguments)
    if has_run := bool(kernel()):
        tapes.offer(kernel, views, others)
    return has_run


def share_storage(written: Tensor, other: Tensor | None) -> bool:
    """Far quicker than asking whether their elements overlap."""
    if other is None:
        return False
    first, second = written.untyped_storage(), other.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def apart(tensor: Any, *written: Tensor) -> Any:
    """An input or None, copied if writing to the others might change it."""
    for each in written:
        if share_storage(each, tensor):
            return tensor.clone()
    return tensor


def are_apart(tensors: Sequence[Tensor | None], written: int) -> bool:
    """Whether the first so many share no memory with any other."""
    return not any(
        share_storage(tensor, other)
        for place, tensor in enumerate(tensors[:written])
        if tensor is not None
        for other in tensors[place + 1 :]
    )
