"""vLLM's linear layers, and a packed head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.parameter import BasevLLMParameter, PackedColumnParameter, PackedvLLMParameter

from kernels_py._checkpoints.layer import blaming
from kernels_py._formats.activations import FP8_WHERE_FASTER, SIXTEEN_BITS
from kernels_py._formats.fusion import Fusion
from kernels_py._formats.interleave import interleave_columns
from kernels_py._formats.registry import TILED_LAYOUTS
from kernels_py._formats.weights import Weights, has_equal_runs, in_layout, take_columns
from kernels_py._nn import activations
from kernels_py._nn.linear import QuantLinear
from kernels_py._nn.storage import Storage
from kernels_py._vllm import attention, compile_cache, fusion
from kernels_py._vllm.matrix import Matrix, Packing, Slot, hold

_PART_OF = {"q": 0, "k": 1, "v": 2}


class AwqKernelsLinearMethod(LinearMethodBase):
    def __init__(
        self, prefix: str, packing: Packing, leave: Callable[[ValueError], Any], has_rival: bool
    ) -> None:
        """`leave` gives vLLM's own method, or raises if that is no rival."""
        self._prefix, self._packing, self._leave, self._has_rival = prefix, packing, leave, has_rival
        self._matmuls: list[tuple[Storage, list[str]]] = []  # with the names of their operands

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        shares, widths = input_size // input_size_per_partition, output_partition_sizes
        try:
            rank = layer.tp_rank if shares > 1 else 0
            self._matrix = Matrix(self._packing, input_size, widths, rank, shares)
            if self._has_rival:
                self._matrix.expect_tensor_cores(params_dtype)
        except ValueError as reason:
            layer.quant_method = own = self._leave(reason)
            sizes = input_size_per_partition, widths, input_size, output_size
            own.create_weights(layer, *sizes, params_dtype, **extra_weight_attrs)
            return
        finally:
            del self._leave  # which holds vLLM's method, and so a copy of the config for each layer
        self._dtype, self._config = params_dtype, get_current_vllm_config()
        is_gated = self._prefix.endswith("gate_up_proj") and widths == widths[:1] * 2
        # A shared expert runs inside vLLM's MoE op, where nothing is compiled.
        self._may_interleave = fusion.enable(self._config) and is_gated and "shared" not in self._prefix
        for name, slot in self._matrix.slots.items():
            loader = self._part_loader(name) if slot.n_axis is None else extra_weight_attrs["weight_loader"]
            layer.register_parameter(name, _parameter(slot, loader))

    def _part_loader(self, name: str) -> Callable[..., None]:
        def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            for part in loaded_shard_id if isinstance(loaded_shard_id, tuple) else [loaded_shard_id]:
                if not isinstance(part, str) or part in _PART_OF:
                    place = param.data[slice(None) if part is None else _PART_OF.get(part, part)]
                    self._matrix.load_part(name, place, loaded_weight)
                elif self._matrix.rule.needs_order:
                    raise ValueError(f"{self._prefix} has act-order, and the unknown part {part!r}")

        return load

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        with blaming(self._prefix):
            parts = self._matrix.read(*self._matrix.take(layer, self._dtype))
            if parts[0].layout not in TILED_LAYOUTS:
                parts = [in_layout(part, "gemm") if has_equal_runs(part) else part for part in parts]
            self._is_interleaved = self._may_interleave and len(parts) == 1 and parts[0].layout != "gptq"
            if self._is_interleaved:
                half = parts[0].n // 2
                parts = [interleave_columns(*(take_columns(parts[0], start, half) for start in (0, half)))]
            linears = [QuantLinear._holding(part) for part in parts]
        self._matmuls, self._mode = [], self._mode_for(parts)
        for number, linear in enumerate(linears):
            operands = zip(self._matrix.operand_names(number), linear._storage.operands(linear), strict=False)
            names = [hold(layer, name, tensor) for name, tensor in operands]
            linear._storage.mark_prepared(linear, False)  # or it would keep the tensors that it has read
            self._matmuls.append((linear._storage, names))
        settings = [
            (storage.layout, storage.group_size, storage.launch_settings()) for storage, _ in self._matmuls
        ]
        attention.take_over(self._config)
        compile_cache.note(self._config, layer, self._prefix, self._is_interleaved, settings, self._mode)

    def _mode_for(self, parts: list[Weights]) -> int:
        """The op itself keeps 16 bits for a shape that FP8 cannot take, but raises for such a GPU."""
        can_follow = self._packing.rule.has_fp8_tokens and not any(
            activations.obstacle_to_fp8(part.tensors["qweight"].device, part.layout) for part in parts
        )
        return FP8_WHERE_FASTER if can_follow else SIXTEEN_BITS

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        is_plain = len(self._matmuls) == 1 and not self._is_interleaved
        fuses = is_plain and bias is not None and bias.dtype == x.dtype
        epilogue = Fusion(bias if fuses else None)
        outputs = [
            storage.multiply(rows, epilogue, *(getattr(layer, name) for name in names), mode=self._mode)
            for storage, names in self._matmuls
        ]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        if self._is_interleaved:  # the compiler folds this away
            y = torch.cat([y[:, 0::2], y[:, 1::2]], 1)
        if bias is not None and not fuses:
            y = y + bias
        return y.view(*x.shape[:-1], y.shape[1])


def _parameter(slot: Slot, loader: Callable[..., None]) -> Any:
    given = {"data": slot.blank(), "weight_loader": loader}
    if slot.n_axis is None:
        return BasevLLMParameter(**given)
    given |= {"output_dim": slot.n_axis, "packed_dim": slot.n_axis, "packed_factor": slot.columns_per_step}
    return (
        PackedColumnParameter(**given)
        if slot.k_axis is None
        else PackedvLLMParameter(input_dim=slot.k_axis, **given)
    )
