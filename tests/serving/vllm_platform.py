"""Lets vLLM's Python run on a CPU without its compiled ops. Call it before importing more of vLLM.

The router's top-k is a stand-in, and the names of the other ops are only looked up.
"""

import sys
from unittest import mock

import torch
import torch._inductor.config
import vllm.platforms

LOOKED_UP = """silu_and_mul gelu_tanh_and_mul rotary_embedding rms_norm fused_add_rms_norm silu_and_mul_quant
rms_norm_static_fp8_quant fused_add_rms_norm_static_fp8_quant rms_norm_dynamic_per_token_quant
fused_qk_norm_rope"""


def route(weights, chosen, _, logits, renormalizes, *unused):
    best = logits.float().softmax(1).topk(weights.shape[1])
    weights.copy_(best.values / best.values.sum(1, keepdim=True) if renormalizes else best.values)
    chosen.copy_(best.indices)


def choose_platform(device):
    if device != "cpu":
        return
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def is_pin_memory_available(cls):
            return False

        @classmethod
        def check_and_update_config(cls, config):
            """The real one wants Triton, and turns off the compiler that a GPU gets."""

    vllm.platforms.current_platform = Platform()
    for module in list(sys.modules.values()):  # some have asked the platform already
        if module.__name__.startswith("vllm") and vars(module).get("PIN_MEMORY"):
            module.PIN_MEMORY = False
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda: None
    torch._inductor.config.fallback_by_default = True  # its passes still run, but minutes of g++ do not
    torch.ops._moe_C.topk_softmax = route
    for name in LOOKED_UP.split():
        setattr(torch.ops._C, name, mock.Mock(["default"]))

    from vllm.model_executor.models import registry

    # It starts a Python for each architecture that it inspects, only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda function: function()
