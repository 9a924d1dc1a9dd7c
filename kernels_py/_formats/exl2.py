"""The EXL2 layout as its op sees it: chunks of 32 stored rows, four of one width to a stage."""

import torch

from kernels_py._base.arguments import (
    Limit,
    expect_dtype,
    expect_same_device,
    expect_shape,
    expect_size,
    reject,
)
from kernels_py._formats.common import Slabs, slab_slices, unpack_nibbles, words_of

WIDTHS = (8, 6, 5, 4, 3, 2)
WIDTHS_IN_WORDS = "2, 3, 4, 5, 6 or 8"
CHUNK_ROWS, STAGE_CHUNKS = 32, 4
STAGE_ROWS = CHUNK_ROWS * STAGE_CHUNKS
MAX_ROWS = 1 << 16  # clients hold the permutation in 16 bits
SCALE_DIVISOR = 256  # between a file's q_scale_max and the one that is multiplied by
SCALE_LIMIT = 0.5  # after the division: a weight is up to 2^15 times this, and must fit float16


def check_weights(q_weight: torch.Tensor, q_scale: torch.Tensor) -> None:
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
    q_weight: torch.Tensor,
    q_scale: torch.Tensor,
    chunks: torch.Tensor,
    sources: torch.Tensor,
    bits: int,
    group_size: int,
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


def tensor_core_order(chunks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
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


def slabs(q_weight: torch.Tensor, q_scale: torch.Tensor, chunks: torch.Tensor) -> Slabs:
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
