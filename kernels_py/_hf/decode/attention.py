"""A transformers attention function: the decode kernel for one new token, and torch's for the rest."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._base.gradients import needs_gradient
from kernels_py._nn.attention import fp8_as_bytes
from kernels_py._ops.attention import HEAD_SIZES, decode_attention

NAME = "awq_kernels_sdpa"
_TENSOR_CORE_MULTIPLE = 16  # other head sizes take a kernel that is slower than torch's
_POSITIONS = ("position_ids", "cache_position")  # the only tensors that attention may pass over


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
    key, value = fp8_as_bytes(key), fp8_as_bytes(value)
    if dropout == 0 and _suits_the_kernel(query, key, value, attention_mask) and _is_plain(kwargs):
        mask = None if attention_mask is None else attention_mask[:, 0, 0].expand(len(key), -1)
        return decode_attention(query[:, :, 0], key, value, None, None, scaling, mask).unsqueeze(1), None
    if key.dtype == torch.uint8:
        key, value = (each.view(torch.float8_e5m2).to(query.dtype) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)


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
    has_tensors = any(isinstance(value, Tensor) for name, value in options.items() if name not in _POSITIONS)
    return not has_tensors and options.get("softcap") is None and not options.get("output_attentions")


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


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
