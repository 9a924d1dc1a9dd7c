"""Checkpoints whose experts are stacked, or whose fused projections are stored in parts."""

import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints import (
    GROUP,
    LLAMA,
    MOE,
    edit_config,
    make_pair,
    random_layer,
    read_tensors,
    write_tensors,
)
from support import BF16, FP16


def stacking_family(name):
    if name == "qwen3_vl_moe":
        text = MOE | {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32}
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [6, 5, 5]}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 128,
        }
        config = transformers.Qwen3VLMoeConfig(
            text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
        )
        return transformers.Qwen3VLMoeForConditionalGeneration(config)
    settings = {
        "jetmoe": MOE | {"num_local_experts": 4, "kv_channels": 32},
        "llama4_text": MOE | {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 32},
        "gpt_oss": MOE | {"num_local_experts": 4, "head_dim": 32, "swiglu_limit": 1.5},
        "granitemoe": MOE | {"num_local_experts": 4},
        "gemma4_text": LLAMA
        | {"num_hidden_layers": 1, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {
            "moe_intermediate_size": 64,
            "head_dim": 32,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
        },
        "nemotron_h": {key: value for key, value in MOE.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["moe"], "n_routed_experts": 4, "moe_intermediate_size": 64}
        | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 96},
    }[name]
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))


def save_with_random_experts(name, folder):
    model = stacking_family(name).eval()
    for key, tensor in model.named_parameters():
        if ".experts." in key or "router" in key:  # so that they decide the logits
            tensor.data.normal_(std=0.5 if tensor.dim() == 2 else 0.1)
    model.half().save_pretrained(folder)
    return model.float()


STACKING_FAMILIES = ["llama4_text", "gpt_oss", "granitemoe", "qwen3_vl_moe", "gemma4_text"]


def split_projections(tmp_path, name, kind):
    pair = make_pair(tmp_path, kind, name, head_dim=32)
    packed, dense = read_tensors(pair.packed), read_tensors(pair.dense)
    parts = {
        "qkv_proj": {"q_proj": 128, "k_proj": 64, "v_proj": 64},
        "gate_up_proj": {"gate_proj": 256, "up_proj": 256},
    }
    for key in list(dense):
        parent, _, whole = key.removesuffix(".weight").rpartition(".")
        if whole in parts:
            packed = {each: t for each, t in packed.items() if not each.startswith(f"{parent}.{whole}.")}
            layers = {
                part: random_layer(kind, 128, n, GROUP, FP16, torch.randperm(128))
                for part, n in parts[whole].items()
            }
            packed |= {
                f"{parent}.{part}.{each}": t for part, (own, _) in layers.items() for each, t in own.items()
            }
            dense[key] = torch.cat([weights.T for _, weights in layers.values()]).float()
    write_tensors(pair.packed, packed)
    write_tensors(pair.dense, dense)
    return pair


def gpt_oss(folder, hidden=96, inner=160):
    """Its sizes are no multiples of 128, and its activation's limit is met. transformers makes the twin."""
    shape = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1, "head_dim": 32}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6, "swiglu_limit": 1.5}
    pair = make_pair(folder, model="gpt_oss", dtype=BF16, group_size=lambda _: None, **shape, **experts)
    dense, packed = read_tensors(pair.dense), read_tensors(pair.packed)
    for key in [key for key, tensor in dense.items() if tensor.dim() == 3]:
        count, k, n = packed.pop(key).shape
        packed[f"{key}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        packed[f"{key}_scales"] = torch.randint(120, 124, (count, n, k // 32), dtype=torch.uint8)
        packed[f"{key}_bias"] = dense[f"{key}_bias"] = torch.randn(count, n).to(BF16) / 2
        dense[key] = convert_moe_packed_tensors(packed[f"{key}_blocks"], packed[f"{key}_scales"]).data.cpu()
    write_tensors(pair.dense, dense)
    write_tensors(pair.packed, packed)
    edit_config(
        pair.packed, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    )
    return pair
