"""Packs, unpacks and converts the 4-bit layouts."""

from torch import Tensor

from kernels_py._base.arguments import reject
from kernels_py._formats import act_order, gptq
from kernels_py._formats.common import Packed, check_unpacked
from kernels_py._formats.quantize import Quantized
from kernels_py._formats.registry import int4_layout


def pack(codes: Tensor, scales: Tensor, zeros: Tensor, *, layout: str = "gemm") -> Packed:
    """Packs codes [K, N] and zeros [groups, N], integers from 0 to 15, into (qweight, scales, qzeros).

    `scales` is [groups, N] in float16 or bfloat16. `layout` is "gemm", "gemv", "gemv_fast" or "gptq". In
    "gemm", all three tensors may have a leading expert axis. The result may share tensors with the arguments.
    """
    record = int4_layout("layout", layout)
    check_unpacked(codes, scales, zeros)
    return record.pack(codes, scales, zeros)


def unpack(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, layout: str = "gemm", group_size: int | None = None
) -> Quantized:
    """The inverse of `pack`: returns (codes, scales, zeros), with codes and zeros as uint8 and no padding.

    The two GEMV layouts need `group_size` when their padded shapes fit more than one.
    """
    return int4_layout("layout", layout).unpack(qweight, scales, qzeros, group_size)


def convert(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    *,
    source: str,
    target: str,
    group_size: int | None = None,
    g_idx: Tensor | None = None,
) -> Packed:
    """Returns the same codes, scales and zero points in another layout, as (qweight, scales, qzeros).

    `source` and `target` are "gemm", "gemv", "gemv_fast" or "gptq", and `g_idx` is a GPTQ source's. The
    values carry over exactly, a zero point of 0 into GPTQ included, but "gemv_fast" rounds its offsets as
    AutoAWQ does. The result shares tensors with the arguments where they need no change. These raise
    ValueError:

    - Shapes that fit several group sizes, without `group_size`. That is common for the GEMV layouts when K is
      1024 or less.
    - Act-order, uneven groups or a short last group, into an AWQ layout.
    - Into "gemv_fast", a group size below 128 other than 32 or 64, or last groups whose scales are all 0 and
      which prefill would take for padding.
    - Out of "gemv_fast", offsets that no zero point gives.
    - A K or N that the target cannot hold.
    """
    reader, writer = int4_layout("source", source), int4_layout("target", target)
    if g_idx is not None and not reader.has_g_idx:
        reject("g_idx", f"None for the {source} layout", "a tensor")
    if source == target and reader.has_offsets:  # they need not come from zero points
        reader.read_group_size(qweight, scales, qzeros, group_size)
        return Packed(qweight, scales, qzeros)
    values = reader.unpack(qweight, scales, qzeros, group_size)
    if reader.has_g_idx:
        k, groups = values.codes.shape[0], scales.shape[0]
        if g_idx is not None:
            g_idx = act_order.read_g_idx(g_idx, k, groups)
        if not writer.has_g_idx:
            _expect_equal_runs(k, groups, group_size, g_idx, target)
    return Packed(qweight, scales, qzeros) if source == target else writer.pack(*values)


def _expect_equal_runs(
    k: int, groups: int, group_size: int | None, g_idx: Tensor | None, target: str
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
