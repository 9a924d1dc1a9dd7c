"""4-bit matmuls on the GPTQ layout, through ExLlama's handles (docs/reference/api.md)."""

import torch

from kernels_py.compat._handles import EXL as _HANDLES
from kernels_py.compat._q4 import make_q4, q4_matmul

__all__ = ["cleanup", "cleanup_buffers_cuda", "make_q4", "prepare_buffers", "q4_matmul", "set_tuning_params"]


def set_tuning_params(matmul_recons_thd: int, matmul_fused_remap: bool, matmul_no_half2: bool, /) -> None:
    """Has no effect: the planner chooses the kernel."""


def prepare_buffers(device: torch.device, temp_state: torch.Tensor, temp_dq: torch.Tensor, /) -> None:
    """Has no effect, and keeps neither tensor: no call needs scratch memory from the caller."""


def cleanup_buffers_cuda() -> None:
    """Has no effect, since `prepare_buffers` keeps nothing. Handles stay valid."""


def cleanup() -> None:
    """Makes every handle of this module stale, and lets go of its tensors."""
    _HANDLES.clear()
