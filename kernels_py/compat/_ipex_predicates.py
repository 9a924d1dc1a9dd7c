"""IPEX-LLM's questions about fast paths, answered for this package's kernels."""

import os

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES, FLOAT_DTYPES_AND_FP32
from kernels_py._ops.attention import HEAD_SIZES
from kernels_py._runtime.native import Extension, extension_of_layout, extensions

_FP8_SWITCHES = ("BIGDL_QUANTIZE_KV_CACHE", "IPEX_LLM_QUANTIZE_KV_CACHE", "IPEX_LLM_LOW_MEM")


def _serves(extension: Extension, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    """The kernels have no backward pass."""
    return x.is_cuda and x.dtype in dtypes and not x.requires_grad and extension.module is not None


def use_sdp(q_len: int, kv_len: int, head_dim: int, query_states: Tensor) -> bool:
    """Whether `decode_attention`'s kernel serves this step. A `head_dim` of -1 stands for the query's.

    That needs a `q_len` of 1, a larger `kv_len`, a dtype and head size that it takes, a CUDA tensor that
    requires no gradient, and a build with kernels.
    """
    size = query_states.shape[-1] if head_dim == -1 else head_dim
    is_step = q_len == 1 and kv_len > 1
    return (
        is_step
        and size in HEAD_SIZES
        and _serves(extensions["_awq_ft_ext"], query_states, FLOAT_DTYPES_AND_FP32)
    )


def use_sdp_causal(q_len: int, kv_len: int, head_dim: int, query_states: Tensor, training: bool) -> bool:
    """Never: attention over a prompt is left to torch's scaled_dot_product_attention."""
    return False


def use_sdp_non_causal(head_dim: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Never, as for `use_sdp_causal`."""
    return False


def should_use_fuse_rope(hidden_states: Tensor, position_ids: Tensor | None, training: bool) -> bool:
    """Whether the kernel of `awq_ext.rotary_embedding_neox` applies.

    That needs `position_ids`, no `training`, a dtype that it takes, a CUDA tensor that requires no gradient,
    and a build with kernels.
    """
    return (
        position_ids is not None
        and not training
        and _serves(extensions["_awq_ext"], hidden_states, FLOAT_DTYPES_AND_FP32)
    )


def mlp_fusion_check(x: Tensor, qtype: object, training: bool) -> bool:
    """Whether x is one 16-bit row for the matmul and `silu_and_mul` kernels.

    That needs no `training`, a CUDA tensor that requires no gradient, and a build with kernels. `qtype` names
    a layout, such as "gemm". IPEX-LLM's type numbers give False.
    """
    if training or x.dim() == 0 or x.shape[:-1].numel() != 1 or qtype not in extension_of_layout:
        return False
    needed = extension_of_layout[str(qtype)], extensions["_awq_ext"]
    return all(_serves(extension, x, FLOAT_DTYPES) for extension in needed)


def use_quantize_kv_cache(linear: torch.nn.Module, x: Tensor, num_heads: int, num_kv_heads: int) -> bool:
    """Whether the environment asks for an FP8 cache, which loses precision and so is off by default.

    The first that is set of BIGDL_QUANTIZE_KV_CACHE, IPEX_LLM_QUANTIZE_KV_CACHE and IPEX_LLM_LOW_MEM decides,
    and "1" means yes.
    """
    for name in _FP8_SWITCHES:
        if (setting := os.environ.get(name)) is not None:
            return setting == "1"
    return False
