"""Whether elements share memory, decided exactly. awq_ext/bindings/overlap.cpp does the same for CUDA."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

# Slices of a dense tensor take a few steps an axis. Strides that take more than this count as overlapping.
MOST_STEPS = 10_000


class Term(NamedTuple):
    """`stride` times any integer from `least` to `most`."""

    stride: int
    least: int
    most: int


def _can_sum_to(target: int, terms: Iterable[Term]) -> bool:
    merged: dict[int, tuple[int, int]] = {}
    for stride, least, most in terms:
        low, high = merged.get(stride, (0, 0))
        merged[stride] = low + least, high + most
    ordered = [Term(stride, *merged[stride]) for stride in sorted(merged, reverse=True) if stride > 0]
    steps = 0

    def search(rest: int, terms: list[Term]) -> bool:
        nonlocal steps
        if not terms:
            return rest == 0
        (stride, least, most), *smaller = terms
        low, high = sum(t.stride * t.least for t in smaller), sum(t.stride * t.most for t in smaller)
        for count in range(max(least, -((high - rest) // stride)), min(most, (rest - low) // stride) + 1):
            steps += 1
            if steps > MOST_STEPS or search(rest - count * stride, smaller):
                return True
        return False

    return search(target, ordered)


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the last index of each axis that has several elements."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size - 1) for stride, size in pairs if size > 1]


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = _axes(tensor)
    # Two different indices first differ on some axis.
    return any(
        _can_sum_to(0, [Term(stride, 1, last), *(Term(each, -end, end) for each, end in axes[first + 1 :])])
        for first, (stride, last) in enumerate(axes)
    )


def overlap(a: Tensor, b: Tensor) -> bool:
    if a.numel() == 0 or b.numel() == 0:
        return False
    if a.is_contiguous() and b.is_contiguous():  # spares a decoding step the search
        return -b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes
    terms = [Term(stride, 0, last) for stride, last in _axes(a)]
    terms += [Term(stride, -last, 0) for stride, last in _axes(b)]
    return _can_sum_to(b.data_ptr() - a.data_ptr(), [*terms, Term(1, 1 - b.itemsize, a.itemsize - 1)])
