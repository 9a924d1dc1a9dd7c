"""Packs, unpacks and converts the 4-bit layouts."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernels_py._base.arguments import reject
from kernels_py._formats import act_order, awq_gemm, awq_gemv, awq_gemv_fast, gptq
from kernels_py._formats.common import Packed, check_unpacked
from kernels_py._formats.quantize import Quantized


class Codec(NamedTuple):
    pack: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Packed]
    unpack: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int | None], Quantized]


CODECS = {
    "gemm": Codec(awq_gemm.pack, awq_gemm.unpack),
    "gemv": Codec(awq_gemv.pack, awq_gemv.unpack),
    "gemv_fast": Codec(awq_gemv_fast.pack, awq_gemv_fast.unpack),
    "gptq": Codec(gptq.pack, gptq.unpack),
}


def pack(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, *, layout: str = "gemm") -> Packed:
    """Packs codes [K, N] and zeros [groups, N], integers from 0 to 15, into (qweight, scales, qzeros).

    In the "gemm" layout, all three may have a leading expert axis.
    """
    codec = _codec("layout", layout)
    check_unpacked(codes, scales, zeros)
    return codec.pack(codes, scales, zeros)


def unpack(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    *,
    layout: str = "gemm",
    group_size: int | None = None,
) -> Quantized:
    """The inverse of `pack`: (codes, scales, zeros), with codes and zeros as uint8.

    The two GEMV layouts need `group_size` when their padded shapes fit more than one.
    """
    return _codec("layout", layout).unpack(qweight, scales, qzeros, group_size)


def convert(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    *,
    source: str,
    target: str,
    group_size: int | None = None,
    g_idx: torch.Tensor | None = None,
) -> Packed:
    """The same codes, scales and zero points in another layout. Raises if that layout cannot hold them.

    `g_idx` is a GPTQ source's. The result shares tensors with the arguments where they need no change.
    """
    reader, writer = _codec("source", source), _codec("target", target)
    if g_idx is not None and source != "gptq":
        reject("g_idx", f"None for the {source} layout", "a tensor")
    if source == target == "gemv_fast":  # its offsets need not come from zero points
        awq_gemv_fast.count_real_groups(qweight, scales, qzeros, group_size)
        return Packed(qweight, scales, qzeros)
    values = reader.unpack(qweight, scales, qzeros, group_size)
    if source == "gptq":
        k, groups = values.codes.shape[0], scales.shape[0]
        if g_idx is not None:
            g_idx = act_order.read_g_idx(g_idx, k, groups)
        if target != "gptq":
            _expect_equal_runs(k, groups, group_size, g_idx, target)
    return Packed(qweight, scales, qzeros) if source == target else writer.pack(*values)


def _codec(name: str, layout: str) -> Codec:
    if layout not in CODECS:
        reject(name, f"one of {', '.join(CODECS)}", repr(layout))
    return CODECS[layout]


def _expect_equal_runs(
    k: int, groups: int, group_size: int | None, g_idx: torch.Tensor | None, target: str
) -> None:
    """The AWQ layouts have no g_idx and no short last group."""
    if groups == 1:
        return
    if g_idx is not None:
        size, sources, _ = act_order.arrange(g_idx, groups)
        if sources is not None:
            reject("g_idx", f"equal groups in order, as the {target} layout has", "act-order or uneven ones")
        if group_size not in (None, size):
            reject("group_size", f"{size}, as in g_idx", group_size)
    elif group_size is not None:
        size = group_size
    else:
        size, *others = gptq.possible_sizes(k, groups)
        if others:
            reject("group_size", f"{size} or {others[0]}, since the shapes fit both", None)
    if k % size != 0:
        got = f"groups of {size} with a last one of {k % size}"
        reject("group_size", f"a divisor of K = {k}, as the {target} layout has", got)
