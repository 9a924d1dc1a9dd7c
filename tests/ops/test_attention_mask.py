"""The mask of the decode op, which transformers' attention function passes."""

import pytest
import torch

from attention_cases import ROUNDOFF, each_float, fp8_codes, fp8_values
from kernels_py._ops.attention import decode_attention
from support import refused


def masks(length):
    at = torch.arange(length)
    runs = [
        (0, length),
        (0, 1),
        (length - 1, length),
        (3, length - 5),
        (length // 2 + 1, length // 2 + 19),
        (0, 0),
    ]
    rows = [(start <= at) & (at < stop) for start, stop in runs]
    return torch.stack([*rows, torch.rand(length) < 0.5, (at == 1) | (at == length - 2), rows[3] & (at != 7)])


@each_float
@pytest.mark.parametrize("is_fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize(("size", "length"), [(64, 45), (128, 1301), (256, 300), (24, 700)])
def test_only_masked_in_positions_count(device, dtype, is_fp8, size, length):
    mask = masks(length)
    q, (keys, values) = (
        torch.randn(len(mask), 6, size).to(dtype),
        torch.randn(2, len(mask), 2, length, size).to(dtype),
    )
    exact = [
        (fp8_values(fp8_codes(t)) if is_fp8 else t.double()).repeat_interleave(3, 1) for t in (keys, values)
    ]
    scores = (q.double()[:, :, None] @ exact[0].mT / size**0.5).masked_fill(~mask[:, None, None], -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0)
    is_outside = (mask.cumsum(1) == 0) | (mask.flip(1).cumsum(1).flip(1) == 0)
    cache = [t.masked_fill(is_outside[:, None, :, None], torch.nan) for t in (keys, values)]
    cache = [(fp8_codes(t) if is_fp8 else t).to(device) for t in cache]
    strided = mask.to(device).T.contiguous().T
    got = decode_attention(q.to(device), *cache, None, None, None, strided).cpu()
    # The weights and the result are each rounded once, and float32's own sums add a little.
    bound = (2 * ROUNDOFF[dtype] + 1e-5) * (weights @ exact[1].abs())[:, :, 0] + 1e-6
    assert ((got - (weights @ exact[1])[:, :, 0]).abs() <= bound).all()


def test_a_mask_and_lengths_both_apply(device):
    q, cache = torch.randn(2, 2, 16, device=device).half(), torch.randn(2, 2, 1, 40, 16, device=device).half()
    mask, lengths = (
        torch.arange(40, device=device).expand(2, -1) >= 9,
        torch.tensor([10, 4], device=device).int(),
    )
    got = decode_attention(q, *cache, lengths, None, None, mask)
    assert torch.equal(got, torch.stack([cache[1, 0, :, 9].expand(2, -1), torch.zeros_like(q[1])]))


def test_bad_masks(device):
    q, cache = torch.zeros(2, 2, 16, device=device), torch.zeros(2, 2, 1, 40, 16, device=device)
    with refused("mask: expected bool, got float32"):
        decode_attention(q, *cache, None, None, None, q.new_ones(2, 40))
    with refused("mask: expected shape [2, 40], got [2, 39]"):
        decode_attention(q, *cache, None, None, None, q.new_ones(2, 39).bool())
