"""Whether these kernels take every layer that they can run, or only those that vLLM refuses."""

import os
import re
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.platforms import current_platform

from kernels_py._runtime.native import extension_of_layout
from kernels_py._vllm import SWITCH

MEASURED_GPUS = re.compile(r"\bH100\b")  # docs/serve.md has the figures
# The other loaders read weights that vLLM's own kernels have repacked.
_CHECKPOINT_LOADERS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral", "dummy"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)


class Role(NamedTuple):
    leads: bool
    reason: str

    def __str__(self) -> str:
        layers = "every layer that they can run" if self.leads else "only the layers that it refuses"
        return f"for {layers}, because {self.reason}"


def is_forced() -> bool:
    return os.environ.get(SWITCH) == "1"


def role_on_this_device() -> Role:
    if is_forced():
        return Role(True, f"{SWITCH} is 1")
    if not current_platform.is_cuda_alike():
        return Role(False, "it does not run on a GPU")
    gpu = current_platform.get_device_name(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    if not MEASURED_GPUS.search(gpu):
        return Role(False, f"no gain has been measured on the {gpu} ({SWITCH}=1 uses them throughout)")
    for extension in (extension_of_layout[layout] for layout in ("gemm", "gptq", "int8")):
        if extension.module is None:
            return Role(False, extension.problem)
    return Role(True, f"they were measured faster on the {gpu}")


def role_in(config: Any) -> Role:
    """In an engine with that VllmConfig."""
    role, kernels = role_on_this_device(), config.kernel_config
    needs_its_own = {
        "--linear-backend": kernels.linear_backend != "auto"
        or getattr(kernels, "linear_backend_per_quant", None),
        "--additional-config": not isinstance(config.additional_config, dict),
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "--load-format": config.load_config.load_format not in _CHECKPOINT_LOADERS,
        "--quantization-config": getattr(config.quant_config, "online_quantization_config", None),
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,  # the planner chooses by the number of rows
        "VLLM_MARLIN_INPUT_DTYPE": getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None),
    }
    if role.leads and (setting := next(filter(needs_its_own.get, needs_its_own), None)):
        return Role(False, f"{setting} asks for its own")
    return role
