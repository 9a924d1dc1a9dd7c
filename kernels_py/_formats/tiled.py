"""The layouts that 8, 3 and 2-bit integers, FP8 and FP4 are repacked into. They differ in their number type.

Each has `qweight`, `scales` that are relative to its float32 `column_scales`, and an `order`, which is empty
or gives the column of x that each row meets.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from kernels_py._base.arguments import expect_multiple, reject
from kernels_py._formats import numbers
from kernels_py._formats.common import Slabs, ceil_div, slab_slices
from kernels_py._formats.layout import Bits, Device, GroupSize, Layout, Tensors
from kernels_py._formats.numbers import E2M1, E8M0_BIAS, FP8, Unpacked
from kernels_py._formats.tiled_codes import STAGE, tile, untile

_DEFAULT_GROUP_SIZE = 128  # QuantLinear's
_TOP_EXPONENT = 6  # relative scales lie below 2^6, so that float16 holds any code times one
_FP8_NAN = 0x7F


class Tiled(Layout):
    n_multiple, own_op, has_16_bit_scales = 8, "tiled_gemm", False
    block = 0  # the rows that share a scale, if the number type fixes them

    def __init__(self, name: str) -> None:
        super().__init__(name)
        [self.bits] = self.widths
        self.column_axes = {"qweight": (1, 8), "scales": (1, 4 if self.block else 1), "column_scales": (0, 1)}

    @abstractmethod
    def quantize(self, weight: Tensor, group_size: int) -> Unpacked:
        """Rounds to nearest."""

    @abstractmethod
    def _relative(self, values: Unpacked) -> tuple[Tensor, Tensor]:
        """Its `scales` with N as the last axis, and its `column_scales`. Rejects what it cannot hold."""

    @abstractmethod
    def _absolute(self, codes: Tensor, scales: Tensor, column_scales: Tensor) -> Unpacked:
        """The inverse."""

    @abstractmethod
    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        """In float32, of codes [groups, rows, N] and their relative scales [groups, 1, N]."""

    def check_layer(self, k: int, n: int, group_size: GroupSize) -> int:
        expect_multiple("in_features", k, self.k_multiple)
        expect_multiple("out_features", n, self.n_multiple)
        if self.block and group_size not in (self.block, _DEFAULT_GROUP_SIZE):
            reject("group_size", f"{self.block}, which the {self.name} layout fixes", group_size)
        if isinstance(group_size, Mapping) or (group_size <= 0 and group_size != -1):
            reject("group_size", "-1 or a positive number", group_size)
        return self.block or (k if group_size == -1 else min(group_size, k))

    def shapes(self, k: int, n: int, group_size: int) -> tuple[list[int], list[int]]:
        """Of qweight and scales."""
        stages = ceil_div(k, STAGE)
        of_scales = [stages, n // 4, STAGE // self.block] if self.block else [ceil_div(k, group_size), n]
        return [stages, n // 8, 32 * self.bits], of_scales

    def blank(self, k: int, n: int, group_size: GroupSize, device: Device) -> Tensors:
        shapes = *self.shapes(k, n, self.check_layer(k, n, group_size)), [n], [0]
        return {
            name: torch.zeros(
                shape, dtype=torch.float32 if name == "column_scales" else torch.int32, device=device
            )
            for name, shape in zip(("qweight", "scales", "column_scales", "order"), shapes, strict=True)
        }

    def round(self, weight: Tensor, group_size: GroupSize, bits: Bits) -> Tensors:
        if bits not in (None, self.bits):
            reject("bits", f"None or {self.bits}, in the {self.name} layout", bits)
        return self.encode(
            self.quantize(weight, self.check_layer(weight.shape[0], weight.shape[1], group_size))
        )

    def encode(self, values: Unpacked) -> Tensors:
        scales, column_scales = self._relative(values)
        if not column_scales.isfinite().all():
            raise ValueError("its scales hold NaN or infinity")
        plain = {"qweight": values.codes, "scales": scales, "column_scales": column_scales}
        return self._tiled(plain) | {"order": column_scales.new_empty(0, dtype=torch.int32)}

    def decode(self, tensors: Tensors, k: int) -> Unpacked:
        plain = self._plain(tensors)
        scales = plain["scales"][: k // self.block] if self.block else plain["scales"]
        return self._absolute(plain["qweight"][:k], scales, plain["column_scales"])

    def _plain(self, tensors: Tensors) -> Tensors:
        """Those that have columns, with N as the last axis. The padding stays."""
        scales = tensors["scales"]
        if self.block:
            stages, quads, blocks = scales.shape
            by_quad = scales.contiguous().view(torch.uint8).view(stages, quads, blocks, 4)
            scales = by_quad.transpose(1, 2).reshape(stages * blocks, 4 * quads)
        codes = untile(tensors["qweight"], self.bits)
        return {"qweight": codes, "scales": scales, "column_scales": tensors["column_scales"]}

    def _tiled(self, plain: Tensors) -> Tensors:
        scales = plain["scales"]
        if self.block:
            blocks = STAGE // self.block
            padded = torch.nn.functional.pad(scales, (0, 0, 0, -len(scales) % blocks))
            by_quad = padded.unflatten(1, (-1, 4)).unflatten(0, (-1, blocks)).transpose(1, 2)
            scales = by_quad.contiguous().view(torch.int32).squeeze(3)
        codes, column_scales = tile(plain["qweight"], self.bits), plain["column_scales"].contiguous()
        return {"qweight": codes, "scales": scales.contiguous(), "column_scales": column_scales}

    def rearranged(self, parts: Sequence[Tensors], rearrange: Callable[..., Tensor]) -> Tensors:
        """`rearrange` takes a tensor of each part, with a column in each place of its last axis."""
        plain = [self._plain(part) for part in parts]
        tensors = self._tiled({name: rearrange(*(each[name] for each in plain)) for name in plain[0]})
        bias = {"bias": rearrange(*(part["bias"] for part in parts))} if "bias" in parts[0] else {}
        return tensors | bias | {"order": parts[0]["order"].clone()}

    def take_rows(self, tensors: Tensors, group_size: int, rows: slice) -> tuple[Tensors, int]:
        if len(tensors["order"]):
            raise ValueError(
                f"the inputs of a layer with act-order can be split only in 4 bits, not {self.name}"
            )
        plain, groups = self._plain(tensors), slice(rows.start // group_size, ceil_div(rows.stop, group_size))
        taken = self._tiled(plain | {"qweight": plain["qweight"][rows], "scales": plain["scales"][groups]})
        return taken | {"order": tensors["order"]}, min(group_size, rows.stop - rows.start)

    def slabs(self, qweight: Tensor, scales: Tensor, column_scales: Tensor, k: int, group_size: int) -> Slabs:
        tensors, groups = (
            {"qweight": qweight, "scales": scales, "column_scales": column_scales},
            ceil_div(k, group_size),
        )
        for run in slab_slices(len(column_scales), k, qweight.device):
            plain = self._plain(self.take_columns(tensors, run.start, run.stop - run.start))
            codes = torch.nn.functional.pad(plain["qweight"][:k], (0, 0, 0, -k % group_size))
            values = self._values(codes.unflatten(0, (groups, group_size)), plain["scales"][:groups, None])
            yield run, values.flatten(0, 1)[:k].mul_(plain["column_scales"])


def _by_columns(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Scales as relative ones, and each column's. That is a power of two, unless it is the only one."""
    scales = scales.float()
    if len(scales) == 1:
        return torch.ones_like(scales), scales[0]
    largest = scales.abs().amax(0)
    exponents = (largest.frexp().exponent - _TOP_EXPONENT).clamp(min=-126)
    column_scales = ((exponents + E8M0_BIAS) << 23).view(torch.float32)
    return scales / column_scales, column_scales.where(largest.isfinite(), largest)


