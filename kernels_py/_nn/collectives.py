"""What tensor parallelism exchanges, with gradients for a loss that every rank computes alike."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kernels_py._base.gradients import needs_gradient


class ProcessGroup(NamedTuple):
    group: "dist.ProcessGroup | None"
    rank: int
    size: int

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> "ProcessGroup":
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "tensor parallelism needs a process group: start the program with torchrun, "
                "and call torch.distributed.init_process_group() first"
            )
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

    def fan_out(self, x: Tensor) -> Tensor:
        """Marks an input that every rank uses for its own columns."""
        return _FanOut.apply(x, self.group) if needs_gradient(x) else x

    def add_up(self, y: Tensor) -> Tensor:
        """May overwrite `y`."""
        if needs_gradient(y):
            total: Tensor = _AddUp.apply(y, self.group)
            return total
        dist.all_reduce(y, group=self.group)
        return y

    def gather(self, y: Tensor) -> Tensor:
        """Joins the ranks' last axes."""
        parts = [torch.empty_like(y, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, y.detach().contiguous(), group=self.group)
        parts[self.rank] = y
        return torch.cat(parts, -1)


def _sum_of(tensor: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_of(gradient, ctx.group), None


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        return _sum_of(y, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
