"""A shorter way through the Llama family's attention modules, with the rotary embedding in one kernel."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from kernels_py._gradients import needs_gradient
from kernels_py._models import attention
from kernels_py._models.linear import can_run_as_one
from kernels_py._ops.rotary import rotary_neox

# Others differ in what they rotate, norm or gate, so they keep transformers' own code.
_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# The kernel's form of the angles rides on transformers' cosines, and is lost if those move to another card.
_TABLE = "awq_kernels_table"


def _add_table(module: nn.Module, inputs: tuple[Tensor, ...], pair: tuple[Tensor, Tensor]) -> None:
    if torch.compiler.is_compiling() or not inputs:
        return
    batch, length, size = pair[0].shape
    table = torch.cat([each[..., : size // 2] for each in pair], -1).flatten(0, 1)
    rows = torch.arange(batch * length, device=table.device).view(batch, length)
    setattr(pair[0], _TABLE, (rows.expand(len(inputs[0]), length).contiguous(), table))


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    x, angles = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if (
        torch.compiler.is_compiling()  # the compiler fuses the rotation with what follows
        or angles is None
        or not hasattr(angles[0], _TABLE)
        or x is None
        or module.config._attn_implementation != attention.NAME
        or not (cache is None or isinstance(cache, Cache))
        or module.training
        or torch.is_autocast_enabled(x.device.type)
        or (torch.is_grad_enabled() and needs_gradient(x, *module.parameters()))
        or not can_run_as_one(module.q_proj, module.k_proj, module.v_proj)
    ):
        return type(module).forward(module, *args, **kwargs)

    heads = [width // module.head_dim for width in module.q_proj.siblings.widths]
    q, k, v = module.q_proj.multiply(x).unflatten(-1, (-1, module.head_dim)).split(heads, 2)
    if "q_norm" in module._modules:
        q, k = module.q_norm(q), module.k_norm(k)
    rows, table = getattr(angles[0], _TABLE)
    rotary_neox(rows, q, k, module.head_dim, table)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    options = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    y, _ = attention.attend(
        module, q, k, v, options.pop("attention_mask", None), 0.0, module.scaling, **options
    )
    return module.o_proj(y.flatten(2)), None


def install(model: Any) -> None:
    """Before accelerate wraps the modules' forward methods."""
    family = model.config.model_type
    if family not in _FAMILIES or type(model).__module__ != f"transformers.models.{family}.modeling_{family}":
        return
    model.base_model.rotary_emb.register_forward_hook(_add_table)
    for layer in model.base_model.layers:
        layer.self_attn.forward = functools.partial(_forward, layer.self_attn)
