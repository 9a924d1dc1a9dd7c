"""What the Inductor passes ask of a graph's nodes, and how they add one."""

from typing import Any

import torch
from torch import Tensor, fx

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


def insert(graph: fx.Graph, target: Any, like: fx.Node, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = (value := like.meta["val"]).new_empty(value.shape)
    return node


def reshaped(graph: fx.Graph, node: fx.Node, like: fx.Node) -> fx.Node:
    shape = [size if isinstance(size, int) else -1 for size in like.meta["val"].shape]
    return insert(graph, RESHAPE, like, node, shape)
