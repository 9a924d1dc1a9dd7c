"""Replaces a dense transformers model's linear layers with 4-bit ones."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kernels_py._layers.linear import QuantLinear


class Report(NamedTuple):
    packed: int
    left_dense: dict[str, str]  # name to reason


def pack_model(model: PreTrainedModel, group_size: int) -> Report:
    """Packs, in place, every layer that the format can hold. The output head stays dense."""
    head = model.get_output_embeddings()
    names = [
        name for name, m in model.named_modules() if isinstance(m, (nn.Linear, Conv1D)) and m is not head
    ]
    left_dense = {}
    for name in names:
        layer = model.get_submodule(name)
        linear = _as_linear(layer)
        if type(layer) not in (nn.Linear, Conv1D):
            left_dense[name] = f"{type(layer).__name__} may compute more than a matmul"
        elif linear.in_features % group_size != 0:
            left_dense[name] = f"K = {linear.in_features} is not a multiple of the group size, {group_size}"
        elif linear.out_features % 8 != 0:
            left_dense[name] = f"N = {linear.out_features} is not a multiple of 8"
        else:
            model.set_submodule(name, QuantLinear.from_linear(linear, group_size=group_size))
    return Report(len(names) - len(left_dense), left_dense)


def _as_linear(layer: nn.Module) -> nn.Linear:
    if isinstance(layer, nn.Linear):
        return layer
    assert isinstance(layer, Conv1D)  # GPT-2's linear layer, stored transposed
    linear = nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.T), layer.bias
    return linear
