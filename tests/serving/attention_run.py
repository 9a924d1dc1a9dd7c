"""Runs steps through vLLM's own Attention layer and FlashAttention backend, with the plug-in.

    python attention_run.py JOBS RESULTS DEVICE

FlashAttention itself runs only on a GPU, and only to be compared. Otherwise its calls are noted.
"""

import dataclasses
import sys
from unittest import mock

import torch
from vllm_platform import choose_platform

JOBS, RESULTS, DEVICE = sys.argv[1:]
choose_platform(DEVICE)

import vllm  # noqa: E402
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.v1.attention.backend import CommonAttentionMetadata  # noqa: E402
from vllm.v1.attention.backends import flash_attn  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec  # noqa: E402

from kernels_py._vllm import attention  # noqa: E402


def metadata_of(job, layer, config):
    """As vLLM's own builder makes it."""
    (batch, heads, size), (_, kv_heads, page, _) = job["q"].shape, job["cache"].shape
    sizes = {"get_num_attention_heads": heads, "get_num_kv_heads": kv_heads, "get_head_size": size}
    answers = {f"{method}.return_value": value for method, value in sizes.items()}
    plain = {"rswa_window": None, "is_mm_prefix_lm": False, "is_diffusion": False, "use_mla": False}
    with (
        mock.patch.object(config, "model_config", mock.Mock(**answers, **plain)),
        set_current_vllm_config(config),
    ):
        spec = AttentionSpec(block_size=page, num_kv_heads=kv_heads, head_size=size, dtype=job["q"].dtype)
        vars(spec)["sliding_window"] = layer.sliding_window  # vLLM 0.26.0 has it in a subclass
        builder = flash_attn.FlashAttentionMetadataBuilder(spec, ["layer"], config, torch.device(DEVICE))
        starts = torch.arange(batch + 1, dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=job["lengths"],
            num_reqs=batch,
            num_actual_tokens=batch,
            max_query_len=1,
            max_seq_len=int(job["lengths"].max()),
            block_table_tensor=job["table"],
            slot_mapping=job["slots"],
        )
        return dataclasses.replace(builder.build(0, common), **job["step"])


def attend(job, has_plug_in):
    torch.set_default_dtype(job["q"].dtype)  # which the layer takes as its cache's
    config = VllmConfig()
    config.compilation_config.cudagraph_mode = CUDAGraphMode[job["graphs"]]
    with set_current_vllm_config(config), torch.device(DEVICE):
        (_, heads, size), backend = job["q"].shape, flash_attn.FlashAttentionBackend
        layer = Attention(
            heads, size, job["scale"], job["k"].shape[1], prefix="layer", attn_backend=backend, **job["layer"]
        )
        vars(config).update(job["config"])
        vars(config.attention_config).update(job["attention_config"])
        if has_plug_in:
            with mock.patch.object(vllm, "__version_tuple__", job["version"] or vllm.__version_tuple__):
                attention.take_over(config)
    layer.kv_cache = job["cache"].clone()
    with set_forward_context(
        {"layer": metadata_of(job, layer, config)}, config, slot_mapping={"layer": job["slots"]}
    ):
        out = layer(*(job[name].flatten(1) for name in "qkv"))
    return {"out": out.view(job["q"].shape), "cache": layer.kv_cache}


def run(job):
    with (
        mock.patch.object(flash_attn.FlashAttentionImpl, "forward") as forward,
        mock.patch.object(flash_attn.FlashAttentionImpl, "do_kv_cache_update") as store,
    ):
        result = attend(job, True)
    result["left"] = {name for name, own in {"attention": forward, "storing": store}.items() if own.called}
    return result | ({"stock": attend(job, False)} if DEVICE == "cuda" and not result["left"] else {})


torch.save({name: run(job) for name, job in torch.load(JOBS).items()}, RESULTS)
