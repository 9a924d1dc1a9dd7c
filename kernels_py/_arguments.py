"""Argument checks. awq_ext/bindings/arguments.h words the same messages for CUDA tensors."""

from collections.abc import Sequence
from typing import NoReturn

import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reject(name: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{name}: expected {expected}, got {got}")


def expect_dtype(name: str, tensor: torch.Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        reject(name, " or ".join(map(name_of, allowed)), name_of(tensor.dtype))


def expect_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        reject(name, f"shape {list(shape)}", list(tensor.shape))


def expect_same_device(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Also refuses None, which the dispatcher lets through."""
    for label, value in (other_name, other), (name, tensor):
        if value is None:
            reject(label, "a tensor", None)
    if tensor.device != other.device:
        reject(name, f"the device of {other_name} ({other.device})", tensor.device)


def count_groups(scales: torch.Tensor, k: int, rank: int) -> int:
    """The number of quantization groups that the shape of `scales` implies."""
    groups = scales.shape[-2] if scales.dim() == rank else 0
    if groups == 0 or k % groups != 0:
        expected = f"a row for each of some number of groups that divides K = {k}"
        reject("scales", expected, f"shape {list(scales.shape)}")
    return groups


def resolve_group_size(group_size: int, k: int) -> int:
    """Checkpoints write -1 for one group over all of K."""
    size = k if group_size == -1 else group_size
    if size <= 0 or k % size != 0:
        reject("group_size", f"-1 or a divisor of K = {k}", group_size)
    return size
