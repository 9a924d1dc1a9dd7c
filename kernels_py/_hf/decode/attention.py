"""A transformers attention function: the decode kernel for one new token, and torch's for the rest."""

import functools
import inspect
import sys
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._base.gradients import needs_gradient
from kernels_py._hf.forms.attention import POSITIONS
from kernels_py._nn.attention import fp8_as_bytes
from kernels_py._ops.attention import HEAD_SIZES, decode_attention

NAME = "awq_kernels_sdpa"
_TENSOR_CORE_MULTIPLE = 16  # other head sizes take a kernel that is slower than torch's
_CAPPED_ROWS = 512  # of queries, whose scores are in memory at once
_PAGED_OPTIONS = frozenset({"read_index", "write_index", "block_table"})  # continuous batching passes these


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`key` and `value` may be FP8."""
    if not _PAGED_OPTIONS.isdisjoint(kwargs):  # it would mix the requests, or miss their earlier tokens
        raise RuntimeError(
            f"{NAME} cannot serve continuous batching in transformers {transformers.__version__}; "
            'load the model with attn_implementation="sdpa"'
        )
    key, value = fp8_as_bytes(key), fp8_as_bytes(value)
    softcap = kwargs.get("softcap") or 0.0
    if dropout == 0 and _suits_the_kernel(query, key, value, attention_mask) and _is_plain(kwargs):
        mask = None if attention_mask is None else attention_mask[:, 0, 0].expand(len(key), -1)
        return decode_attention(query[:, :, 0], key, value, None, None, scaling, mask, softcap).unsqueeze(
            1
        ), None
    if key.dtype == torch.uint8:
        key, value = (each.view(torch.float8_e5m2).to(query.dtype) for each in (key, value))
    if softcap:
        is_causal = (
            attention_mask is None and query.shape[2] > 1 and kwargs.get("is_causal", module.is_causal)
        )
        return _capped(query, key, value, attention_mask, bool(is_causal), dropout, scaling, softcap), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)


def _capped(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float,
) -> Tensor:
    """torch's attention has no softcap, and transformers would leave it out."""
    positions, parts = torch.arange(key.shape[2], device=key.device), []
    for start in range(0, query.shape[2], _CAPPED_ROWS):
        rows = slice(start, min(start + _CAPPED_ROWS, query.shape[2]))
        grouped = query[:, :, rows].unflatten(1, (key.shape[1], -1))
        scores = ((grouped * (scale or query.shape[-1] ** -0.5)) @ key[:, :, None].mT).flatten(1, 2).float()
        scores = softcap * torch.tanh(scores / softcap)
        if is_causal or mask is not None:
            own = positions <= positions[rows, None] if mask is None else mask[..., rows, :]
            scores = (
                scores.where(own, torch.finfo(scores.dtype).min) if own.dtype == torch.bool else scores + own
            )
        weights = torch.nn.functional.dropout(scores.softmax(-1), dropout).to(value.dtype)
        parts.append((weights.unflatten(1, (key.shape[1], -1)) @ value[:, :, None]).flatten(1, 2))
    return torch.cat(parts, 2).transpose(1, 2).contiguous()


def _suits_the_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    size = query.shape[-1]
    return (
        query.shape[2] == 1
        and query.dtype in FLOAT_DTYPES
        and size % _TENSOR_CORE_MULTIPLE == 0
        and size <= HEAD_SIZES[-1]
        and (key.shape, key.dtype) == (value.shape, value.dtype)
        and key.dtype in (query.dtype, torch.uint8)
        and (mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, key.shape[2])))
        and not needs_gradient(query, key, value)
    )


def _is_plain(options: dict[str, Any]) -> bool:
    has_tensors = any(isinstance(value, Tensor) for name, value in options.items() if name not in POSITIONS)
    return not has_tensors and not options.get("output_attentions")


def install(model: Any) -> None:
    """Only where torch's attention would run, and nothing else in the model depends on that."""
    if (
        model.config._attn_implementation == "sdpa"
        and model._supports_attention_backend
        and not model.config.sub_configs
        and not model.is_remote_code()
        and '"sdpa"' not in inspect.getsource(sys.modules[type(model).__module__])
    ):
        model.set_attn_implementation(NAME)


def yield_to(model: Any, asked_for: Any) -> None:
    """`install` cannot tell transformers' default from the `attn_implementation` that a caller named."""
    if asked_for and model.config._attn_implementation == NAME:
        model.set_attn_implementation(asked_for)


def _yield_to_continuous_batching() -> None:
    """Its paged cache serves only attentions that it knows by name. The manager restores ours as it stops."""
    owner: Any = getattr(transformers, "ContinuousBatchingManager", None)
    if (stock := getattr(owner, "switch_to_cb_friendly_attn", None)) is None:
        return  # these names are transformers' to change; then it or `attend` refuses continuous batching

    @functools.wraps(stock)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == NAME:
            model.set_attn_implementation("sdpa")
            stock(manager, model, *args, **kwargs)
            manager._original_attn_impl = NAME
        else:
            stock(manager, model, *args, **kwargs)

    owner.switch_to_cb_friendly_attn = switch


_yield_to_continuous_batching()
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
