"""Stacks: Weights whose tensors have a leading axis of experts, and whose K and N are one expert's."""

from collections.abc import Iterator

from kernels_py._formats.interleave import interleave_columns
from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import Weights

_WEIGHTS_PER_PASS = 1 << 26  # repacked at once, which takes several bytes for each


def passes(experts: int, weights_in_each: int) -> Iterator[slice]:
    """Small experts go many at a time, or launches would bind loading."""
    step = max(1, _WEIGHTS_PER_PASS // weights_in_each)
    return (slice(start, min(start + step, experts)) for start in range(0, experts, step))


def part_of(stack: Weights, index: int | slice) -> Weights:
    """Views: one expert's matrix, or a shorter stack."""
    return stack._replace(tensors={name: tensor[index] for name, tensor in stack.tensors.items()})


def as_a_stack(weights: Weights, count: int = 1) -> Weights:
    """Views of so many experts that lie side by side along N. They share any tensor without columns."""
    axes = _column_axes(weights)
    tensors = {
        name: tensor.unflatten(axes[name], (count, -1)).movedim(axes[name], 0)
        if name in axes
        else tensor.expand(count, *tensor.shape)
        for name, tensor in weights.tensors.items()
    }
    return weights._replace(n=weights.n // count, tensors=tensors)


def blank_stack(experts: int, like: Weights) -> Weights:
    return like._replace(tensors={n: t.new_empty(experts, *t.shape[1:]) for n, t in like.tensors.items()})


def overwrite(target: Weights, source: Weights) -> None:
    for name, tensor in source.tensors.items():
        target.tensors[name].copy_(tensor)


def interleave_halves(stack: Weights) -> None:
    """In place: each expert's gate, and then its factors, become their columns in turn."""
    axes = _column_axes(stack)
    for run in passes(len(stack.tensors["qweight"]), 4 * stack.k * stack.n):  # tiles are unpacked for it
        part, count, halves = part_of(stack, run), run.stop - run.start, []
        for half in 0, 1:
            side_by_side = {
                name: part.tensors[name].chunk(2, axis + 1)[half].movedim(0, axis).flatten(axis, axis + 1)
                for name, axis in axes.items()
            }
            shared = {name: t[0] for name, t in part.tensors.items() if name not in axes}
            halves.append(stack._replace(n=count * stack.n // 2, tensors=side_by_side | shared))
        mixed = as_a_stack(interleave_columns(*halves), count)
        overwrite(part, mixed._replace(tensors={name: mixed.tensors[name] for name in axes}))


def _column_axes(weights: Weights) -> dict[str, int]:
    axes = {name: axis for name, (axis, _) in LAYOUTS[weights.layout].column_axes.items()}
    return axes | {"bias": 0} if "bias" in weights.tensors else axes