class TiledIntegers(Tiled):
    """A group's word is a float32 scale whose lowest byte has made way for the zero point."""

    def quantize(self, weight: Tensor, group_size: int) -> Unpacked:
        return numbers.round_to_integers(weight, self.bits, group_size, torch.bfloat16)

    def _relative(self, values: Unpacked) -> tuple[Tensor, Tensor]:
        assert values.zeros is not None
        scales, column_scales = _by_columns(values.scales)
        return (scales.contiguous().view(torch.int32) + 0x80 & ~0xFF) | values.zeros, column_scales

    def _absolute(self, codes: Tensor, scales: Tensor, column_scales: Tensor) -> Unpacked:
        return Unpacked(codes, (scales & ~0xFF).view(torch.float32) * column_scales, (scales & 0xFF).byte())

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.float().sub_(scales & 0xFF).mul_((scales & ~0xFF).view(torch.float32))


class TiledInt8(TiledIntegers):
    widths = (8,)


class TiledInt3(TiledIntegers):
    widths = (3,)


class TiledInt2(TiledIntegers):
    widths = (2,)


class TiledFp8(Tiled):
    """A group's word is a float32 scale."""

    widths = (8,)

    def quantize(self, weight: Tensor, group_size: int) -> Unpacked:
        return numbers.round_to_fp8(weight, group_size, torch.float32)

    def _relative(self, values: Unpacked) -> tuple[Tensor, Tensor]:
        if (values.codes & _FP8_NAN == _FP8_NAN).any():  # the kernels would read it as 480
            raise ValueError("its weights hold FP8's NaN")
        scales, column_scales = _by_columns(values.scales)
        return scales.contiguous().view(torch.int32), column_scales

    def _absolute(self, codes: Tensor, scales: Tensor, column_scales: Tensor) -> Unpacked:
        return Unpacked(codes, scales.view(torch.float32) * column_scales)

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.view(FP8).float().mul_(scales.view(torch.float32))


