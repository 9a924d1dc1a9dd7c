"""What the layouts share: words of nibbles, and the slabs that a matrix is expanded in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES, expect_dtype, expect_same_device, name_of, reject
from kernels_py._formats.quantize import MAX_CODE

# Runs of columns of W, each with its float32 values.
Slabs = Iterator[tuple[slice, Tensor]]


class Packed(NamedTuple):
    """In the order that awq_ext's functions take them."""

    qweight: Tensor
    scales: Tensor
    qzeros: Tensor


def check_devices_and_dtypes(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    word: torch.dtype = torch.int32,
    has_offsets: bool = False,
) -> None:
    expect_same_device("scales", scales, "qweight", qweight)
    expect_same_device("qzeros", qzeros, "qweight", qweight)
    expect_dtype("qweight", qweight, [word])
    expect_dtype("scales", scales, FLOAT_DTYPES)
    expect_dtype("qzeros", qzeros, [scales.dtype if has_offsets else torch.int32])


def check_unpacked(codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
    """All but the shapes, which are each layout's own business."""
    expect_same_device("scales", scales, "codes", codes)
    expect_same_device("zeros", zeros, "codes", codes)
    expect_dtype("scales", scales, FLOAT_DTYPES)
    for name, values in ("codes", codes), ("zeros", zeros):
        if values.is_floating_point() or values.is_complex():
            reject(name, "an integer dtype", name_of(values.dtype))
        if ((values < 0) | (values > MAX_CODE)).any():
            reject(name, f"values from 0 to {MAX_CODE}", f"{int(values.min())} to {int(values.max())}")


def pack_nibbles(values: Tensor, nibbles: Sequence[int] = range(8)) -> Tensor:
    """Packs runs of the last axis into int32 words, value i of each run into nibble `nibbles[i]`."""
    run = len(nibbles)
    words = values.new_zeros((*values.shape[:-1], values.shape[-1] // run), dtype=torch.int32)
    for place, nibble in enumerate(nibbles):
        words |= values[..., place::run].int() << 4 * nibble
    return words


def unpack_nibbles(words: Tensor, axis: int = -1) -> Tensor:
    """Spreads each word along `axis`, which counts from the end, lowest nibble first."""
    shifts = torch.arange(0, 8 * words.element_size(), 4, dtype=words.dtype, device=words.device)
    shifts = shifts.view(-1, *[1] * (-axis - 1))
    return (words.contiguous().unsqueeze(axis) >> shifts).bitwise_and_(MAX_CODE).flatten(axis - 1, axis)


def slab_slices(count: int, weights_in_each: int, device: torch.device, multiple: int = 8) -> Iterator[slice]:
    """Cuts an axis into runs, each a multiple of `multiple`, to bound the memory that expanding takes."""
    # A CPU wants its passes over a slab to stay in cache, and a GPU wants few launches.
    weights = 1 << (20 if device.type == "cpu" else 23)
    step = max(ceil_div(128, multiple), weights // max(1, weights_in_each) // multiple) * multiple
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def words_of(columns: slice, columns_in_a_word: int = 8) -> slice:
    return slice(columns.start // columns_in_a_word, columns.stop // columns_in_a_word)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
