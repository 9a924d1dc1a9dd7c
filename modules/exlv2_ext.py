"""Matmuls on the GPTQ and EXL2 layouts, through ExLlamaV2's handles (docs/reference/api.md)."""

import torch

from kernels_py._base import arguments as _arguments
from kernels_py._formats.exl2 import MAX_ROWS as _MAX_ROWS
from kernels_py._ops import matrices as _matrices
from kernels_py.compat._handles import EXLV2 as _HANDLES

__all__ = ["gemm_half_q_half", "make_q_matrix"]


def make_q_matrix(
    q_weight: torch.Tensor,
    q_perm: torch.Tensor,
    q_invperm: torch.Tensor,
    q_scale: torch.Tensor,
    q_scale_max: torch.Tensor,
    q_groups: torch.Tensor,
    gptq_qzeros: torch.Tensor,
    gptq_scales: torch.Tensor,
    gptq_g_idx: torch.Tensor,
    temp_dq: torch.Tensor,
    /,
) -> int:
    """Returns a handle, which keeps the tensors alive for as long as it is held.

    An absent tensor is None or a meta tensor. Index tensors may be on any device, and int16 ones are
    unsigned. `temp_dq` is ignored. docs/reference/format.md defines the tensors.

    - With `q_scale`, the matrix is EXL2. It needs `q_invperm`, `q_groups`, and `q_scale_max` already divided
      by 256. `q_perm` may be absent.
    - Otherwise it is GPTQ, and needs `gptq_qzeros` and `gptq_scales`. With a `gptq_g_idx`, `q_perm` and
      `q_invperm` are optional outputs, int16 or int32 [K], which receive its stable argsort and the inverse.

    The contents are checked, which waits for the GPU. It refuses a g_idx that is out of range or all zero
    with several groups, a `q_perm` that is not the inverse of `q_invperm`, `q_groups` that do not match
    `q_weight` and K, and a `q_scale_max` of 0.5 or more.
    """
    if not _arguments.is_absent(q_scale):
        perm = None if _arguments.is_absent(q_perm) else q_perm
        return _HANDLES.make(_matrices.Exl2Matrix(q_weight, perm, q_invperm, q_scale, q_scale_max, q_groups))
    _arguments.expect_present(q_weight=q_weight, gptq_qzeros=gptq_qzeros, gptq_scales=gptq_scales)
    g_idx = None if _arguments.is_absent(gptq_g_idx) else gptq_g_idx
    matrix = _matrices.GptqMatrix(q_weight, gptq_scales, gptq_qzeros, g_idx, choose_group_size=max)
    if g_idx is not None:
        _write_order(_arguments.read_indices("g_idx", g_idx, matrix.k), q_perm, q_invperm)
    return _HANDLES.make(matrix)


def gemm_half_q_half(a: torch.Tensor, handle: int, c: torch.Tensor, force_cuda: bool, /) -> None:
    """Overwrites c [M, N] with a [M, K] @ W. `force_cuda` is ignored.

    `a` is float16 or bfloat16, and c has its dtype and device. c may be strided, and may overlap `a`.
    """
    _HANDLES.matrix(handle).matmul(a, c)


def _write_order(g_idx: torch.Tensor, q_perm: torch.Tensor, q_invperm: torch.Tensor) -> None:
    k, perm = len(g_idx), g_idx.argsort(stable=True)
    outputs = [("q_perm", q_perm, perm), ("q_invperm", q_invperm, perm.argsort())]
    outputs = [output for output in outputs if not _arguments.is_absent(output[1])]
    for name, tensor, _ in outputs:
        _arguments.expect_present(**{name: tensor})
        _arguments.expect_dtype(name, tensor, [torch.int16, torch.int32] if k <= _MAX_ROWS else [torch.int32])
        _arguments.expect_shape(name, tensor, [k])
    for _, tensor, values in outputs:
        tensor.copy_(values.to(tensor.dtype))
