"""What the Inductor passes ask of a graph's nodes, and how they add one."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from kernels_py._ops import matmul as _matmul  # noqa: F401  (these define the ops)
from kernels_py._ops import tiled as _tiled  # noqa: F401

# With the number of their arguments before the epilogue's.
MATMULS: dict[object, int] = {
    torch.ops.awq_kernels.awq_gemm.default: 4,
    torch.ops.awq_kernels.tiled_gemm.default: 8,
}
RESHAPE = torch.ops.aten.reshape.default


def kind_of(node: object) -> tuple[list[str], int, torch.dtype] | None:
    """Of a tensor's node: its rows, whatever axes of 1 it has, its width and its dtype."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or value.dim() == 0 or not isinstance(value.shape[-1], int):
        return None
    # As text, since comparing symbolic sizes would add guards.
    return [str(size) for size in value.shape[:-1] if str(size) != "1"], value.shape[-1], value.dtype


def unshaped(node: Any) -> Any:
    """The node before any reshapes that only add or drop axes of 1."""
    while node.target is RESHAPE and kind_of(node.args[0]) == kind_of(node):
        node = node.args[0]
    return node


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Within it, tensors are real."""
    with unset_fake_temporarily(), _disable_current_modes():
        yield


def probe(rows: int, width: int, seed: int = 0) -> Tensor:
    values = (
        2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed), device="cpu").double()
    )
    values[0] *= 1000  # which shows a clamp
    return values


def agree(got: Tensor, expected: Tensor) -> bool:
    return got.double().allclose(expected.double(), rtol=1e-4, atol=1e-6)


def insert_pair(
    graph: fx.Graph, target: Any, like: fx.Node, shapes: Sequence[Any], *arguments: Any
) -> list[fx.Node]:
    """The results of an op that gives two, with the dtype of `like`."""
    pair = graph.call_function(target, arguments)
    pair.meta["val"] = tuple(map(like.meta["val"].new_empty, shapes))
    results = [graph.call_function(operator.getitem, (pair, place)) for place in (0, 1)]
    for result, value in zip(results, pair.meta["val"], strict=True):
        result.meta["val"] = value
    return results


def reshaped(graph: fx.Graph, node: fx.Node, like: fx.Node) -> fx.Node:
    sizes = like.meta["val"].shape
    result = graph.call_function(RESHAPE, (node, [size if isinstance(size, int) else -1 for size in sizes]))
    result.meta["val"] = like.meta["val"].new_empty(sizes)
    return result
