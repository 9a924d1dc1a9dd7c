"""Where each bit of each code lies in the tiled layouts. awq_ext/decode/tiled_codes.cuh reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._formats.common import ceil_div

STAGE = 128  # rows


class Field(NamedTuple):
    """Some bits of both codes of a pair. The second code's lie 16 places on, modulo 32."""

    pair: int
    word: int
    place: int
    width: int
    lowest: int = 0  # of the code's bits


FIELDS: dict[int, Sequence[Field]] = {  # by width, for as many words as it takes to repeat
    8: [Field(pair, 0, 8 * pair, 8) for pair in range(2)],
    2: [Field(pair, 0, 2 * pair, 2) for pair in range(8)],
    3: [
        *(Field(pair, pair // 5, pair % 5 * 3, 3) for pair in range(15)),
        *(Field(15, bit, 15, 1, bit) for bit in range(3)),
    ],
    4: [
        *(Field(pair, 0, 6 + 3 * pair, 3) for pair in range(3)),
        *(Field(pair, 0, 15 + 3 * pair, 1, 3) for pair in range(3)),
        *(Field(3, 0, 0, 2), Field(3, 0, 3, 2, 2)),
    ],
}
# The FP4 code that each stored number of a word's fourth pair stands for. One multiplication gives it.
_FOURTH_CODES = (0, 1, 2, 3, 10, 11, 12, 13, 4, 5, 6, 7, 14, 15, 8, 9)
# Rows are (stage, step, lower, lane, half) and columns (octet, quad, fragment).
_PLAIN, _BY_LANE = (8, 2, 4, 2, 2, 4), (0, 5, 6, 3, 1, 7, 2, 4)


def _period(bits: int) -> tuple[int, int]:
    pairs = 1 + max(field.pair for field in FIELDS[bits])
    return pairs, pairs * bits // 16


def _recode_fourth_pairs(runs: Tensor, table: Sequence[int]) -> None:
    runs[:, 3] = runs.new_tensor(table)[runs[:, 3].int()]


def tile(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [K, N] to int32 [stages, N / 8, 32 * bits]."""
    (k, n), (pairs, words) = codes.shape, _period(bits)
    stages, octets = ceil_div(k, STAGE), n // 8
    padded = torch.nn.functional.pad(codes, (0, 0, 0, -k % STAGE))
    by_lane = padded.reshape(stages, *_PLAIN[:4], octets, *_PLAIN[4:]).permute(_BY_LANE)
    runs = by_lane.reshape(stages * octets * 8 * 64 // pairs, pairs, 2)
    if bits == 4:
        _recode_fourth_pairs(runs, [_FOURTH_CODES.index(code) for code in range(16)])
    packed = codes.new_zeros(len(runs), words, dtype=torch.int32)
    for pair, word, place, width, lowest in FIELDS[bits]:
        for half in 0, 1:
            part = (runs[:, pair, half] >> lowest).bitwise_and_((1 << width) - 1)
            packed[:, word] |= part.int().bitwise_left_shift_((place + 16 * half) % 32)
    return packed.view(stages, octets, 8, bits, 4).transpose(2, 3).reshape(stages, octets, 32 * bits)


def untile(qweight: Tensor, bits: int) -> Tensor:
    """The inverse, with the rows that pad K."""
    (stages, octets, _), (pairs, words) = qweight.shape, _period(bits)
    by_lane = qweight.reshape(stages, octets, bits, 8, 4).transpose(2, 3)
    packed = by_lane.reshape(stages * octets * 32 * bits // words, words)
    runs = qweight.new_zeros(len(packed), pairs, 2, dtype=torch.uint8)
    for pair, word, place, width, lowest in FIELDS[bits]:
        for half in 0, 1:
            part = (packed[:, word] >> (place + 16 * half) % 32).bitwise_and_((1 << width) - 1)
            runs[:, pair, half] |= part.byte() << lowest
    if bits == 4:
        _recode_fourth_pairs(runs, _FOURTH_CODES)
    plain = runs.view(stages, octets, 2, 4, 8, 4, 2, 2).permute([_BY_LANE.index(axis) for axis in range(8)])
    return plain.reshape(STAGE * stages, 8 * octets)
