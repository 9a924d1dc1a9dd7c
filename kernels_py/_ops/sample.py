"""Chooses each row's next token from its logits, and notes which rows have finished.

`settings` holds the temperature (0 is greedy), top k (0 is all), top p and min p, which apply in that order.
Tokens that tie with the last one kept are kept too. The draw is a function of the row's seed alone.
`stops` is empty, or holds the token that finished rows get (none if negative) and then those that finish one.
"""

import enum

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    FLOAT_DTYPES_AND_FP32,
    Limit,
    expect_dtype,
    expect_on_device_of,
    expect_size,
    expect_tensor,
    reject,
)
from kernels_py._ops.define import define
from kernels_py._runtime.native import extensions


class Status(enum.IntEnum):
    RUNNING = 0
    FINISHED = 1
    HAS_NO_DISTRIBUTION = 2  # its largest logit is not finite


def _check(
    logits: Tensor, settings: Tensor, seeds: Tensor, stops: Tensor, tokens: Tensor, statuses: Tensor
) -> None:
    expect_on_device_of(
        "logits", logits, settings=settings, seeds=seeds, stops=stops, tokens=tokens, statuses=statuses
    )
    expect_dtype("logits", logits, FLOAT_DTYPES_AND_FP32)
    if logits.dim() != 2 or logits.shape[1] == 0:
        reject("logits", "shape [B, V] with V above 0", list(logits.shape))
    rows, vocabulary = logits.shape
    expect_size("B", rows, Limit.WIDTH)
    expect_size("V", vocabulary, Limit.WIDTH)
    expect_tensor("settings", settings, torch.float32, [4])
    expect_tensor("seeds", seeds, torch.int64, [rows])
    expect_tensor("stops", stops, torch.int64, [stops.numel()])
    expect_tensor("tokens", tokens, torch.int64, [rows])
    expect_tensor("statuses", statuses, torch.int64, [rows])
    expect_size("stops", stops.numel(), Limit.WIDTH)


def _fractions(seeds: Tensor) -> Tensor:
    """SplitMix64's output for those places in its sequence, from 0 to 1."""

    def mixed(bits: Tensor, shift: int) -> Tensor:
        return bits.bitwise_xor((bits >> shift) & (2 ** (64 - shift) - 1))

    bits = (seeds + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = mixed(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = mixed(bits, 27) * (0x94D049BB133111EB - 2**64)
    return torch.div((mixed(bits, 31) >> 32 & (2**32 - 1)).double(), 2**32)


def _draw(logits: Tensor, settings: Tensor, seeds: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p = settings.double()
    odds = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).exp()
    ranked = odds.sort(descending=True).values
    last = torch.where(top_k >= 1, top_k.clamp(max=odds.shape[1]).long(), odds.shape[1]) - 1
    ranked = ranked * (ranked >= ranked.gather(1, last.expand(len(odds), 1)))
    sums = ranked.cumsum(1)
    least = ranked.gather(1, (sums < top_p.clamp(max=1) * sums[:, -1:]).sum(1, keepdim=True))
    sums = (odds * (odds >= least.maximum(min_p.clamp(max=1)))).cumsum(1)
    return torch.sum(sums <= _fractions(seeds)[:, None] * sums[:, -1:], 1)


@torch.no_grad()
def _fill(
    _: None, logits: Tensor, settings: Tensor, seeds: Tensor, stops: Tensor, tokens: Tensor, statuses: Tensor
) -> None:
    was_running = statuses == Status.RUNNING
    is_padded = ~was_running & (stops[:1] >= 0).any()
    is_drawn, is_finite = ~is_padded & (settings[0] > 0), logits.amax(1).isfinite()
    chosen = torch.where(is_drawn & is_finite, _draw(logits, settings, seeds), logits.argmax(1))
    after = statuses.masked_fill(was_running & (chosen[:, None] == stops[1:]).any(1), Status.FINISHED)
    after = after.masked_fill(is_drawn & ~is_finite, Status.HAS_NO_DISTRIBUTION)
    tokens.copy_(chosen.where(~is_padded, stops[0]) if len(stops) else chosen)
    statuses.copy_(after)


sample = define(
    "sample(Tensor logits, Tensor settings, Tensor seeds, Tensor stops, Tensor(a!) tokens, "
    "Tensor(b!) statuses) -> ()",
    extensions["_awq_ft_ext"],
    _check,
    _fill,
)
