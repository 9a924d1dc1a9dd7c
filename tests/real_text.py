"""The text that real models are judged on."""

import pydoc_data.topics

import torch
import transformers

TEXT = pydoc_data.topics.topics["objects"]


def tokens_for(model, folder, count=None):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return tokens[:, : count or (768 if model.device.type == "cuda" else 256)].to(model.device)


@torch.no_grad()
def perplexity(model, folder, count=None, **options):
    tokens = tokens_for(model, folder, count)
    return float(model(tokens, labels=tokens, **options).loss.exp())
