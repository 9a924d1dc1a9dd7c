"""Replaces the rotation of the queries and keys that one of our matmuls gives, joined with the values.

It is known by what it computes, since each vLLM and each torch spell it in their own way.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._ops.rotary import rotated
from kernels_py._vllm.nodes import (
    MATMULS,
    RESHAPE,
    agree,
    insert_pair,
    kind_of,
    probe,
    probing,
    reshaped,
    unshaped,
)

_ATEN, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default
_ROTATE_JOINED = torch.ops.awq_kernels.rotate_joined.default
_SPLIT = _ATEN.split_with_sizes.default
# With the place of their axis, which must be the last.
_ALONG_AN_AXIS = {_ATEN.slice.Tensor: 1, _ATEN.cat.default: 1, _ATEN.split.Tensor: 2, _SPLIT: 2}
_PROBED_ROWS, _MOST_STEPS = 3, 60


def fuse_rotations(graph: fx.Graph) -> None:
    splits: list[Any] = graph.find_nodes(op="call_function", target=_SPLIT)
    for split in splits:
        y, widths = unshaped(split.args[0]), split.args[1]
        if y.target not in MATMULS or len(widths) != 3 or not _is_along_the_last_axis(split):
            continue
        with probing():
            values = _Values(y)
            q, k = (values.rotation_of(split, part) for part in (0, 1))
        if q and k:
            table, positions = _lookup(values.angles[0])
            _replace(graph, y, table, positions, [q, k], widths[:2])


def _replace(
    graph: fx.Graph, y: Any, table: Any, positions: Any, rotations: list[fx.Node], widths: list[int]
) -> None:
    size, rows = table.meta["val"].shape[1], y.meta["val"].shape[0]
    with graph.inserting_before(min(rotations)):
        arguments = positions, y, *(width // size for width in widths), table
        results = insert_pair(graph, _ROTATE_JOINED, y, [(rows, width) for width in widths], *arguments)
        results = [reshaped(graph, result, old) for result, old in zip(results, rotations, strict=True)]
    for old, result in zip(rotations, results, strict=True):
        old.replace_all_uses_with(result)


def _lookup(node: Any) -> tuple[Any, ...]:
    """The table and the positions, if it takes rows from a table that the graph was given."""
    if node.target is _ATEN.index.Tensor and len(node.args[1]) == 1:
        table, [positions] = node.args
    elif node.target is _ATEN.index_select.default and node.args[1] == 0:
        table, _, positions = node.args
    else:
        return ()
    indices = positions.meta["val"]
    is_plain = table.meta["val"].dim() == 2 and (indices.dim(), indices.dtype) == (1, torch.int64)
    return (table, positions) if is_plain and table.op in ("placeholder", "get_attr") else ()


def _is_along_the_last_axis(node: Any) -> bool:
    source = node.all_input_nodes[0]
    last = source.meta["val"].dim() - 1
    place = _ALONG_AN_AXIS[node.target]
    return kind_of(source) is not None and node.args[place : place + 1] in ((-1,), (last,))


class _Values:
    """What the nodes after a matmul give for a few random rows of it, and of one table's angles."""

    def __init__(self, y: fx.Node) -> None:
        rows, width = y.meta["val"].shape
        self._y, self._rows = y, rows if isinstance(rows, int) else _PROBED_ROWS
        self._known: dict[fx.Node, Any] = {y: probe(self._rows, width)}
        self.angles: list[fx.Node] = []

    def rotation_of(self, split: fx.Node, part: int) -> fx.Node | None:
        """The first node that holds that part with each head rotated whole, by halves."""
        waiting = {user for user in split.users if user.args[1] == part}
        for _ in range(_MOST_STEPS):
            if not waiting:
                break
            waiting.remove(node := min(waiting))
            if (value := self._of(node)) is not None:
                if self._is_rotation(node, value, self._of(split)[part].flatten(0, -2)):
                    return node
                waiting |= set(node.users)
        return None

    def _is_rotation(self, node: fx.Node, value: Any, heads: Tensor) -> bool:
        if not self.angles or not isinstance(value, Tensor) or value.numel() != heads.numel():
            return False
        angles = self._known[self.angles[0]]
        return (
            node.meta["val"].dtype == self._y.meta["val"].dtype
            and heads.shape[1] % angles.shape[1] == angles.shape[1] % 2 == 0
            and agree(value.flatten(), rotated(heads, angles.shape[1], angles[:, None]).flatten())
        )

    def _of(self, node: fx.Node) -> Any:
        """None if it takes anything else, or does not treat every row alike."""
        if node not in self._known:
            self._known[node] = self._angles_for(node) if _lookup(node) else self._computed(node)
        return self._known[node]

    def _angles_for(self, node: fx.Node) -> Tensor | None:
        own, of_y = kind_of(node), kind_of(self._y)
        if self.angles or own is None or of_y is None or own[::2] != of_y[::2]:
            return None
        self.angles.append(node)
        return probe(self._rows, own[1], seed=1)

    def _computed(self, node: Any) -> Any:
        call, result = node.target, node.meta.get("val")
        is_pointwise = torch.Tag.pointwise in getattr(call, "tags", ())
        if call in (RESHAPE, _ATEN.unsqueeze.default):
            shape = [size if isinstance(size, int) else -1 for size in result.shape]
            source = self._of(node.args[0]) if shape.count(-1) <= 1 else None
            return None if source is None else source.reshape(shape)
        if call is _CONVERT:
            dtypes = {node.args[0].meta["val"].dtype, result.dtype}
            return self._of(node.args[0]) if dtypes <= set(FLOAT_DTYPES_AND_FP32) else None
        if not (
            is_pointwise
            or call is operator.getitem
            or (call in _ALONG_AN_AXIS and _is_along_the_last_axis(node))
        ):
            return None
        if any(self._of(source) is None for source in node.all_input_nodes):
            return None
        arguments, options = fx.node.map_arg((node.args, node.kwargs), self._of)
        return call(*arguments, **options)
