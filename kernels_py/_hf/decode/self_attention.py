"""A shorter way through attention modules that compute as Llama's does, with the rotation in one kernel."""

import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from kernels_py._base.gradients import is_autocast, needs_gradient
from kernels_py._hf.decode import attention
from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.forms.attention import Rotation, attention_form
from kernels_py._hf.forms.probe import UnlikeError, by_place, expect, failing_as_unlike
from kernels_py._hf.modules.blocks import RMSNorm
from kernels_py._hf.modules.edits import (
    has_stock_forward,
    is_known,
    is_patched,
    is_stock,
    is_unedited,
    own_forward,
)
from kernels_py._hf.modules.joined import Siblings, call_sharing
from kernels_py._hf.modules.linear import can_run_as_one
from kernels_py._ops.rotary import rotary_neox

# The kernel's form of the angles rides on transformers' cosines, and is lost if those move to another GPU.
_TABLE = "awq_kernels_table"


def _add_table(base: Any, module: nn.Module, inputs: tuple[Tensor, ...], pair: tuple[Tensor, Tensor]) -> None:
    if torch.compiler.is_compiling() or not inputs or _may_rotate_otherwise(base, module):
        return
    batch, length, size = pair[0].shape
    table = torch.cat([each[..., : size // 2] for each in pair], -1).flatten(0, 1)
    rows = torch.arange(batch * length, device=table.device).view(batch, length)
    setattr(pair[0], _TABLE, (rows.expand(len(inputs[0]), length).contiguous(), table, pair[1]))


def _may_rotate_otherwise(base: Any, rotary: nn.Module) -> bool:
    """What can be asked once for all layers. Global hooks rule out the shorter way anyhow."""
    if len(rotary._forward_hooks) > 1 or own_forward(rotary) or not has_stock_forward(rotary):
        return True
    home = vars(sys.modules[type(base).__module__]).values()
    helpers = (getattr(each, "forward", each) for each in home if isinstance(each, FunctionType | nn.Module))
    if base.rotary_emb is not rotary or not all(map(is_known, helpers)):
        return True
    config, kinds = base.config, set()
    for layer in base.layers:
        inner = layer._modules.get("self_attn")
        if inner is None or layer._forward_pre_hooks or inner._forward_pre_hooks or own_forward(layer):
            return True
        if getattr(own_forward(inner), "func", None) is not _forward or inner.config is not config:
            return True
        kinds.add(type(inner))
    return config._attn_implementation != attention.NAME or not all(is_stock(kind.forward) for kind in kinds)


def _forward(module: Any, groups: Sequence[Siblings], *args: Any, **kwargs: Any) -> Any:
    x, angles = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
    cache, children = kwargs.get("cache", kwargs.get("past_key_values")), module._modules
    norms = (children["q_norm"], children["k_norm"]) if "q_norm" in children else ()
    if (
        torch.compiler.is_compiling()  # the compiler fuses the rotation with what follows
        or angles is None
        or not hasattr(angles[0], _TABLE)
        or getattr(angles[0], _TABLE)[2] is not angles[1]
        or x is None
        or not (cache is None or isinstance(cache, Cache))
        or module.training
        or is_autocast(x)
        or (torch.is_grad_enabled() and needs_gradient(x, *module.parameters()))
        or not can_run_as_one((children["q_proj"], children["k_proj"], children["v_proj"]), x)
        or not all(
            is_unedited(norm, RMSNorm, x) and not is_patched(norm._stands_for) for norm in norms
        )  # their outputs are rotated in place
    ):
        return call_sharing(module, groups, *args, **kwargs)

    heads = [width // module.head_dim for width in children["q_proj"].siblings.widths]
    joined = children["q_proj"].multiply(x)
    q, k, v = torch.unflatten(joined, -1, (-1, module.head_dim)).split_with_sizes(heads, 2)
    if norms:
        q, k = norms[0](q), norms[1](k)
    rows, table, _ = getattr(angles[0], _TABLE)
    rotary_neox(rows, q, k, module.head_dim, table)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    options = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    y, _ = attention.attend(
        module, q, k, v, options.pop("attention_mask", None), 0.0, module.scaling, **options
    )
    return children["o_proj"](y.flatten(2)), None


def _has_the_form(model: Any, inner: Any, angles: tuple[Tensor, Tensor]) -> bool:
    """Whether it computes what `_forward` does."""
    x, cache = torch.empty(1, 1, model.base_model.config.hidden_size), Cache(layers=[])
    given = {
        "hidden_states": x,
        "position_embeddings": angles,
        "attention_mask": x,
        cache_argument(model): cache,
    }
    form = attention_form(inner, by_place((), given))
    half, norms = inner.head_dim // 2, ("q_norm", "k_norm") * ("q_norm" in inner._modules)
    return (
        (form.inputs, form.output, form.layer) == (("q_proj", "k_proj", "v_proj"), "o_proj", inner.layer_idx)
        and (form.norms, form.norms_each_head, form.extra_outputs) == (norms, True, 1)
        and form.rotation == Rotation("position_embeddings", slice(half), False)
        and form.scores.sinks is None
        and form.scores[:2] == (inner.scaling, 0)
    )


def install(model: Any, groups: Mapping[nn.Module, Sequence[Siblings]]) -> None:
    """Before accelerate wraps the modules' forward methods. `groups` are by their parent."""
    base = model.base_model
    with contextlib.suppress(UnlikeError), failing_as_unlike(), torch.device("cpu"):
        angles = type(base.rotary_emb)(base.config)(torch.empty(1).half(), torch.arange(3)[None])
        expect(angles[0].dtype == torch.float16, "its angles are wide")
        inners = [layer.self_attn for layer in base.layers]
        if not all(inner in groups and _has_the_form(model, inner, angles) for inner in inners):
            return
        base.rotary_emb.register_forward_hook(functools.partial(_add_table, base))
        for inner in inners:
            inner.forward = functools.partial(_forward, inner, groups[inner])
