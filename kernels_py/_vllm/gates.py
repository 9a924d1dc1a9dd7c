"""Moves a matmul's gated activation into its epilogue."""

from typing import Any

import torch
from torch import fx

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._formats.fusion import GATES, NO_FUSION, Fusion
from kernels_py._vllm.nodes import MATMULS, RESHAPE, agree, kind_of, probe, probing, reshaped

_KEEP_THE_VALUES = RESHAPE, torch.ops.prims.convert_element_type.default
_ALONG_AN_AXIS = torch.ops.aten.slice.Tensor, torch.ops.aten.cat.default
_MOST_STEPS = 40


def fuse_gates(graph: fx.Graph) -> None:
    for matmul in [node for node in graph.nodes if _is_a_bare_matmul(node)]:
        _fuse_gate(graph, matmul)


def _is_a_bare_matmul(node: fx.Node) -> bool:
    if (count := MATMULS.get(node.target)) is None or node.kwargs:
        return False
    return node.args[count : count + len(NO_FUSION)] in ((), NO_FUSION)


def _with_gate(matmul: fx.Node, gate: int) -> tuple[Any, ...]:
    """Its arguments, which may end with the mode of its activations."""
    count = MATMULS[matmul.target]
    return *matmul.args[:count], *Fusion(gate=gate), *matmul.args[count + len(NO_FUSION) :]


def _fuse_gate(graph: fx.Graph, matmul: fx.Node) -> None:
    """Activations are known by what they compute, since each torch decomposes them in its own way."""
    if (kind := kind_of(matmul)) is None:
        return
    (rows, width, dtype), steps, live = kind, [matmul], {matmul}
    while len(live) > 1 or kind_of(steps[-1]) != (rows, width // 2, dtype):
        waiting = {user for node in live for user in node.users} - set(steps)
        ready = [node for node in waiting if _works_on_each_row(node, rows, steps)]
        if not ready or len(steps) > _MOST_STEPS:
            return
        steps.append(min(ready))
        live = {node for node in steps if not set(node.users) <= set(steps)}
    if not (gate := _gate_computed_by(steps, width)):
        return
    with graph.inserting_before(steps[-1]):
        gated = graph.create_node("call_function", matmul.target, _with_gate(matmul, gate))
        gated.meta["val"] = (y := matmul.meta["val"]).new_empty(y.shape[0], width // 2)
        steps[-1].replace_all_uses_with(reshaped(graph, gated, steps[-1]))


def _works_on_each_row(node: fx.Node, rows: list[str], known: list[fx.Node]) -> bool:
    """And takes nothing but `known` nodes."""
    if (kind := kind_of(node)) is None or kind[0] != rows:
        return False
    if node.target in _KEEP_THE_VALUES:
        return node.args[0] in known and kind[2] in FLOAT_DTYPES_AND_FP32
    if node.target in _ALONG_AN_AXIS:
        is_local = node.args[1:2] in ((-1,), (node.meta["val"].dim() - 1,))
    else:
        is_local = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_local and set(node.all_input_nodes) <= set(known)


def _gate_computed_by(steps: list[fx.Node], width: int) -> int:
    """Its number in GATES, or 0."""
    with probing():
        y = probe(2, width)
        values: dict[fx.Node, Any] = {steps[0]: y}
        for node in steps[1:]:
            call: Any = node.target
            (first, *others), options = fx.node.map_arg((node.args, node.kwargs), values.get)
            others[:1] = [-1] if call in _ALONG_AN_AXIS else others[:1]
            values[node] = first if call in _KEEP_THE_VALUES else call(first, *others, **options)
        for gate in range(1, len(GATES)):
            if agree(values[steps[-1]], Fusion(gate=gate).apply(y)):
                return gate
    return 0
