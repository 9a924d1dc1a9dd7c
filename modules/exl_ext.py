"""4-bit matmuls on the GPTQ layout, through ExLlama's handles (docs/api.md)."""

import torch

from kernels_py import _arguments
from kernels_py._handles import EXL as _HANDLES
from kernels_py._matrices import GptqMatrix as _GptqMatrix

__all__ = ["cleanup", "cleanup_buffers_cuda", "make_q4", "prepare_buffers", "q4_matmul", "set_tuning_params"]


def _choose_group_size(sizes: list[int]) -> int:
    """ExLlama takes K / groups, but its kernels and the quantizers have only multiples of 32 for that."""
    return sizes[0] if sizes[0] % 32 == 0 else sizes[-1]


def make_q4(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None,
    device: int,
    /,
) -> int:
    """A handle, which keeps the tensors alive for as long as it is held.

    `g_idx` is on any device, or absent: a meta tensor or None. `device` is the tensors' index, -1 on the CPU.
    """
    _arguments.expect_present(qweight=qweight)
    index = qweight.get_device()
    if device != index and not (device is None and index == -1):  # a CPU device's index is None
        _arguments.reject("device", f"{index}, for qweight on {qweight.device}", repr(device))
    g_idx = None if _arguments.is_absent(g_idx) else g_idx
    return _HANDLES.make(_GptqMatrix(qweight, scales, qzeros, g_idx, choose_group_size=_choose_group_size))


def q4_matmul(x: torch.Tensor, handle: int, out: torch.Tensor, /) -> None:
    """Overwrites out [M, N] with x [M, K] @ W."""
    _HANDLES.matrix(handle).matmul(x, out)


def set_tuning_params(matmul_recons_thd: int, matmul_fused_remap: bool, matmul_no_half2: bool, /) -> None:
    """Has no effect: the planner chooses the kernel."""


def prepare_buffers(device: torch.device, temp_state: torch.Tensor, temp_dq: torch.Tensor, /) -> None:
    """Has no effect, and keeps neither tensor: no call needs scratch memory from the caller."""


def cleanup_buffers_cuda() -> None:
    """Has no effect, since `prepare_buffers` keeps nothing. Handles stay valid."""


def cleanup() -> None:
    """Makes every handle of this module stale, and lets go of its tensors."""
    _HANDLES.clear()
