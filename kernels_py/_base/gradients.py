"""The kernels have no backward pass: their callers ask whether one may follow, and report their writes."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch


def needs_gradient(*tensors: torch.Tensor) -> bool:
    for tensor in tensors:  # on every layer's path, where any() over a generator is much slower
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_autocast(x: torch.Tensor) -> bool:
    """The first test spares every layer the cost of naming its device."""
    return torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _refuse_backward(writer: str) -> NoReturn:
    raise RuntimeError(
        f"{writer} wrote in place into a tensor that requires a gradient, and has no backward pass. "
        "Call it under torch.no_grad(), or on a detached copy"
    )


class _Overwritten(torch.autograd.Function):
    """Ends a tensor's history, which describes the values that it had before."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, writer: str) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.writer = writer
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        _refuse_backward(ctx.writer)


def record_writes(writer: str, outputs: Sequence[torch.Tensor]) -> None:
    """Makes a backward pass raise if it needs the old values of `outputs`, or runs through the new ones."""
    if torch.compiler.is_compiling():  # the compiled graph counts its own writes
        if needs_gradient(*outputs):
            _refuse_backward(writer)  # which ends the graph here, or fails it under fullgraph=True
        return
    torch._C._increment_version(outputs)
    for output in outputs:
        if output.requires_grad and torch.is_grad_enabled():
            whole = output if output._base is None else output._base
            if not whole.is_leaf:
                _Overwritten.apply(whole, writer)
