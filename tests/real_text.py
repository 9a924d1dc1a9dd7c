"""The text that real models are judged on."""

import functools
import pydoc_data.topics
from unittest import mock

import torch
import transformers
from torch.nn.functional import linear

TEXT = pydoc_data.topics.topics["objects"]


@functools.cache
def _tokens(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids


def tokens_for(model, folder, count=None):
    return _tokens(folder)[:, : count or (768 if model.device.type == "cuda" else 256)].to(model.device)


def quick_dense_layers():
    """Sums in float32 and rounds once, as torch does. Its own 16-bit loop is slow on most CPUs."""

    def widened(x, weight, bias=None):
        if not x.is_cpu or x.dtype != weight.dtype:
            return linear(x, weight, bias)
        return linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    return mock.patch.object(torch.nn.functional, "linear", widened)


@torch.no_grad()
@quick_dense_layers()
def perplexity(model, folder, count=None, **options):
    tokens = tokens_for(model, folder, count)
    return float(model(tokens, labels=tokens, **options).loss.exp())
