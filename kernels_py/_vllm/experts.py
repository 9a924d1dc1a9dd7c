"""vLLM's routed experts, as grouped GEMMs. vLLM routes the tokens, and adds up the ranks' results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.layer import blaming
from kernels_py._nn.linear import QuantLinear
from kernels_py._nn.storage import Storage
from kernels_py._ops.activation import silu_and_mul
from kernels_py._ops.grouped import BLOCK_SIZE
from kernels_py._ops.routing import MAX_EXPERTS, blank_routing, moe_align, sum_slots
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
        self._stacks: dict[str, list[tuple[Storage, list[str]]]] = {}  # with the names of their operands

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
        for prefix, matrix in self._matrices.items():
            with blaming(layer.layer_name):
                stacks = stacked(matrix, *matrix.take(layer, self._dtype, prefix))
            self._stacks[prefix] = []
            for number, (layout, k, n, group_size, tensors) in enumerate(stacks):
                blank = QuantLinear(k, n, False, layout=layout, group_size=group_size, device="meta")
                names, keys = matrix.operand_names(number, prefix), [*blank._weight_names[:3], "sources"]
                for name, key in zip(names, keys, strict=True):
                    hold(layer, name, tensors.get(key))
                self._stacks[prefix].append((blank._storage, names))
            bias = layer._parameters.pop(prefix + "bias", None)
            hold(layer, prefix + "bias", bias.data if bias is not None and bias.any() else None)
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
        chosen, shares = topk_ids.int(), topk_weights.float()
        if layer.expert_map is not None:  # another rank's expert becomes -1, whose slots get zeros
            chosen = layer.expert_map[chosen].where(chosen >= 0, -1)
        routing = blank_routing(chosen, layer.local_num_experts, BLOCK_SIZE)
        moe_align(chosen, layer.local_num_experts, BLOCK_SIZE, *routing)

        def multiply(prefix: str, rows: Tensor) -> Tensor:
            outputs = []
            for storage, names in self._stacks[prefix]:
                *packed, sources = (getattr(layer, name) for name in names)
                taken = rows
                if sources is not None:  # each expert has its rows in an order of its own
                    taken = rows.expand(-1, chosen.shape[1], -1).gather(2, sources[chosen])
                outputs.append(storage.multiply_slots(taken, packed, shares, *routing, False))
            y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
            bias = getattr(layer, prefix + "bias")
            return y if bias is None else y + bias[chosen] * (chosen >= 0).unsqueeze(2)

        inner = self._gated(multiply("w13_", x.unsqueeze(1)))
        return sum_slots(multiply("w2_", inner), shares, False, None)

    def _gated(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, 2)
        if (activation := self.moe.activation.value) != "silu":
            return _ACTIVATIONS[activation](gate) * up
        silu_and_mul(both, inner := both.new_empty(gate.shape))
        return inner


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
