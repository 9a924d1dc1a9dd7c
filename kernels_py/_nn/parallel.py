"""Layers whose packed weights are cut over the ranks of a process group."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from kernels_py._base.arguments import reject
from kernels_py._formats.weights import Weights, column_share, row_share
from kernels_py._nn.collectives import ProcessGroup
from kernels_py._nn.linear import QuantLinear


class _ParallelLinear(nn.Module):
    def __init__(
        self,
        layer: QuantLinear,
        group: "dist.ProcessGroup | None",
        cut: Callable[[Weights, int, int], Weights],
    ) -> None:
        super().__init__()
        if not isinstance(layer, QuantLinear):
            reject("layer", "a QuantLinear", type(layer).__name__)
        self._process_group = ProcessGroup.of(group)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        share = cut(layer._weights(), self._process_group.rank, self._process_group.size)
        self.shard = QuantLinear._holding(share.copied_to(next(layer.buffers()).device), layer.activations)


class ColumnParallelLinear(_ParallelLinear):
    """This rank's share of the outputs of `layer`, a QuantLinear, held as `shard`.

    Every rank of `group` passes the same x. The result is this rank's outputs, or with `gather_output` all of
    them. `in_features` and `out_features` are the whole layer's, and gradients flow to x.

    Shares are equal, and must be a multiple of 8 outputs for "gemm" and "gptq", of 4 for "gemv_fast" and of
    32 for "exl2". "gemv" takes any. A split that the layout cannot hold raises, with the reason.
    """

    def __init__(
        self, layer: QuantLinear, group: "dist.ProcessGroup | None" = None, *, gather_output: bool = False
    ) -> None:
        super().__init__(layer, group, column_share)
        self._gathers = gather_output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.shard(self._process_group.fan_out(x))
        return self._process_group.gather(y) if self._gathers else y


class RowParallelLinear(_ParallelLinear):
    """This rank's share of the inputs of `layer`, a QuantLinear, held as `shard`.

    Every rank of `group` passes its share of x, and gets all outputs, summed over the ranks in 16 bits.
    `in_features` and `out_features` are the whole layer's, and gradients flow to x.

    Shares are equal. In the AWQ layouts one is whole groups or an even part of a group, and also a multiple
    of 8 inputs for "gemv" and of 64 for "gemv_fast". For "gptq" it is a multiple of 8; with act-order, or cut
    through a group, its groups are uneven, which costs memory and time. "exl2" cannot be cut this way. A
    split that the layout cannot hold raises, with the reason.
    """

    def __init__(self, layer: QuantLinear, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__(layer, group, row_share)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._process_group.add_up(self.shard(x))