def _e2m1_values(codes: Tensor) -> Tensor:
    values = [*E2M1, *(-value for value in E2M1)]
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.int()]


def _e8m0_values(exponents: Tensor) -> Tensor:
    """With 2^-127, which is subnormal."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


class TiledMxfp4(Tiled):
    """A block's byte e stands for 2^(e - 254), or for 0 if it is 0. Each column's largest is 254."""

    widths, block, k_multiple = (4,), 32, 32
    _TOP = 2 * E8M0_BIAS

    def quantize(self, weight: Tensor, group_size: int) -> Unpacked:
        return numbers.round_to_mxfp4(weight)

    def _relative(self, values: Unpacked) -> tuple[Tensor, Tensor]:
        largest = values.scales.amax(0)  # 255, which is NaN, gives an infinite scale
        return values.scales + (self._TOP - largest), _e8m0_values(largest)

    def _absolute(self, codes: Tensor, scales: Tensor, column_scales: Tensor) -> Unpacked:
        return Unpacked(codes, scales - (self._TOP - (column_scales.view(torch.int32) >> 23).byte()))

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _e2m1_values(codes).mul_((scales.int() << 23).view(torch.float32) * 2.0**-E8M0_BIAS)


class TiledNvfp4(Tiled):
    """A block's byte is its E4M3 scale, and a column's scale is its layer's global one."""

    widths, block, k_multiple = (4,), 16, 16

    def quantize(self, weight: Tensor, group_size: int) -> Unpacked:
        return numbers.round_to_nvfp4(weight)

    def _relative(self, values: Unpacked) -> tuple[Tensor, Tensor]:
        assert values.global_scales is not None
        if (values.scales >= _FP8_NAN).any():
            raise ValueError("its scales are negative, or hold FP8's NaN")
        return values.scales, values.global_scales

    def _absolute(self, codes: Tensor, scales: Tensor, column_scales: Tensor) -> Unpacked:
        return Unpacked(codes, scales, None, column_scales)

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _e2m1_values(codes).mul_(scales.view(FP8).float())
