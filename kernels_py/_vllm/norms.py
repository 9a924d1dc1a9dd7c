"""Replaces each RMSNorm of a residual stream that one of our matmuls has added to.

Inductor adds up the stream again in each kernel that reads it, in fp32, and rounds only what leaves the
graph. So does this, since rounding after every addition moves log-probabilities away from stock vLLM's.
"""

import operator
from typing import Any

import torch
from torch import fx

from kernels_py._ops import norm as _norm  # noqa: F401  (it defines the op)
from kernels_py._vllm.nodes import MATMULS, insert_pair, kind_of, reshaped, unshaped

_NORM_OF_SUM = torch.ops.awq_kernels.rms_norm_of_sum.default
_ADD = torch.ops.aten.add.Tensor
_MOST_TERMS = 3  # a block's input, its attention and its MLP
# With the number of tensors that each adds. vLLM's models add in their norm, and transformers' before it.
_NORMS = {"vllm_ir.rms_norm.default": 1, "vllm_ir.fused_add_rms_norm.default": 2}


def fuse_norms(graph: fx.Graph) -> None:
    stored: set[fx.Node] = set()
    # From the last, so that a sum which only the next norm reads has no users left, and is never stored.
    for norm in reversed([node for node in graph.nodes if _is_a_plain_norm(node)]):
        terms = _terms_of(list(norm.args[: _NORMS[str(norm.target)]]), stored) if norm.users else []
        if len(terms) > 1 and any(unshaped(term).target in MATMULS for term in terms):
            _replace(graph, norm, terms)
            stored.update(map(unshaped, terms))
            graph.eliminate_dead_code()


def _is_a_plain_norm(node: fx.Node) -> bool:
    if (count := _NORMS.get(str(node.target))) is None or node.kwargs:
        return False
    weight, _eps, *variance_size = node.args[count:]
    return (
        (kind := kind_of(node.args[0])) is not None
        and kind_of(node.args[count - 1]) == kind
        and kind_of(weight) == ([], *kind[1:])
        and not any(variance_size)
    )


def _addends(node: Any) -> list[Any]:
    """The two tensors that it is the sum of, or none."""
    source = node.args[0] if node.target is operator.getitem and node.args[1] == 1 else None
    if source and _is_a_plain_norm(source):
        return list(source.args[:2])
    is_a_sum = node.target is _ADD and not node.kwargs
    return list(node.args) if is_a_sum and all(kind_of(each) == kind_of(node) for each in node.args) else []


def _terms_of(terms: list[Any], stored: set[fx.Node]) -> list[Any]:
    """With each sum opened up, unless a later norm reads it whole anyway."""
    for place, term in enumerate(map(unshaped, terms)):
        if len(terms) < _MOST_TERMS and term not in stored and (addends := _addends(term)):
            return _terms_of([*addends, *terms[:place], *terms[place + 1 :]], stored)
    return terms


def _replace(graph: fx.Graph, norm: Any, terms: list[Any]) -> None:
    x, count = norm.args[0], _NORMS[str(norm.target)]
    if count == 1:
        norms, sums = [norm], [x]
        readers = [user for user in x.users if user > norm]
    else:
        norms, sums = ([user for user in norm.users if user.args[1] == place] for place in (0, 1))
        readers = [user for total in sums for user in total.users]
    with graph.inserting_before(norm):
        inputs = [*(reshaped(graph, term, x) for term in terms), None][:_MOST_TERMS]
        shapes = (shape := x.meta["val"].shape), shape if readers else [0]
        arguments = *inputs, *norm.args[count : count + 2], bool(readers)
        normed, total = insert_pair(graph, _NORM_OF_SUM, x, shapes, *arguments)
    for node in norms:
        node.replace_all_uses_with(normed)
    for node in sums:
        node.replace_all_uses_with(total, readers.__contains__)
