"""A gate's columns in turn with its factors', as the matmul's epilogue takes them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernels_py._formats.quantize import MAX_CODE, Quantized
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.weights import Weights, can_join


def comes_apart_again(layout: str) -> bool:
    """Whether `every_other_column` takes it."""
    return layout in TILED_LAYOUTS or LAYOUTS[layout].nibble_of_column is not None


def interleave_columns(even: Weights, odd: Weights) -> Weights:
    """It shares no tensor with them."""
    if even.layout not in INT4_LAYOUTS | TILED_LAYOUTS or even.n != odd.n or not can_join([even, odd]):
        raise ValueError(
            "only layers of one layout other than exl2 can be interleaved, with the same features, "
            "group size, act-order, dtypes and device, and both with a bias or neither"
        )

    if nibbles := LAYOUTS[even.layout].nibble_of_column:
        return _interleave_words(even, odd, nibbles)

    def in_turn(*pair: Tensor) -> Tensor:
        return torch.stack(pair, -1).flatten(-2)

    if even.layout in TILED_LAYOUTS:
        return even._replace(n=2 * even.n, tensors=_rearrange_tiles([even, odd], in_turn))

    record = INT4_LAYOUTS[even.layout]

    def decoded(held: dict[str, Tensor]) -> Quantized:
        scales, qzeros = held["scales"], held["qzeros"]
        if record.has_offsets:  # which need not be any zero point's, so they go round the decoding
            scales, qzeros = torch.ones_like(scales), torch.zeros_like(qzeros)
        return record.decode(held["qweight"], scales, qzeros, even.group_size)

    packed = record.encode(*map(in_turn, decoded(even.tensors), decoded(odd.tensors)))
    tensors = {name: tensor.contiguous() for name, tensor in packed._asdict().items()}
    if record.has_offsets:
        tensors |= {name: in_turn(even.tensors[name], odd.tensors[name]) for name in ("scales", "qzeros")}
    for name in even.tensors.keys() - tensors.keys():
        own = even.tensors[name]
        tensors[name] = in_turn(own, odd.tensors[name]) if name == "bias" else own.clone()
    return even._replace(n=2 * even.n, tensors=tensors)


def _rearrange_tiles(parts: Sequence[Weights], rearrange: Callable[..., Tensor]) -> dict[str, Tensor]:
    """As `Tiled.rearranged`. A word of 8-bit codes lies within a column, so those need no unpacking."""
    tiled, held = TILED_LAYOUTS[parts[0].layout], [part.tensors for part in parts]
    if tiled.bits != 8:
        return tiled.rearranged(held, rearrange)
    tensors = {
        name: rearrange(*(each[name] for each in held)).contiguous()
        for name in _axes_of(parts[0])
        if name != "qweight"
    }
    # The words are (stage, octet, step, quad, lane, fragment), and a column is (octet, quad, fragment).
    by_column = (each["qweight"].unflatten(2, (8, 2, 4, 4)).permute(0, 2, 4, 1, 3, 5) for each in held)
    words = rearrange(*(each.flatten(3) for each in by_column)).unflatten(3, (-1, 2, 4))
    qweight = words.permute(0, 3, 1, 4, 2, 5).flatten(2).contiguous()
    return {"qweight": qweight, **tensors, "order": held[0]["order"].clone()}


def _axes_of(weights: Weights) -> dict[str, tuple[int, int]]:
    axes = {**LAYOUTS[weights.layout].column_axes, "bias": (0, 1)}
    return {name: axes[name] for name in weights.tensors if name in axes}


def _gather_nibbles(sources: Sequence[tuple[Tensor, int]], nibbles: Sequence[int]) -> Tensor:
    """Words whose columns are those columns of other words."""
    gathered = torch.zeros_like(sources[0][0], memory_format=torch.contiguous_format)
    for nibble, (words, column) in zip(nibbles, sources, strict=True):
        gathered |= (words >> 4 * nibbles[column]).bitwise_and_(MAX_CODE).bitwise_left_shift_(4 * nibble)
    return gathered


def _interleave_words(even: Weights, odd: Weights, nibbles: Sequence[int]) -> Weights:
    """Without unpacking, which would take eight times the memory."""
    axes = _axes_of(even)
    tensors = {name: tensor.clone() for name, tensor in even.tensors.items() if name not in axes}
    for name, (axis, step) in axes.items():
        pair = [even.tensors[name], odd.tensors[name]]
        if step > 1:
            pair = [
                _gather_nibbles([(pair[i % 2], first + i // 2) for i in range(8)], nibbles)
                for first in (0, 4)
            ]
        tensors[name] = torch.stack(pair, axis + 1).flatten(axis, axis + 1)
    return even._replace(n=2 * even.n, tensors=tensors)


def every_other_column(weights: Weights, first: int) -> Weights:
    """One of the two that were interleaved."""
    if weights.layout in TILED_LAYOUTS:
        taken = _rearrange_tiles([weights], lambda columns: columns[..., first::2])
        return weights._replace(n=weights.n // 2, tensors=taken)
    tensors, nibbles = dict(weights.tensors), LAYOUTS[weights.layout].nibble_of_column
    assert nibbles
    for name, (axis, step) in _axes_of(weights).items():
        pair = tensors[name].unflatten(axis, (-1, 2)).unbind(axis + 1)
        sources = [(pair[i // 4], i % 4 * 2 + first) for i in range(8)]
        tensors[name] = _gather_nibbles(sources, nibbles) if step > 1 else pair[first]
    return weights._replace(n=weights.n // 2, tensors=tensors)
