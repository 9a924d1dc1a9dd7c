"""ExLlama's repetition penalties, on CPU tensors."""

import math

import torch

from kernels_py._base.arguments import expect_dtype, reject
from kernels_py.compat._in_place import writes


def _expect_on_cpu(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if not isinstance(tensor, torch.Tensor):
        reject(name, "a tensor", tensor)
    if not tensor.is_cpu:
        reject(name, "a CPU tensor", f"one on {tensor.device}")
    expect_dtype(name, tensor, [dtype])


def _expect_sequence(sequence: torch.Tensor) -> None:
    _expect_on_cpu("sequence", sequence, torch.int64)
    if sequence.dim() != 2 or sequence.shape[0] == 0:
        reject("sequence", "shape [B, S] with B > 0", list(sequence.shape))


def _penalties_by_age(length: int, penalty_max: float, sustain: int, decay: int) -> torch.Tensor:
    """One for each age that counts, starting with the newest token's."""
    if not 0 < penalty_max < math.inf:
        reject("penalty_max", "a positive finite number", penalty_max)
    if sustain < -1:
        reject("sustain", "-1 or more", sustain)
    if decay < 0:
        reject("decay", "0 or more", decay)
    hold = length if sustain == -1 else sustain
    ages = torch.arange(min(length, hold + decay), dtype=torch.float64, device="cpu")
    faded = (ages - hold).clamp(min=0) / max(decay, 1)
    return (penalty_max + (1 - penalty_max) * faded).float()


def _newest_first(sequence: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    tokens = sequence[..., sequence.shape[-1] - count :].flip(-1)
    unknown = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if unknown.numel() > 0:
        reject("sequence", f"tokens from 0 to {vocabulary - 1}", int(unknown[0]))
    return tokens


@writes("rep_mask")
def rep_penalty(
    sequence: torch.Tensor, rep_mask: torch.Tensor, penalty_max: float, sustain: int, decay: int, /
) -> None:
    """Fills `rep_mask` [vocab] with each token's largest penalty in row 0 of `sequence`, and at least 1.

    `sequence` is int64 [B, S] and the mask is float32, both on the CPU. The newest token has age 0. The
    penalty is `penalty_max` for the first `sustain` ages, or for all if that is -1, and then falls linearly
    to 1 over the next `decay`. Older tokens do not count.
    """
    _expect_sequence(sequence)
    _expect_on_cpu("rep_mask", rep_mask, torch.float32)
    if rep_mask.dim() != 1:
        reject("rep_mask", "shape [vocab]", list(rep_mask.shape))
    penalties = _penalties_by_age(sequence.shape[1], penalty_max, sustain, decay)
    tokens = _newest_first(sequence[0], len(penalties), len(rep_mask))
    rep_mask.fill_(1).scatter_reduce_(0, tokens, penalties, "amax")


@writes("logits")
def apply_rep_penalty(
    sequence: torch.Tensor, penalty_max: float, sustain: int, decay: int, logits: torch.Tensor, /
) -> None:
    """Penalizes float32 `logits` [B, vocab] or [B, 1, vocab] in place, on the CPU.

    A positive logit is divided by its token's penalty, which `rep_penalty` defines, and any other is
    multiplied. A repeated token is penalized once, at its newest age.
    """
    _expect_sequence(sequence)
    _expect_on_cpu("logits", logits, torch.float32)
    batch, length = sequence.shape
    if logits.shape[:-1] not in ((batch,), (batch, 1)):
        reject("logits", f"shape [{batch}, vocab] or [{batch}, 1, vocab]", list(logits.shape))
    rows = logits if logits.dim() == 2 else logits[:, 0]
    penalties = _penalties_by_age(length, penalty_max, sustain, decay)
    tokens = _newest_first(sequence, len(penalties), rows.shape[1])
    ages = torch.arange(len(penalties), device="cpu").expand_as(tokens)
    newest = tokens.new_empty(rows.shape).scatter_reduce_(1, tokens, ages, "amin", include_self=False)
    # Every occurrence of a token writes the same value, so their order does not matter.
    factors, before = penalties[newest.gather(1, tokens)], rows.gather(1, tokens)
    rows.scatter_(1, tokens, torch.where(before > 0, before / factors, before * factors))
