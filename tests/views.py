"""The same values with other strides and alignments. What lies between them is NaN or all ones."""

from support import amid_poison


def cut_from_larger(tensor, axis, before, after, step=1):
    axis, shape = axis % tensor.dim(), list(tensor.shape)
    length, shape[axis] = step * shape[axis], before + step * shape[axis] + after
    larger = tensor.new_full(shape, float("nan") if tensor.is_floating_point() else -1)
    return larger[(slice(None),) * axis + (slice(before, before + length, step),)].copy_(tensor)


def column_major(tensor):
    backwards = list(reversed(range(tensor.dim())))
    return amid_poison(tensor.permute(backwards)).permute(backwards)


VIEWS = {
    "aligned-columns": lambda t: cut_from_larger(t, -1, 8, 16),
    "ragged-pitch": lambda t: cut_from_larger(t, -1, 0, 3),
    "middle-columns": lambda t: cut_from_larger(t, -1, 3, 5),
    "every-other-column": lambda t: cut_from_larger(t, -1, 0, 0, 2),
    "every-other-row": lambda t: cut_from_larger(t, 0, 0, 0, 2),
    "part-of-the-second-axis": lambda t: cut_from_larger(t, 1, 1, 1),
    "column-major": column_major,
    "unaligned": lambda t: amid_poison(t, 1),
}
