"""The record of a layout: all that layers, checkpoints, sharding and the tools know about it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kernels_py._base import arguments
from kernels_py._base.arguments import expect_multiple, expect_shape, reject
from kernels_py._build import manifest
from kernels_py._formats.common import Packed, Slabs, ceil_div, check_devices_and_dtypes, slab_slices
from kernels_py._formats.quantize import Quantized, quantize

Bits = int | Sequence[int] | None
GroupSize = int | Mapping[int, int]
Device = torch.device | str | None
Tensors = dict[str, Tensor]  # a layer's, under their names in a checkpoint
Shapes = tuple[tuple[int, ...], ...]


class Layout(ABC):
    """For W [K, N] of any number type. A subclass for each type holds what its packings share."""

    widths: tuple[int, ...]  # of the codes, in bits; a matrix may mix them
    codes = "qweight"  # the tensor that holds them
    # The tensors hold whole multiples of these, and can be cut only between them.
    k_multiple = n_multiple = 1
    # For each tensor that has an axis along N: that axis, and the columns in a step along it.
    column_axes: Mapping[str, tuple[int, int]]
    # If its tensors step along N by a column or by a word of eight: where each of those lies in the word.
    nibble_of_column: Sequence[int] | None = None
    has_g_idx = False  # which lets a group be any rows, and of any size
    has_16_bit_scales = True  # which must suit the activations' dtype
    survives_repacking = False  # whether every bit comes back from another layout; padding may not
    # Its name for `convert --format`, if checkpoints hold it as an AWQ config's "version".
    awq_format: str | None = None
    own_op: str | None = None  # if it is not named after the module

    def __init__(self, name: str) -> None:
        self.name, self.op = name, self.own_op or manifest.LAYOUTS[name].stem
        self.has_grouped_gemm = manifest.LAYOUTS[name].has_grouped_gemm

    @abstractmethod
    def check_layer(self, k: int, n: int, group_size: GroupSize) -> int | None:
        """Raises if it cannot hold such a layer. Gives the rows in a group, if one number states them."""

    @abstractmethod
    def blank(self, k: int, n: int, group_size: GroupSize, device: Device) -> Tensors:
        """Weights that are all zero."""

    @abstractmethod
    def round(self, weight: Tensor, group_size: GroupSize, bits: Bits) -> Tensors:
        """The nearest matrix to `weight` [K, N]."""

    def take_columns(self, tensors: Tensors, start: int, count: int) -> Tensors:
        """Views."""
        return tensors | {
            name: tensors[name].narrow(axis, start // step, count // step)
            for name, (axis, step) in self.column_axes.items()
        }

    def can_join(self, parts: Sequence[Tensors]) -> bool:
        """Along N, given that K, the group size and the dtypes agree."""
        shared = parts[0].keys() - {*self.column_axes, "bias"}
        return all(part[name].equal(parts[0][name]) for part in parts for name in shared)


class Int4Layout(Layout):
    """4-bit integers with a 16-bit scale and a zero point for each group, as qweight, scales and qzeros."""

    widths = (4,)
    word_dtype = torch.int32  # of qweight
    has_offsets = False  # whether qzeros holds -zero * scale, in the scales' dtype, and not int32 words

    @abstractmethod
    def shapes(self, k: int, n: int, group_size: int) -> Shapes:
        """Of qweight, scales and qzeros."""

    @abstractmethod
    def features(self, qweight: Tensor) -> tuple[int, int]:
        """K and N. Rejects a shape that gives none."""

    @abstractmethod
    def encode(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        """From checked codes [K, N], and scales and zero points [groups, N]."""

    @abstractmethod
    def decode(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Quantized:
        """The inverse, from checked tensors, with any strides and any integer dtype."""

    def check_layer(self, k: int, n: int, group_size: GroupSize) -> int:
        expect_multiple("in_features", k, self.k_multiple)
        expect_multiple("out_features", n, self.n_multiple)
        if isinstance(group_size, Mapping):
            reject("group_size", "one number, in any layout but exl2", group_size)
        return self.resolve_group_size(group_size, k)

    def resolve_group_size(self, group_size: int, k: int) -> int:
        return arguments.resolve_group_size(group_size, k)

    def blank(self, k: int, n: int, group_size: GroupSize, device: Device) -> Tensors:
        shapes = self.shapes(k, n, self.check_layer(k, n, group_size))
        dtypes = self.word_dtype, torch.float16, torch.float16 if self.has_offsets else torch.int32
        specs = zip(Packed._fields, shapes, dtypes, strict=True)
        return {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape, dtype in specs}

    def round(self, weight: Tensor, group_size: GroupSize, bits: Bits) -> Tensors:
        if bits not in (None, 4):
            reject("bits", "None or 4, in any layout but exl2", bits)
        k, n = weight.shape
        size = self.check_layer(k, n, group_size)
        if missing := -k % size:  # every group's range holds 0, so these rows change nothing
            weight = torch.nn.functional.pad(weight, (0, 0, 0, missing))
        codes, scales, zeros = quantize(weight, size)
        return self.named(self.pack(codes[:k], scales, zeros), k, size)

    def named(self, packed: Packed, k: int, group_size: int) -> Tensors:
        """A layer's tensors, with its groups in order."""
        return packed._asdict()

    def check(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> tuple[int, int]:
        """The standard op's checks, in its native binding's order. Gives K and N."""
        k, n = self.check_qweight(qweight, scales, qzeros)
        if group_size <= 0 or k % group_size != 0:
            reject("group_size", f"a divisor of K = {k}", group_size)
        _, of_scales, of_qzeros = self.shapes(k, n, group_size)
        expect_shape("scales", scales, of_scales)
        expect_shape("qzeros", qzeros, of_qzeros)
        return k, n

    def check_qweight(self, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> tuple[int, int]:
        check_devices_and_dtypes(qweight, scales, qzeros, self.word_dtype, self.has_offsets)
        k, n = self.features(qweight)
        arguments.expect_matrix_size(k, n)
        return k, n

    def possible_sizes(self, k: int, n: int, scales: Tensor) -> list[int]:
        """The group sizes that fit the shape of `scales`, largest first. Rejects it if none does."""
        sizes = [k // groups for groups in range(1, k + 1) if k % groups == 0]
        if not (sizes := [size for size in sizes if self.shapes(k, n, size)[1] == scales.shape]):
            reject("scales", f"a scale for each group of K = {k}", f"shape {list(scales.shape)}")
        return sizes

    def read_group_size(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> int:
        """Checks the tensors against a checkpoint's group size, or against the only one that fits them."""
        k, n = self.check_qweight(qweight, scales, qzeros)
        if group_size is None:
            if len(sizes := self.possible_sizes(k, n, scales)) > 1:
                reject("group_size", f"one of {sizes[::-1]}, since the shapes fit each of them", None)
            group_size = sizes[0]
        group_size = arguments.resolve_group_size(group_size, k)
        self.check(qweight, scales, qzeros, group_size)
        return group_size

    def count_groups(self, codes: Tensor, scales: Tensor) -> int:
        """Rejects codes that it cannot hold."""
        shape = codes.shape
        if len(shape) != 2 or shape[0] == 0 or shape[0] % self.k_multiple or shape[1] % self.n_multiple:
            of_n = f" and N of {self.n_multiple}" * (self.n_multiple > 1)
            reject("codes", f"shape [K, N] with K a positive multiple of {self.k_multiple}{of_n}", [*shape])
        return arguments.count_groups(scales, shape[0], 2)

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Packed:
        groups = self.count_groups(codes, scales)
        for name, tensor in ("scales", scales), ("zeros", zeros):
            expect_shape(name, tensor, [*codes.shape[:-2], groups, codes.shape[-1]])
        return Packed(*(tensor.contiguous() for tensor in self.encode(codes, scales, zeros)))

    def unpack(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> Quantized:
        size = self.read_group_size(qweight, scales, qzeros, group_size)
        codes, scales, zeros = self.decode(qweight, scales, qzeros, size)
        return Quantized(codes.byte().contiguous(), scales.contiguous(), zeros.byte().contiguous())

    def zero_points(self, tensors: Tensors, group_size: int) -> Tensor:
        """In any order."""
        return self.unpack(tensors["qweight"], tensors["scales"], tensors["qzeros"], group_size).zeros

    def group_size_in_a_call(self, k: int, scales: Tensor, group_size: int) -> int:
        """For checked arguments of its op, which may let the caller leave it out."""
        return group_size

    def slabs(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Slabs:
        """W in float32, a run of columns at a time."""
        (k, n), tensors = self.features(qweight), Packed(qweight, scales, qzeros)._asdict()
        for run in slab_slices(n, k, qweight.device, max(8, self.n_multiple)):
            part = self.take_columns(tensors, run.start, run.stop - run.start)
            codes, steps, zeros = self.decode(**part, group_size=group_size)
            centred = codes.float().unflatten(0, (-1, group_size)).sub_(zeros[:, None])
            yield run, centred.mul_(steps[:, None].float()).flatten(0, 1)

    def take_rows(self, tensors: Tensors, group_size: int, rows: slice) -> tuple[Tensors, int]:
        """Also gives the result's group size. Without a g_idx, `rows` are whole groups or lie in one."""
        groups = slice(rows.start // group_size, ceil_div(rows.stop, group_size))
        packed = self.slice_rows(
            Packed(*(tensors[name] for name in Packed._fields)), group_size, rows, groups
        )
        return packed._asdict(), min(group_size, rows.stop - rows.start)

    def slice_rows(self, packed: Packed, group_size: int, rows: slice, groups: slice) -> Packed:
        """An override can return views, so that a rank reads only its own share of a file."""
        codes, scales, zeros = self.decode(*packed, group_size)
        return self.encode(codes[rows], scales[groups], zeros[groups])
