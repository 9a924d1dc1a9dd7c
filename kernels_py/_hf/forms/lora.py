"""peft's wrapper of a linear layer, where it only adds scaled low-rank products."""

from typing import Any, NamedTuple

import torch
from torch import nn

from kernels_py._hf.forms.probe import BATCH, TOKENS, Probe, agree, expect, failing_as_unlike
from kernels_py._ops.lora import Adapter

_WIDTH = 8  # of the probe's matrices


class LoraForm(NamedTuple):
    base: nn.Module
    adapters: list[Adapter]  # the active ones, on peft's own parameters


def is_peft_wrapper(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and "base_layer" in module._modules


def lora_form(module: Any, dtype: torch.dtype) -> LoraForm:
    """For inputs of that type."""
    with failing_as_unlike():
        kind = type(module).__module__, type(module).__name__
        expect(kind == ("peft.tuners.lora.layer", "Linear"), "it is not a linear layer's LoRA")
        expect(not (module.merged and module.disable_adapters), "its next call unmerges it")
        is_idle = module.merged or module.disable_adapters
        names = [name for name in module.active_adapters if name in module.lora_A and not is_idle]
        adapters = [_adapter(module, name, dtype) for name in names]
        _expect_their_sum(module, names)
        return LoraForm(module.base_layer, adapters)


def _adapter(module: Any, name: str, dtype: torch.dtype) -> Adapter:
    a, b = module.lora_A[name], module.lora_B[name]
    expect(name not in module.lora_variant, "it is a variant of LoRA, such as DoRA")
    expect(type(a) is type(b) is nn.Linear and a.bias is b.bias is None, "its A or B is more than a matrix")
    expect(
        a.weight.dtype == b.weight.dtype and a.weight.dtype in (dtype, torch.float32),
        "its weights are neither in float32 nor in the model's type",
    )
    expect(isinstance(module.scaling[name], int | float), "its scale is not a plain number")
    return Adapter(a.weight, b.weight, float(module.scaling[name]))


def _expect_their_sum(module: Any, names: list[str]) -> None:
    probe = Probe(module)
    probe.stub("base_layer")
    a, b = probe.keep("lora_A"), probe.keep("lora_B")
    for layer in *a.values(), *b.values():
        layer._parameters = {"weight": probe.normal(_WIDTH, _WIDTH), "bias": None}
    x = probe.rows(BATCH, TOKENS, _WIDTH)
    got = probe.run({0: x.clone()})
    bases = probe.take(x, ["base_layer"])
    expect(len(bases) == 1 and not probe.seen, "it does not call its base layer once, on its input")
    products = (x @ a[name].weight.T @ b[name].weight.T * module.scaling[name] for name in names)
    expect(agree(got, sum(products, bases[0].output)), "it does more than add its adapters' products")
