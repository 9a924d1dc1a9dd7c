"""vLLM's routed experts, as grouped GEMMs. vLLM routes the tokens, and adds up the ranks' results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.layer import blaming
from kernels_py._formats.fusion import GATES
from kernels_py._formats.registry import TILED_LAYOUTS
from kernels_py._formats.weights import Weights
from kernels_py._nn.experts import gate_and_factor, through_experts
from kernels_py._ops.routing import MAX_EXPERTS, sum_slots
from kernels_py._vllm import compile_cache
from kernels_py._vllm.matrix import Matrix, Packing, Slot, hold
from kernels_py._vllm.stacks import stacked

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
# Each changes what the experts compute, or needs one of vLLM's own modular kernels.
_SPECIAL = (
    *("has_bias", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input"),
    *("qat_activation_key", "require_partial_expert_execution", "rocm_aiter_fmoe_enabled"),
    *("is_lora_enabled", "enable_eplb", "is_sequence_parallel"),
)


def _expect_plain_experts(layer: Any) -> None:
    moe, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
    for name in _SPECIAL:
        if any(getattr(each, name, None) for each in (moe, ranks, layer)):
            raise ValueError(f"its experts have {name}")
    if moe.activation.value not in _ACTIVATIONS:
        raise ValueError(f"its activation is {moe.activation.value}")
    if ranks.dp_size > 1 or ranks.pcp_size > 1:
        raise ValueError("its experts are shared by data-parallel or context-parallel ranks")
    if type(layer).weight_loader is not RoutedExperts.weight_loader:
        raise ValueError("it has a loader of its own")
    if moe.intermediate_size_per_partition * ranks.tp_size != moe.intermediate_size:
        raise ValueError("its experts are padded")
    if moe.num_local_experts > MAX_EXPERTS:
        raise ValueError(f"it has more than {MAX_EXPERTS} experts")


class AwqKernelsMoEMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, packing: Packing, has_rival: bool) -> None:
        """Raises if it cannot run the layer, or if vLLM's own method is a rival that may be quicker."""
        super().__init__(moe := layer.moe_config)
        _expect_plain_experts(layer)
        ranks, has_order = moe.moe_parallel_config, packing.rule.needs_order
        if has_rival and (moe.moe_backend != "auto" or has_order):
            raise ValueError("it has act-order, or --moe-backend names another kernel")
        if has_rival and FORMATS[packing.format].repacks:
            raise ValueError("no gain has been measured for experts of its number type")
        self._matrices = {
            "w13_": Matrix(packing, moe.hidden_dim, [moe.intermediate_size_per_partition] * 2),
            "w2_": Matrix(packing, moe.intermediate_size, [moe.hidden_dim], ranks.tp_rank, ranks.tp_size),
        }
        for matrix in self._matrices.values():
            size, is_cut = matrix.group_size, matrix.shares > 1
            if (matrix.rows % size and size % matrix.rows) or (is_cut and has_order):
                cure = "; try --enable-expert-parallel" * is_cut
                raise ValueError(f"a rank's experts would have uneven groups{cure}")
            if has_rival:
                matrix.expect_tensor_cores(moe.in_dtype)
        self._activation = moe.activation.value
        self._gate = GATES.index(self._activation) if self._activation in GATES else 0
        self._stacks: list[tuple[Weights, dict[str, str]]] = []  # with the layer's names for their tensors

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def create_weights(
        self, layer: Any, num_experts: int, *_: Any, params_dtype: torch.dtype, **extra: Any
    ) -> None:
        self._dtype, self._config = params_dtype, get_current_vllm_config()
        for prefix, matrix in self._matrices.items():
            common = {"is_transposed": matrix.slots[matrix.format.codes].n_axis == 1}
            slots = dict(matrix.slots)
            # A vLLM that has this set honours biases that the model does not declare.
            if hasattr(layer, "_loaded_expert_biases"):
                slots["bias"] = Slot((sum(matrix.widths),), params_dtype, None, 0, 1)
            for name, slot in slots.items():
                parameter = nn.Parameter(slot.blank(num_experts), False)
                loader = _part_loader(layer, matrix, name) if slot.n_axis is None else extra["weight_loader"]
                cut = "channel" if slot.k_axis is None else "group"  # vLLM's names for whole, and cut along K
                vars(parameter).update(common, weight_loader=loader, quant_method=cut)
                layer.register_parameter(prefix + name, parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._stacks = []
        for prefix, matrix in self._matrices.items():
            bias = layer._parameters.pop(prefix + "bias", None)
            bias = bias.data if bias is not None and bias.any() else None
            with blaming(layer.layer_name):
                stacks = stacked(matrix, *matrix.take(layer, self._dtype, prefix), bias)
            for number, stack in enumerate(stacks):
                third = "column_scales" if stack.layout in TILED_LAYOUTS else "qzeros"
                keys = "qweight", "scales", third, "sources"
                names = dict(zip(keys, matrix.operand_names(number, prefix), strict=True))
                names["bias"] = f"{prefix}bias_{number}" if number else f"{prefix}bias"
                for key, name in names.items():
                    hold(layer, name, stack.tensors.get(key))
                held = {key: name for key, name in names.items() if key in stack.tensors}
                self._stacks.append((stack._replace(tensors={}), held))
        compile_cache.note(self._config, layer, layer.layer_name)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        """The runner calls the shared experts itself."""
        chosen, shares = topk_ids, topk_weights.float()
        if chosen.dtype != torch.int64:  # some routers give unsigned ones
            chosen = chosen.int()
        if layer.expert_map is not None:  # another rank's expert becomes -1, whose slots get zeros
            chosen = layer.expert_map[chosen].where(chosen >= 0, -1)
        stacks = [
            Weights(*stack[:4], {key: getattr(layer, name) for key, name in names.items()})
            for stack, names in self._stacks
        ]
        slots = through_experts(stacks, x, chosen, shares, self._gate, self._activated)
        return sum_slots(slots, shares, False, None)

    def _activated(self, outputs: Sequence[Tensor]) -> Tensor:
        gate, factor = gate_and_factor(outputs)
        return _ACTIVATIONS[self._activation](gate) * factor


def _part_loader(layer: Any, matrix: Matrix, name: str) -> Callable[..., bool]:
    def load(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if (expert := layer._map_global_expert_id_to_local_expert_id(expert_id)) >= 0:
            matrix.load_part(name, param.data[expert, int(shard_id == "w3")], loaded_weight)
        return bool(expert >= 0)

    vars(load)["supports_moe_loading"] = True
    return load
