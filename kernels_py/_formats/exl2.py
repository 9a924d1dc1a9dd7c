"""The EXL2 layout, and rounding to it. Its op sees chunks of 32 stored rows, four of one width to a stage."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    Limit,
    expect_dtype,
    expect_multiple,
    expect_same_device,
    expect_shape,
    expect_size,
    read_permutation,
    reject,
)
from kernels_py._formats.common import Slabs, ceil_div, pack_nibbles, slab_slices, unpack_nibbles, words_of
from kernels_py._formats.layout import Bits, Device, GroupSize, Layout, Tensors
from kernels_py._formats.quantize import MAX_CODE, expect_dense_matrix, round_up

WIDTHS = (8, 6, 5, 4, 3, 2)
WIDTHS_IN_WORDS = "2, 3, 4, 5, 6 or 8"
CHUNK_ROWS, STAGE_CHUNKS = 32, 4
STAGE_ROWS = CHUNK_ROWS * STAGE_CHUNKS
COLUMN_MULTIPLE = 32  # any other N is padded
MAX_ROWS = 1 << 16  # clients hold the permutation in 16 bits
SCALE_DIVISOR = 256  # between a file's q_scale_max and the one that is multiplied by
SCALE_LIMIT = 0.5  # after the division: a weight is up to 2^15 times this, and must fit float16


class Exl2(Layout):
    widths, codes, n_multiple, own_op = WIDTHS, "q_weight", COLUMN_MULTIPLE, "exl2_gemm"
    column_axes = MappingProxyType({"q_weight": (1, 1), "q_scale": (1, 8)})

    def check_layer(self, k: int, n: int, group_size: GroupSize) -> None:
        expect_multiple("in_features", k, 1)
        expect_multiple("out_features", n, 1)
        if k > MAX_ROWS:
            reject("in_features", f"at most {MAX_ROWS}", k)

    def blank(self, k: int, n: int, group_size: GroupSize, device: Device) -> Tensors:
        """One group of the narrowest width, which no checkpoint is smaller than."""
        self.check_layer(k, n, group_size)
        return {
            "q_weight": torch.zeros(ceil_div(2 * k, 32), padded_columns(n), dtype=torch.int32, device=device),
            "q_invperm": torch.arange(k, dtype=torch.int32, device=device),
            "q_scale": torch.zeros(1, padded_columns(n) // 8, dtype=torch.int32, device=device),
            "q_scale_max": torch.zeros(1, dtype=torch.float16, device=device),
            "q_groups": torch.tensor([2, 0], dtype=torch.int16, device=device),
        }

    def round(self, weight: Tensor, group_size: GroupSize, bits: Bits) -> Tensors:
        return pack_exl2(weight, 4 if bits is None else bits, group_size=group_size)._asdict()

    def can_join(self, parts: Sequence[Tensors]) -> bool:
        """Each matrix has its own widths and largest scales."""
        return False


def check_weights(q_weight: Tensor, q_scale: Tensor) -> None:
    expect_same_device("q_scale", q_scale, "q_weight", q_weight)
    expect_dtype("q_weight", q_weight, [torch.int32])
    expect_dtype("q_scale", q_scale, [torch.int32])
    if q_weight.dim() != 2 or q_weight.shape[0] == 0 or q_weight.shape[1] % 8 != 0:
        reject("q_weight", "shape [R, N] with R > 0 and N a multiple of 8", list(q_weight.shape))
    if q_scale.dim() != 2 or q_scale.shape[0] == 0 or 8 * q_scale.shape[1] != q_weight.shape[1]:
        reject("q_scale", f"shape [groups, {q_weight.shape[1] // 8}]", list(q_scale.shape))
    expect_size("R", q_weight.shape[0], Limit.DEPTH)
    expect_size("groups", q_scale.shape[0], Limit.DEPTH)
    expect_size("N", q_weight.shape[1], Limit.WIDTH)


def check(
    q_weight: Tensor, q_scale: Tensor, chunks: Tensor, sources: Tensor, bits: int, group_size: int
) -> None:
    check_weights(q_weight, q_scale)
    for name, table in ("chunks", chunks), ("sources", sources):
        expect_same_device(name, table, "q_weight", q_weight)
        expect_dtype(name, table, [torch.int32])
    if chunks.dim() != 2 or chunks.shape[0] == 0 or chunks.shape[0] % STAGE_CHUNKS or chunks.shape[1] != 4:
        reject("chunks", "shape [C, 4] with C a positive multiple of 4", list(chunks.shape))
    expect_size("K", CHUNK_ROWS * chunks.shape[0], Limit.DEPTH)
    expect_shape("sources", sources, [CHUNK_ROWS * chunks.shape[0]])
    if bits not in WIDTHS:
        reject("bits", WIDTHS_IN_WORDS, bits)
    if group_size not in (CHUNK_ROWS, STAGE_ROWS):
        reject("group_size", "32 or 128", group_size)


def tensor_core_order(chunks: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the matrix's 32 * C positions, the chunk that it comes from and its code's number there.

    A thread decodes one chunk into 16 pairs. The two codes of a pair lie about 16 bits apart, so that one
    mask takes both; the few codes left over pair with their neighbours.
    """
    position = torch.arange(CHUNK_ROWS * chunks.shape[0], device=chunks.device)
    chunk = position // STAGE_ROWS * STAGE_CHUNKS + position // 2 % STAGE_CHUNKS
    pair, half = position % STAGE_ROWS // 8, position % 2
    bits = chunks[chunk, 2].long()
    apart = torch.where(bits == 6, 3, 16 // bits)
    spread = 2 * apart * (pair // apart) + pair % apart + apart * half
    return chunk, torch.where(pair < 16 // apart * apart, spread, 2 * pair + half)


def slabs(q_weight: Tensor, q_scale: Tensor, chunks: Tensor) -> Slabs:
    """The rows come in the tensor cores' order, padding included."""
    chunk, code = tensor_core_order(chunks)
    first_word, group, bits = chunks[chunk, :3].long().unbind(1)
    scale_max = chunks[chunk, 3].view(torch.float32)[:, None]
    word, shift = first_word + code * bits // 32, (code * bits % 32)[:, None]
    low, high = (index.clamp(max=q_weight.shape[0] - 1) for index in (word, word + 1))
    middle = (2 ** (bits - 1))[:, None]
    for columns in slab_slices(q_weight.shape[1], 2 * len(chunk), q_weight.device):
        words = q_weight[:, columns].long() & 0xFFFFFFFF
        codes = ((words[low] | words[high] << 32) >> shift) & (2 * middle - 1)
        factors = (unpack_nibbles(q_scale[:, words_of(columns)]) + 1).square().float()
        yield columns, (codes - middle).float().mul_(factors[group] * scale_max)


class PackedExl2(NamedTuple):
    """As a checkpoint holds them: q_invperm is int32, and q_scale_max has not been divided by 256."""

    q_weight: Tensor
    q_invperm: Tensor
    q_scale: Tensor
    q_scale_max: Tensor
    q_groups: Tensor


class _Group(NamedTuple):
    bits: int
    rows: Tensor  # of the dense matrix


@torch.no_grad()
def pack_exl2(
    weight: Tensor,
    bits: int | Sequence[int],
    *,
    group_size: int | Mapping[int, int] = 128,
    order: Tensor | None = None,
) -> PackedExl2:
    """Rounds `weight` [K, N], the transpose of an nn.Linear's, to nearest, with no calibration.

    Returns (q_weight, q_invperm, q_scale, q_scale_max, q_groups), as a checkpoint holds them. K is a multiple
    of 32 up to 65536, and N is padded to a multiple of 32. No weight moves by more than half its scale, and 0
    stays 0.

    - `bits` is a width for each group in turn, or one for all: 2, 3, 4, 5, 6 or 8. Any order works, and the
      widest groups are stored first. The last group may be short if it has the narrowest width.
    - `group_size` is a multiple of 32, or one for each width, as in {8: 32, 4: 128}.
    - `order` is a permutation of the rows. Groups are cut from weight[order], and the matrix still stands for
      `weight`.
    """
    expect_dense_matrix(weight)
    k, n = weight.shape
    if k % CHUNK_ROWS != 0 or k > MAX_ROWS or n == 0:
        expected = f"shape [K, N] with N > 0 and K a multiple of 32, up to {MAX_ROWS}"
        reject("weight", expected, list(weight.shape))
    rows = torch.arange(k) if order is None else read_permutation("order", order, k)
    groups = _cut(rows.to(weight.device), bits, group_size)
    groups.sort(key=lambda group: -group.bits)  # other readers rely on this; q_invperm undoes it

    runs = [
        _pack_run(weight[torch.stack([group.rows for group in alike])], width)
        for (width, _), alike in itertools.groupby(groups, lambda group: (group.bits, len(group.rows)))
    ]
    q_weight, q_scale, q_scale_max = (torch.cat(parts) for parts in zip(*runs, strict=True))
    starts = itertools.accumulate((len(group.rows) * group.bits // 32 for group in groups[:-1]), initial=0)
    table = [(group.bits, start) for group, start in zip(groups, starts, strict=True)]
    q_groups = torch.tensor(table, dtype=torch.int16, device=weight.device).flatten()
    q_invperm = torch.cat([group.rows for group in groups]).argsort().int()
    return PackedExl2(q_weight, q_invperm, q_scale, q_scale_max, q_groups)


def padded_columns(n: int) -> int:
    return ceil_div(n, COLUMN_MULTIPLE) * COLUMN_MULTIPLE


def _cut(rows: Tensor, bits: int | Sequence[int], group_size: int | Mapping[int, int]) -> list[_Group]:
    k = len(rows)
    widths = [bits] * ceil_div(k, _size_of(bits, group_size)) if isinstance(bits, int) else list(bits)
    sizes = [_size_of(width, group_size) for width in widths]
    if not sum(sizes[:-1]) < k <= sum(sizes):
        reject("bits", f"a width for each group of K = {k}", f"{len(widths)}, for {sum(sizes)} rows")
    if k < sum(sizes) and widths[-1] != min(widths):
        reject("bits", f"the narrowest width, {min(widths)}, for a short last group", widths[-1])
    sizes[-1] -= sum(sizes) - k
    return [_Group(*group) for group in zip(widths, rows.split(sizes), strict=True)]


def _size_of(width: int, group_size: int | Mapping[int, int]) -> int:
    if not isinstance(width, int) or width not in WIDTHS:
        reject("bits", f"widths of {WIDTHS_IN_WORDS}", repr(width))
    size = group_size.get(width) if isinstance(group_size, Mapping) else group_size
    if not isinstance(size, int) or size <= 0 or size % CHUNK_ROWS != 0:
        reject("group_size", f"a positive multiple of 32 for {width} bits", size)
    return size


def _pack_run(groups: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """q_weight, q_scale and q_scale_max for groups [count, rows, N] of one width."""
    n, middle = groups.shape[2], 1 << (bits - 1)
    groups = torch.nn.functional.pad(groups.float(), (0, padded_columns(n) - n))
    # The levels run from -middle to middle - 1, and each serves half a step beyond itself.
    needed = torch.maximum(groups.amax(1) / (middle - 0.5), groups.amin(1) / -(middle + 0.5)).abs()
    if not needed.isfinite().all():
        reject("weight", "finite values", "NaN or infinity")

    # Rounded after the division, so that a loader's own division in float16 is exact.
    unit = round_up(needed.amax(1) / SCALE_DIVISOR, torch.float16)
    if not (unit < SCALE_LIMIT).all():
        reject("weight", f"values that {bits} bits reach with a scale below 128", float(groups.abs().max()))
    step = torch.where(unit == 0, 1.0, unit.float())[:, None]
    factors = torch.arange(1, MAX_CODE + 2, dtype=torch.float32, device=groups.device).square()
    nibbles = torch.bucketize(needed / step, factors).clamp_(max=MAX_CODE)
    nibbles[:, n:] = MAX_CODE
    codes = (groups / (factors[nibbles] * step)[:, None]).round_().add_(middle).clamp_(0, 2 * middle - 1)
    return pack_stream(codes.flatten(0, 1), bits), pack_nibbles(nibbles), unit * SCALE_DIVISOR


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Each column becomes a little-endian stream of bits, in which 32 codes fill `bits` words."""
    chunks = codes.unflatten(0, (-1, CHUNK_ROWS))
    words = codes.new_zeros((len(chunks), bits, codes.shape[1]), dtype=torch.int32)
    for row in range(CHUNK_ROWS):
        code, (word, shift) = chunks[:, row].int(), divmod(row * bits, 32)
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)
