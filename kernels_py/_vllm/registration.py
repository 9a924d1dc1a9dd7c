"""Checks vLLM's interfaces, and then puts our configs in place of its own."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.config import CompilationConfig, KernelConfig, OffloadConfig, VllmConfig
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.platforms import current_platform

from kernels_py._vllm.configs import CONFIGS
from kernels_py._vllm.experts import AwqKernelsMoEMethod
from kernels_py._vllm.linear import AwqKernelsLinearMethod

# The parameters of what vLLM calls in the plug-in, and of what the plug-in calls in vLLM.
_SIGNATURES: dict[Callable[..., Any], str] = {
    quantization.QuantizationConfig.get_quant_method: "layer prefix",
    CompressedTensorsConfig.get_scheme_dict: "layer layer_name",
    LinearMethodBase.create_weights: "layer input_size_per_partition output_partition_sizes input_size "
    "output_size params_dtype extra_weight_attrs",
    LinearMethodBase.apply: "layer x bias",
    FusedMoEMethodBase.create_weights: "layer num_experts hidden_size intermediate_size_per_partition "
    "params_dtype extra_weight_attrs",
    FusedMoEMethodBase.apply: "layer x topk_weights topk_ids shared_experts shared_experts_input",
    RoutedExperts.weight_loader: "param loaded_weight weight_name shard_id expert_id return_success",
    RoutedExperts._map_global_expert_id_to_local_expert_id: "expert_id",
}
_FIELDS = {
    VllmConfig: "additional_config offload_config",
    OffloadConfig: "uva prefetch",
    KernelConfig: "linear_backend moe_backend",
    CompilationConfig: "mode backend custom_ops inductor_compile_config",
    FusedMoEConfig: "activation in_dtype hidden_dim intermediate_size has_bias is_lora_enabled",
}


def install() -> None:
    """Raises before it has changed anything."""
    _expect_known_interfaces()
    taken = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG  # another plug-in's config stays
    register_weight_loader_v2_supported_method(AwqKernelsLinearMethod)
    for name in CONFIGS.keys() - taken.keys():
        quantization.register_quantization_config(name)(CONFIGS[name])


def _expect_known_interfaces() -> None:
    if not (current_platform.is_cuda_alike() or current_platform.is_cpu()):
        raise TypeError(f"its platform is {type(current_platform).__name__}")
    for function, known in _SIGNATURES.items():
        if (found := list(inspect.signature(function).parameters)[1:]) != known.split():
            raise TypeError(f"{function.__qualname__} takes {', '.join(found)}")
    for record, names in _FIELDS.items():
        if missing := set(names.split()) - record.__dataclass_fields__.keys():
            raise TypeError(f"{record.__name__} has no {', '.join(sorted(missing))}")
    for subclass in AwqKernelsLinearMethod, AwqKernelsMoEMethod, *CONFIGS.values():
        if lacking := getattr(subclass, "__abstractmethods__", ()):
            raise TypeError(f"{subclass.__name__} needs {', '.join(sorted(lacking))}")
