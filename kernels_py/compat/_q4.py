"""ExLlama's two functions on GPTQ matrices, which exl_ext exports too."""

import torch

from kernels_py._base.arguments import expect_present, is_absent, reject
from kernels_py._ops.matrices import GptqMatrix
from kernels_py.compat._handles import EXL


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
    """Returns a handle to a GPTQ matrix, which keeps the tensors alive for as long as it is held.

    `g_idx` is on any device, or absent: a meta tensor or None. It is checked, which waits for the GPU, and is
    refused if it is out of range, or all zero with several groups. `device` is the index of the tensors' GPU,
    or -1 on the CPU.
    """
    expect_present(qweight=qweight)
    index = qweight.get_device()
    if device != index and not (device is None and index == -1):  # a CPU device's index is None
        reject("device", f"{index}, for qweight on {qweight.device}", repr(device))
    g_idx = None if is_absent(g_idx) else g_idx
    return EXL.make(GptqMatrix(qweight, scales, qzeros, g_idx, choose_group_size=_choose_group_size))


def q4_matmul(x: torch.Tensor, handle: int, out: torch.Tensor, /) -> None:
    """Overwrites out [M, N] with x [M, K] @ W.

    x is float16 or bfloat16, and `out` has its dtype and device. `out` may be strided, and may overlap x.
    """
    EXL.matrix(handle).matmul(x, out)
