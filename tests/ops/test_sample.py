"""Each draw is held to the place of its random number in transformers' distribution."""

import math

import pytest
import torch

from calls import each_float
from step_calls import Sample, fraction_of
from support import BF16, FP16

SETTINGS = {
    "greedy": (0, 0, 1, 0),
    "plain": (1, 0, 1, 0),
    "hot": (30, 0, 1, 0),
    "cold": (1e-4, 0, 1, 0),
    "k": (0.7, 50, 1, 0),
    "k-1": (1, 1, 1, 0),
    "k-past-the-end": (1, 10**6, 1, 0),
    "p": (0.3, 0, 0.8, 0),
    "p-0": (1, 0, 0, 0),
    "min-p": (1, 0, 1, 0.1),
    "all": (0.7, 50, 0.9, 0.05),
}


@each_float
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize(("rows", "size"), [(3, 1), (200, 96), (9, 50257), (5, 262208)])
def test_tokens(device, dtype, settings, rows, size):
    Sample(device, rows, size, dtype, settings).verify()


def test_the_random_numbers_are_uniform_along_a_row_of_seeds():
    assert fraction_of(0) == 0xE220A839 / 2**32  # the published generator's first output
    counts = torch.tensor([fraction_of(seed) for seed in range(20_000)]).histc(20, 0, 1)
    assert ((counts - 1000).square() / 1000).sum() < 44  # chi-squared's 99.9th percentile


def test_forbidden_tokens_are_never_drawn(device):
    call = Sample(device, 300, 5000, BF16, (2, 0, 1, 0))
    call["logits"][:, 7:-2] = -math.inf
    call.verify()


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_without_a_distribution(device, temperature):
    call = Sample(device, 4, 3000, FP16, (temperature, 0, 1, 0))
    logits = call["logits"]
    logits[0, 2000:], logits[1], logits[2, 1234::500], logits[3, 5] = math.nan, -math.inf, math.inf, 100
    tokens, statuses = call.run(call.fresh(stops=call["stops"][:0]))
    assert tokens.tolist() == [2000, 0, 1234, 5]
    assert statuses.tolist() == [2 * temperature] * 3 + [0]
