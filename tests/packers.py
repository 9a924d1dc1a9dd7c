"""Packers written from the formats' index formulas, so that they share no mistake with kernels_py."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad


class AwqTensors(NamedTuple):
    qweight: torch.Tensor
    scales: torch.Tensor
    qzeros: torch.Tensor


class GptqTensors(NamedTuple):
    qweight: torch.Tensor
    qzeros: torch.Tensor
    scales: torch.Tensor


class Exl2Tensors(NamedTuple):
    """As make_q_matrix takes them: q_scale_max is already divided."""

    q_weight: torch.Tensor
    q_perm: torch.Tensor
    q_invperm: torch.Tensor
    q_scale: torch.Tensor
    q_scale_max: torch.Tensor
    q_groups: torch.Tensor


def words(values, nibbles=(0, 1, 2, 3, 4, 5, 6, 7)):
    """Value i of every eight along the last axis goes to nibble `nibbles[i]` of one word."""
    shifts = 4 * torch.tensor(nibbles, device=values.device)
    return (values.unflatten(-1, (-1, 8)) << shifts).sum(-1).int().contiguous()


def padded_groups(k, group_size):
    """The length of the GEMV layouts' group axis."""
    multiple = 8 * {32: 4, 64: 2}.get(group_size, 1)
    return -(-k // group_size // multiple) * multiple


def _pad_groups(values, k, group_size):
    return pad(values, (0, 0, 0, padded_groups(k, group_size) - len(values)))


def gemm(codes, scales, zeros):
    nibbles = (0, 4, 1, 5, 2, 6, 3, 7)
    return AwqTensors(words(codes, nibbles), scales, words(zeros, nibbles))


def gemv(codes, scales, zeros):
    k = len(codes)
    scales, zeros = (_pad_groups(values, k, k // len(scales)).T for values in (scales, zeros))
    return AwqTensors(words(codes.T), scales.contiguous(), words(zeros))


def gemv_fast(codes, scales, offsets):
    rows, columns = codes.shape
    k, n = torch.arange(rows, device=codes.device)[:, None], torch.arange(columns, device=codes.device)
    word = 64 * (k // 64) + 16 * (n % 4) + 8 * (k % 64 // 32) + 2 * (k % 8 // 2) + k % 2
    qweight = codes.new_zeros(columns // 4 * rows)
    qweight.index_add_(0, (n // 4 * rows + word).flatten(), (codes << 4 * (k % 32 // 8)).flatten())
    padded = (_pad_groups(values, rows, rows // len(scales)) for values in (scales, offsets))
    return AwqTensors(qweight.short().view(-1, rows), *padded)


def gptq(codes, scales, zeros):
    return GptqTensors(words(codes.T).T.contiguous(), words((zeros - 1) % 16), scales)


def exl2(codes, groups, scale_codes, scale_max, perm):
    """`codes` are in stored order, and `groups` is a (bits, rows) pair for each."""
    bits, rows = torch.tensor(groups).T
    lengths = bits * rows // 32
    q_groups = torch.stack([bits, lengths.cumsum(0) - lengths], 1).flatten().short().to(codes.device)
    widths = bits.repeat_interleave(rows).to(codes.device)
    position = widths.cumsum(0) - widths
    shifted = codes << (position % 32)[:, None]
    stream = codes.new_zeros(int(lengths.sum()) + 1, codes.shape[1])
    stream.index_add_(0, position // 32, shifted % 2**32).index_add_(0, position // 32 + 1, shifted >> 32)
    return Exl2Tensors(
        stream[:-1].int(), perm.short(), perm.argsort().short(), words(scale_codes), scale_max, q_groups
    )


def exl2_group_map(groups, device):
    pairs = [(group, rows - row) for group, (_, rows) in enumerate(groups) for row in range(rows)]
    return torch.tensor(pairs, device=device).flatten().short()
