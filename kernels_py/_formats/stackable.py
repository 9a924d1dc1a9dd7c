"""A matrix's way into a layout that has a grouped GEMM, and back to the same bits.

There its groups are equal runs of rows. Rows that pad it hold their zero points, so they are exactly zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernels_py._formats import reference
from kernels_py._formats.act_order import Arrangement, arrange, groups_meant_by, read_g_idx
from kernels_py._formats.common import ceil_div
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.tiled_codes import STAGE
from kernels_py._formats.weights import Weights, has_equal_runs, in_layout

_GEMM = INT4_LAYOUTS["gemm"]


class Kind(NamedTuple):
    """What the matrices of one stack have in common."""

    layout: str
    group_size: int
    scale_dtype: torch.dtype
    has_bias: bool


class Fit(NamedTuple):
    """Its tensors are on the CPU."""

    kind: Kind
    depth: int  # the least K of a stack that can hold it
    sources: Tensor | None  # as in Arrangement
    groups: Tensor | None
    rest: Weights  # the original, with only the tensors that a stack would not give back

    def joins(self, other: "Fit") -> bool:
        """Whether one matmul can serve both, since their rows meet the same columns of x."""
        if self.sources is None or other.sources is None:
            return self.kind == other.kind and self.sources is other.sources
        return self.kind == other.kind and self.sources.equal(other.sources)

    def apply(self, weights: Weights, depth: int, gathers: bool) -> Weights:
        """With `depth` rows. If the stack `gathers`, `sources` gives the column of x that each row meets."""
        sources = torch.arange(weights.k, device="cpu") if self.sources is None else self.sources.long()
        device = weights.tensors["qweight"].device
        if weights.layout in TILED_LAYOUTS:
            fitted = weights.with_tensor("order", weights.tensors["order"][:0])
        elif self.sources is None and (depth, self.kind.group_size) == (weights.k, weights.group_size):
            fitted = in_layout(weights, _GEMM.name)
        else:
            sources = pad(sources, (0, depth - len(sources)), value=-1)
            fitted = self._rearranged(weights, sources.to(device))
        return fitted.with_tensor("sources", sources.clamp(min=0).to(device)) if gathers else fitted

    def _rearranged(self, weights: Weights, sources: Tensor) -> Weights:
        held, size = weights.tensors, self.kind.group_size
        codes, scales, zeros = INT4_LAYOUTS[weights.layout].unpack(
            held["qweight"], held["scales"], held["qzeros"], weights.group_size
        )
        groups = torch.arange(len(scales), device="cpu") if self.groups is None else self.groups
        groups = pad(groups, (0, len(sources) // size - len(groups)), value=int(groups[0])).to(codes.device)
        scales, zeros = scales[groups], zeros[groups]
        codes = (
            codes[sources].view(len(groups), size, -1).where(sources.view(-1, size, 1) >= 0, zeros[:, None])
        )
        tensors = _GEMM.pack(codes.flatten(0, 1), scales, zeros)._asdict()
        bias = {"bias": held["bias"]} if "bias" in held else {}
        return Weights(_GEMM.name, len(sources), weights.n, size, tensors | bias)

    def undo(self, fitted: Weights) -> Weights:
        """It may share tensors with `fitted`."""
        layout, k, _, size, kept = self.rest
        held = {name: tensor for name, tensor in fitted.tensors.items() if name != "sources"}
        device = held["qweight"].device
        if layout != fitted.layout or k != fitted.k:
            record, count = INT4_LAYOUTS[layout], ceil_div(k, size)
            codes, scales, zeros = _GEMM.decode(held["qweight"], held["scales"], held["qzeros"], size)
            codes = codes[:k] if self.sources is None else codes[reference.positions(self.sources, k)]
            if "scales" in kept:  # only the codes are wanted, and a layout may refuse some scales
                scales, zeros = scales.new_ones(count, fitted.n), zeros.new_zeros(count, fitted.n)
            held |= record.named(record.encode(codes, scales[:count], zeros[:count]), k, size)
        return self.rest._replace(tensors=held | {name: t.to(device) for name, t in kept.items()})


def fit_of(weights: Weights) -> Fit | None:
    """None if no stack can hold them. It reads no codes."""
    held, record = weights.tensors, LAYOUTS[weights.layout]
    layout, depth, kept = _GEMM.name, weights.k, list[str]()
    arrangement = Arrangement(weights.group_size)
    if weights.layout in TILED_LAYOUTS:
        layout, kept = weights.layout, ["order"]
        if len(held["order"]):
            arrangement = Arrangement(weights.group_size, held["order"].to("cpu", copy=True))
    elif weights.layout not in INT4_LAYOUTS or weights.n % _GEMM.n_multiple or not _has_zero_points(weights):
        return None
    elif not has_equal_runs(weights):
        g_idx, count = groups_meant_by(held["g_idx"], weights.k, weights.group_size), len(held["scales"])
        arrangement, kept = arrange(read_g_idx(g_idx, weights.k, count), count), ["g_idx"]
        depth = count * arrangement.group_size
        if arrangement.groups is not None:  # which repeats some groups, and leaves out those without rows
            kept += ["scales", "qzeros"]
            depth = ceil_div(len(arrangement.groups) * arrangement.group_size, STAGE) * STAGE
    elif not record.survives_repacking:
        kept = ["scales", "qzeros"]
    size, sources, groups = arrangement
    rest = weights._replace(tensors={name: held[name].to("cpu", copy=True) for name in kept})
    return Fit(Kind(layout, size, held["scales"].dtype, "bias" in held), depth, sources, groups, rest)


def _has_zero_points(weights: Weights) -> bool:
    """Offsets need not come from any."""
    record, held = INT4_LAYOUTS[weights.layout], weights.tensors
    if record.has_offsets:
        no_codes = record.take_columns(held, 0, 0)["qweight"]
        try:
            record.decode(no_codes, held["scales"], held["qzeros"], weights.group_size)
        except ValueError:
            return False
    return True
