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
    """This rank's share of `layer`'s outputs. Every rank passes the same x.

    The result is that share, or with `gather_output` all of the outputs.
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
    """This rank's share of `layer`'s inputs. Every rank passes its share of x, and gets the whole result."""

    def __init__(self, layer: QuantLinear, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__(layer, group, row_share)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._process_group.add_up(self.shard(x))
