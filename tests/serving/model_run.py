"""Runs prompts through vLLM's own model code, loader and compiler, without its engine.

    python model_run.py JOBS RESULTS DEVICE [RANK RANKS]

Attention is a stand-in, since vLLM's needs the engine's cache.
"""

import contextlib
import gc
import os
import sys
import traceback
from functools import partial
from unittest import mock

import torch
import vllm.platforms
from torch import Tensor
from vllm_platform import choose_platform

JOBS, RESULTS, DEVICE = sys.argv[1:4]
RANK, RANKS = map(int, sys.argv[4:] or (0, 1))
choose_platform(DEVICE)

from vllm import distributed  # noqa: E402
from vllm.compilation.caching import aot_compile_hash_factors  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.layers.fused_moe.activation import MoEActivation  # noqa: E402
from vllm.model_executor.model_loader import get_model, get_model_loader, reload  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402


def causal_attention(query: Tensor, key: Tensor, value: Tensor, head_size: int, scale: float) -> Tensor:
    heads = (t.unflatten(1, (-1, head_size)).transpose(0, 1)[None].float() for t in (query, key, value))
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1).to(query.dtype)


# A CPU's graphs are cut at this op, as a server's are at its attention. A GPU's stay whole.
opaque_attention = torch.library.custom_op("stand_in::attention", causal_attention, mutates_args=())
opaque_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def attend(self, query, key, value):
    attention = opaque_attention if DEVICE == "cpu" else causal_attention
    return attention(query, key, value, self.head_size, self.impl.scale)


def with_adapter(model, config, folder, count):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    manager = LRUCacheWorkerLoRAManager(config, torch.device(DEVICE), model.embedding_modules)
    model = manager.create_lora_manager(model, config)
    manager.set_active_adapters({LoRARequest("a", 1, folder)}, LoRAMapping((1,) * count, (1,) * count, True))
    return model


def calls_of(model, config, tokens):
    """Gives the hidden states too."""
    positions = torch.arange(len(tokens), device=DEVICE)
    for _ in range(2):  # the first call compiles
        with (
            set_forward_context(None, config),
            torch.autograd.profiler.profile(record_shapes=True) as profile,
        ):
            hidden = model(tokens, positions)
    names = "awq_kernels::awq_gemm", "awq_kernels::gptq_gemm", "awq_kernels::tiled_gemm"
    calls = [event for event in profile.function_events if event.name in names]
    norms = [event for event in profile.function_events if event.name == "awq_kernels::rms_norm_of_sum"]
    return hidden, {
        "rotations": sum(event.name == "awq_kernels::rotate_joined" for event in profile.function_events),
        "matmuls": [
            {"gate": each.concrete_inputs[-2], "activations": each.concrete_inputs[-1]} for each in calls
        ],
        "norms": [
            {"terms": 2 + bool(each.input_shapes[2]), "gives_sum": each.concrete_inputs[-1]} for each in norms
        ],
    }


def run(job, result):
    options = {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"], "cudagraph_mode": "NONE", "compile_sizes": []},
    }
    if DEVICE == "cpu":  # vLLM may turn these passes on, but has them only on a GPU
        passes = {"fuse_act_quant": False, "fuse_rope_kvcache_cat_mla": False}
        options["compilation_config"] |= {"pass_config": passes, "splitting_ops": ["stand_in::attention"]}
    options |= {"max_model_len": 64, "skip_tokenizer_init": True}
    options |= {"tensor_parallel_size": RANKS, "distributed_executor_backend": "mp"} | job["options"]
    with mock.patch.object(
        type(vllm.platforms.current_platform), "device_count", return_value=RANKS, create=True
    ):
        config = EngineArgs(job["folder"], **options).create_engine_config()
    tokens = job["tokens"].to(DEVICE)
    with set_current_vllm_config(config), torch.no_grad(), contextlib.ExitStack() as stack:
        distributed.init_distributed_environment(RANKS, RANK, f"file://{JOBS}.meeting", 0, "gloo")
        distributed.initialize_model_parallel(RANKS)
        stack.callback(distributed.destroy_model_parallel)
        stack.enter_context(
            torch.nn.modules.module.register_module_module_registration_hook(partial(note_method, result))
        )
        if activation := job["environment"].get(
            "EXPERTS_ACTIVATION"
        ):  # of a Mixtral, which has no such setting
            stack.enter_context(
                mock.patch.object(MoEActivation, "from_str", return_value=MoEActivation(activation))
            )
        if DEVICE == "cpu" and "PRETEND_HOPPER" in job["environment"]:
            stack.enter_context(mock.patch("kernels_py._nn.activations.obstacle_to_fp8", return_value=None))
            leading = mock.Mock(leads=True)
            stack.enter_context(
                mock.patch("kernels_py._vllm.policy.role_on_this_device", return_value=leading)
            )
        model = get_model(vllm_config=config)
        result["digest"] = dict(config.additional_config)
        with mock.patch.dict(config.additional_config, clear=True):
            result["stock key"] = aot_compile_hash_factors(config)[:2]
        result["key"] = aot_compile_hash_factors(config)[:2]
        tensors = [*model.parameters(), *(t for name, t in model.named_buffers() if "rotary" not in name)]
        result["bytes"] = sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
        if other := job["reload"]:
            changed = EngineArgs(other, **options).create_model_config()
            reload.initialize_layerwise_reload(model)
            model.load_weights(get_model_loader(config.load_config).get_all_weights(changed, model))
            reload.finalize_layerwise_reload(model, changed)
        if adapter := job["adapter"]:
            model = with_adapter(model, config, adapter, len(tokens))
        hidden, calls = calls_of(model, config, tokens)
        result |= calls
        if (logits := model.compute_logits(hidden)) is not None:
            result["logits"] = logits.float().cpu()


def note_method(result, parent, name, child):
    """As the model is built: on a CPU, vLLM's own kernels fail once the weights are loaded."""
    if hasattr(child, "quant_method"):
        result["methods"].add(type(child.quant_method).__name__)


Attention.forward = attend
distributed.set_custom_all_reduce(False)  # the ranks share a GPU
init_workspace_manager(torch.device(DEVICE))
results = {}
for name, job in torch.load(JOBS).items():
    with mock.patch.dict(os.environ, job["environment"]):
        print(f"job {name}", flush=True)
        try:
            run(job, results.setdefault(name, {"methods": set()}))
        except Exception as error:
            traceback.print_exc()
            results[name]["error"] = f"{type(error).__name__}: {error}"
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # or each collection would walk through all that vLLM has imported
if RANK == 0:
    torch.save(results, RESULTS)
