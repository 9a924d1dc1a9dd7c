"""Argument checks. awq_ext/bindings/arguments.h words the same messages for CUDA tensors."""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NoReturn

import torch

from kernels_py._base.overlap import overlap, overlaps_itself

FLOAT_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES_AND_FP32 = (*FLOAT_DTYPES, torch.float32)


class Limit(IntEnum):
    """The largest sizes, as powers of two."""

    DEPTH = 20  # the longest sum of products that is tested to keep the promised accuracy
    WIDTH = 24  # for what one block may have to walk through
    ROWS = 30  # keeps every index and its padding within an int; offsets are 64-bit


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reject(name: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{name}: expected {expected}, got {got}")


def expect_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        reject(name, "a tensor", None if value is None else type(value).__name__)


def expect_dtype(name: str, tensor: torch.Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        reject(name, " or ".join(map(name_of, allowed)), name_of(tensor.dtype))


def expect_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        reject(name, f"shape {list(shape)}", list(tensor.shape))


def expect_size(name: str, size: int, limit: Limit) -> None:
    """A symbolic size is left for the call itself to check."""
    if isinstance(size, int) and size > 1 << limit:
        reject(name, f"at most 2^{limit.value}", size)


def expect_matrix_size(k: int, n: int) -> None:
    expect_size("K", k, Limit.DEPTH)
    expect_size("N", n, Limit.WIDTH)


def expect_writable(outputs: Mapping[str, torch.Tensor]) -> None:
    """Two results cannot be written to one place."""
    for name, tensor in outputs.items():
        if overlaps_itself(tensor):
            reject(name, "an output whose elements do not share memory", f"strides {list(tensor.stride())}")
    for (earlier_name, earlier), (name, tensor) in itertools.combinations(outputs.items(), 2):
        if overlap(earlier, tensor):
            reject(name, "memory of its own", f"that of {earlier_name}")


def expect_same_device(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Also refuses None, which the dispatcher lets through."""
    expect_is_tensor(other_name, other)
    expect_is_tensor(name, tensor)
    if tensor.device != other.device:
        reject(name, f"the device of {other_name} ({other.device})", tensor.device)


def expect_tensor(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    expect_dtype(name, tensor, [dtype])
    expect_shape(name, tensor, shape)


def expect_on_device_of(other_name: str, other: torch.Tensor, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        expect_same_device(name, tensor, other_name, other)


def expect_width(x: torch.Tensor, k: int) -> None:
    expect_is_tensor("x", x)
    if x.dim() != 2 or x.shape[1] != k:
        reject("x", f"shape [M, {k}]", list(x.shape))


def expect_scales_for(x: torch.Tensor, name: str, dtype: torch.dtype) -> None:
    """bfloat16 scales need not fit the range of float16."""
    if x.dtype == torch.float16 and dtype != torch.float16:
        reject(name, "float16 when x is float16", name_of(dtype))


def is_absent(tensor: torch.Tensor | None) -> bool:
    """ExLlama's interfaces pass a meta tensor for an argument that is not there."""
    return tensor is None or (isinstance(tensor, torch.Tensor) and tensor.is_meta)


def expect_present(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        expect_is_tensor(name, tensor)
        if is_absent(tensor):
            reject(name, "a tensor with data", "a meta tensor")


def read_indices(name: str, tensor: torch.Tensor, length: int) -> torch.Tensor:
    """A vector of indices from any device as int64 on the CPU. int16 ones are unsigned."""
    expect_present(**{name: tensor})
    expect_dtype(name, tensor, [torch.int16, torch.int32, torch.int64])
    expect_shape(name, tensor, [length])
    indices = tensor.cpu().long()
    return indices & 0xFFFF if tensor.dtype == torch.int16 else indices


def take_or_nan(name: str, table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """table[indices] of a matrix. A missing row raises on the CPU, and is NaN where that needs a sync."""
    rows = indices.clamp(0, len(table) - 1)
    is_outside = rows != indices
    if table.is_cpu and not torch.compiler.is_compiling() and is_outside.any():
        reject(name, f"values from 0 to {len(table) - 1}", int(indices[is_outside][0]))
    return table[rows].masked_fill(is_outside[..., None], torch.nan)


def read_permutation(name: str, tensor: torch.Tensor, length: int) -> torch.Tensor:
    indices = read_indices(name, tensor, length)
    every = torch.arange(length, device="cpu")
    if not torch.equal(indices.sort().values, every):
        missing = every[~torch.isin(every, indices)]
        reject(name, f"a permutation of 0 to {length - 1}", f"indices without {int(missing[0])}")
    return indices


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


def expect_multiple(name: str, value: int, multiple: int) -> None:
    if value <= 0 or value % multiple != 0:
        reject(name, "a positive number" if multiple == 1 else f"a positive multiple of {multiple}", value)
