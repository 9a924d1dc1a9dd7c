"""Codes of any width up to 8, as a little-endian stream of bits along the last axis of int32 words."""

import math

import torch
from torch import Tensor


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    length = math.lcm(bits, 8)
    return length // bits, length // 8


def _regrouped(fields: Tensor, width: int, count: int, new_width: int, new_count: int) -> Tensor:
    """Each run of `count` uint8 fields as `new_count` others."""
    if width == new_width:
        return fields
    runs = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    joined = torch.zeros_like(runs[..., 0], dtype=torch.int32, memory_format=torch.contiguous_format)
    for index in range(count):
        joined |= runs[..., index].int() << width * index
    parts = [(joined >> new_width * index & (1 << new_width) - 1).byte() for index in range(new_count)]
    return torch.stack(parts, -1).flatten(-2)


def from_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """The first so many codes, as uint8."""
    codes, length = _period(bits)
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)  # a file's may be unaligned
    return _regrouped(stream, 8, length, bits, codes)[..., :count]


def to_stream(codes: Tensor, bits: int) -> Tensor:
    """Zeros fill the last word."""
    (count, length), words = _period(bits), -(-codes.shape[-1] * bits // 32)
    stream = _regrouped(codes, bits, count, 8, length)
    padded = torch.nn.functional.pad(stream, (0, 4 * words - stream.shape[-1]))
    return padded.clone(memory_format=torch.contiguous_format).view(torch.int32)
