"""Random LoRA adapters, and the error of a model that has merged one."""

import pytest
import torch

from checkpoints import logits_of, token_errors
from generating import TOLERANCES

peft = pytest.importorskip("peft")


def with_lora(model, targets="all-linear", **options):
    """The same adapters on any model, with neither matrix zero."""
    return randomized(peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options)))


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(trained(model).items()):
        noise = torch.randn(parameter.shape, generator=generator).to(parameter) / 16
        is_a_factor = ".lora_" in name and "magnitude" not in name
        parameter.data.copy_(noise if is_a_factor else parameter.data * (1 + noise))
    return model


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_gives(model, expected, share=1.0):
    """In an MoE a near tie may route some tokens otherwise."""
    errors = token_errors(logits_of(model).float().cpu(), expected.float().cpu())
    assert errors.quantile(share) < TOLERANCES.get(model.dtype, TOLERANCES[torch.float16])
