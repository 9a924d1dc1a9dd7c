"""The formats whose tensors are repacked as they load: all but EXL2 and packed 4-bit integers."""

from typing import Literal

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._checkpoints.format import INDICES, Format, Spec, expect_stated_shape
from kernels_py._formats.bit_streams import from_stream, to_stream
from kernels_py._formats.common import ceil_div
from kernels_py._formats.layout import Tensors
from kernels_py._formats.numbers import FP8, Unpacked
from kernels_py._formats.registry import LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.values import padded_to_octets, values_of, weights_from
from kernels_py._formats.weights import Weights, join_columns, take_columns

WIDTHS = (8, 3, 2)  # of integers, besides 4
_SCALE_DTYPES = (*FLOAT_DTYPES_AND_FP32, torch.float8_e8m0fnu)
BLOCK = 128  # columns that share a scale, in a format that has blocks

Sharing = Literal["columns", "blocks", "tensor"]  # which columns share a scale


class Repacked(Format):
    repacks = True

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        LAYOUTS[self.layout].check_layer(k, n, group_size)
        return self._specs(k, n, ceil_div(k, group_size))

    def unaligned_specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        """`read` pads such a layer."""
        LAYOUTS[self.layout].check_layer(k, n + -n % 8, group_size)
        return self._specs(k, n, ceil_div(k, group_size))

    def _specs(self, k: int, n: int, groups: int) -> dict[str, Spec]:
        raise NotImplementedError

    def _unpack(self, tensors: Tensors, k: int, n: int) -> Unpacked:
        raise NotImplementedError

    def pack(self, values: Unpacked) -> Tensors:
        """A file's tensors."""
        raise NotImplementedError

    def read(self, stored: Weights) -> Weights:
        values, given = padded_to_octets(self._unpack(stored.tensors, stored.k, stored.n)), stored.tensors
        weights = weights_from(values, given.get(self.order), self.layout, stored.group_size)
        return weights.with_tensor("bias", given["bias"].reshape(stored.n)) if "bias" in given else weights

    def write(self, weights: Weights) -> Tensors:
        values, g_idx = values_of(weights)
        bias = {"bias": weights.tensors["bias"]} if "bias" in weights.tensors else {}
        return self.pack(values) | bias | {self.order: g_idx}


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor


class Gptq(Repacked):
    """Codes run down each column as a stream of bits, and zero points along each group's row."""

    def __init__(self, bits: int, *, is_less_one: bool, borrows: bool = False) -> None:
        """GPTQModel and AutoRound take the ones from whole words, so that a zero point of 0 `borrows`."""
        super().__init__(f"int{bits}")
        self._bits, self._offset, self._borrows = bits, int(is_less_one), borrows

    def _specs(self, k: int, n: int, groups: int) -> dict[str, Spec]:
        return {
            "qweight": Spec((torch.int32,), (ceil_div(k * self._bits, 32), n)),
            "scales": Spec(FLOAT_DTYPES_AND_FP32, (groups, n)),
            "qzeros": Spec((torch.int32,), (groups, ceil_div(n * self._bits, 32))),
            "g_idx": Spec(INDICES, (k,), True),
        }

    def _ones(self, like: Tensor) -> Tensor:
        return to_stream(like.new_ones(32 // self._bits, dtype=torch.uint8), self._bits)

    def _unpack(self, tensors: Tensors, k: int, n: int) -> Unpacked:
        words, top = tensors.get("qzeros"), (1 << self._bits) - 1
        if words is None:  # they are symmetric
            zeros = torch.full_like(tensors["scales"], 1 << self._bits - 1, dtype=torch.uint8)
        elif self._borrows and self._bits != 3:
            zeros = from_stream(words + self._ones(words), self._bits, n)
        else:
            zeros = from_stream(words, self._bits, n) + self._offset & top
        if self._borrows and self._bits == 3 and not zeros.all():
            raise ValueError("it has a 3-bit zero point of 0, which writers of gptq differ on; use gptq_v2")
        return Unpacked(from_stream(tensors["qweight"].T, self._bits, k).T, tensors["scales"], zeros)

    def _stored_zeros(self, zeros: Tensor) -> Tensor:
        if self._borrows and self._bits != 3:
            return to_stream(zeros, self._bits) - self._ones(zeros)
        return to_stream(zeros - self._offset & (1 << self._bits) - 1, self._bits)

    def pack(self, values: Unpacked) -> Tensors:
        codes, zeros = to_stream(values.codes.T, self._bits).T, self._stored_zeros(_present(values.zeros))
        return {"qweight": codes, "scales": values.scales, "qzeros": zeros}

    def symmetric_zeros(self, qzeros: Tensor, n: int) -> Tensor | None:
        """Tools mislabel the two versions, and a symmetric layer shows which it is."""
        middle, zeros = 1 << (self._bits - 1), from_stream(qzeros, self._bits, n)
        if not any((zeros == stored).all() for stored in (middle - 1, middle)):
            return None
        return self._stored_zeros(torch.full_like(zeros, middle))


class ByOutput(Repacked):
    """A row for each output, as in a dense layer, and a scale for each group of it or for larger parts."""

    order = "weight_g_idx"
    writes_bfloat16_scales, writes_conv1d = True, False

    def __init__(self, layout: str, codes: str, sharing: Sharing, scales: str = "weight_scale") -> None:
        super().__init__(layout)
        self.codes, self._sharing, self._scales = codes, sharing, scales

    def _span(self, n: int) -> int:
        """The columns that share a scale."""
        return {"columns": 1, "blocks": BLOCK, "tensor": n}[self._sharing]

    def _scale_spec(
        self, n: int, groups: int, dtypes: tuple[torch.dtype, ...], is_optional: bool = False
    ) -> Spec:
        return Spec(dtypes, (ceil_div(n, self._span(n)), groups), is_optional, may_be_squeezed=True)

    def _for_each_column(self, stored: Tensor, n: int) -> Tensor:
        """[groups, N]."""
        span = self._span(n)
        return stored.reshape(ceil_div(n, span), -1).repeat_interleave(span, 0)[:n].T

    def _shared(self, by_column: Tensor) -> Tensor:
        return by_column.T[:: self._span(by_column.shape[1])]


class Fp8(ByOutput):
    def __init__(self, sharing: Sharing, scales: str = "weight_scale") -> None:
        super().__init__("fp8", "weight", sharing, scales)

    def _specs(self, k: int, n: int, groups: int) -> dict[str, Spec]:
        return {"weight": Spec((FP8,), (n, k)), self._scales: self._scale_spec(n, groups, _SCALE_DTYPES)}

    def _unpack(self, tensors: Tensors, k: int, n: int) -> Unpacked:
        scales = self._for_each_column(tensors[self._scales].float(), n)
        return Unpacked(tensors["weight"].view(torch.uint8).T, scales)

    def pack(self, values: Unpacked) -> Tensors:
        return {"weight": values.codes.T.view(FP8), self._scales: self._shared(values.scales)}


class SignedIntegers(ByOutput):
    """compressed-tensors' integers: a byte each, or else plus half their range and in streams of bits."""

    def __init__(self, bits: int, sharing: Sharing, *, is_packed: bool) -> None:
        super().__init__(
            "gptq" if bits == 4 else f"int{bits}", "weight_packed" if is_packed else "weight", sharing
        )
        self._bits, self._is_packed, self._middle = bits, is_packed, 1 << (bits - 1)
        self._packs_zeros = is_packed and sharing == "columns"

    def _specs(self, k: int, n: int, groups: int) -> dict[str, Spec]:
        words = Spec((torch.int32,), (n, ceil_div(k * self._bits, 32)))
        packed_zeros = Spec((torch.int32,), (ceil_div(n * self._bits, 32), groups), True)
        return {
            self.codes: words if self._is_packed else Spec((torch.int8,), (n, k)),
            "weight_scale": self._scale_spec(n, groups, FLOAT_DTYPES_AND_FP32),
            "weight_zero_point": packed_zeros
            if self._packs_zeros
            else self._scale_spec(n, groups, (torch.int8,), True),
            "weight_g_idx": Spec(INDICES, (k,), True),
            "weight_shape": Spec(INDICES, (2,), True),
        }

    def _unsigned(self, name: str, signed: Tensor) -> Tensor:
        if signed.numel() and not -self._middle <= int(signed.min()) <= int(signed.max()) < self._middle:
            raise ValueError(f"its {name} holds numbers that do not fit {self._bits} bits")
        return signed.view(torch.uint8) + self._middle

    def _unpack(self, tensors: Tensors, k: int, n: int) -> Unpacked:
        expect_stated_shape(tensors, k, n)
        stored, scales = tensors[self.codes], self._for_each_column(tensors["weight_scale"], n)
        codes = from_stream(stored, self._bits, k) if self._is_packed else self._unsigned("weight", stored)
        if (zeros := tensors.get("weight_zero_point")) is None:
            zeros = torch.full_like(scales, self._middle, dtype=torch.uint8)
        elif self._packs_zeros:
            zeros = from_stream(zeros.T, self._bits, n)
        else:
            zeros = self._for_each_column(self._unsigned("weight_zero_point", zeros), n)
        return Unpacked(codes.T, scales, zeros)

    def pack(self, values: Unpacked) -> Tensors:
        def signed(unsigned: Tensor) -> Tensor:
            return (unsigned - self._middle).view(torch.int8)

        codes, zeros = values.codes.T, _present(values.zeros)
        return {
            self.codes: to_stream(codes, self._bits) if self._is_packed else signed(codes),
            "weight_scale": self._shared(values.scales),
            "weight_zero_point": to_stream(zeros, self._bits).T
            if self._packs_zeros
            else signed(self._shared(zeros)),
            "weight_shape": torch.tensor(codes.shape, device="cpu"),
        }


class Fp4(ByOutput):
    """Two codes to a byte, the even row's in the low nibble."""

    def __init__(
        self, layout: str, codes: str, global_scale: str | None = None, *, divides: bool = False
    ) -> None:
        super().__init__(layout, codes, "columns")
        self._global_scale, self._divides = global_scale, divides

    def _specs(self, k: int, n: int, groups: int) -> dict[str, Spec]:
        dtypes = (FP8,) if self._global_scale else (torch.uint8,)
        specs = {self.codes: Spec((torch.uint8,), (n, k // 2)), self._scales: Spec(dtypes, (n, groups))}
        if self._global_scale:
            specs[self._global_scale] = Spec(FLOAT_DTYPES_AND_FP32, (1,), may_be_squeezed=True)
        return specs

    def _unpack(self, tensors: Tensors, k: int, n: int) -> Unpacked:
        pairs = tensors[self.codes].reshape(n, k // 2)
        codes = torch.stack([pairs & 0xF, pairs >> 4], 2).flatten(1)
        values = Unpacked(codes.T, tensors[self._scales].view(torch.uint8).reshape(n, -1).T)
        if not self._global_scale:
            return values
        scale = tensors[self._global_scale].float().reshape(1)
        return values._replace(global_scales=(1 / scale if self._divides else scale).expand(n))

    def pack(self, values: Unpacked) -> Tensors:
        codes, scales = values.codes.T, values.scales.T
        tensors = {self.codes: codes[:, 0::2] | codes[:, 1::2] << 4, self._scales: scales}
        if self._global_scale:
            scale = _present(values.global_scales)[:1]
            tensors |= {
                self._scales: scales.view(FP8),
                self._global_scale: 1 / scale if self._divides else scale,
            }
        return tensors


class Mxfp4Stack(Fp4):
    """One matrix of all of gpt-oss's experts, read as one layer with every expert's outputs in turn."""

    separator = "_"
    _COLUMNS_AT_ONCE = 8192

    def __init__(self) -> None:
        super().__init__("mxfp4", "blocks")
        self._scales = "scales"

    def read(self, stored: Weights) -> Weights:
        """An expert at a time, since bare codes take several times the memory."""
        count, parts = len(stored.tensors["blocks"]), []
        for expert in range(count):
            tensors = {name: tensor[expert] for name, tensor in stored.tensors.items()}
            parts.append(super().read(stored._replace(n=stored.n // count, tensors=tensors)))
        return join_columns(parts)

    def write(self, weights: Weights) -> Tensors:
        parts = []
        for start in range(0, weights.n, self._COLUMNS_AT_ONCE):
            parts.append(
                super().write(take_columns(weights, start, min(self._COLUMNS_AT_ONCE, weights.n - start)))
            )
        return {name: torch.cat([part[name] for part in parts]) for name in ("blocks", "scales", "bias")}

    def stack_specs(self, experts: int, k: int, n: int) -> dict[str, Spec]:
        """N is one expert's."""
        groups = k // TILED_LAYOUTS[self.layout].check_layer(k, n, 32)
        return {
            "blocks": Spec((torch.uint8,), (experts, n, groups, 16)),
            "scales": Spec((torch.uint8,), (experts, n, groups)),
            "bias": Spec(FLOAT_DTYPES_AND_FP32, (experts, n)),
        }


STACK = Mxfp4Stack()
_SHARINGS: tuple[Sharing, ...] = ("columns", "blocks", "tensor")
FORMATS: dict[str, Repacked] = {
    **{
        f"{name}_{bits}bit": Gptq(bits, is_less_one=name != "gptq_v2", borrows=name == "gptq_borrowing")
        for name in ("gptq", "gptq_v2", "gptq_borrowing")
        for bits in WIDTHS
    },
    **{
        f"{'packed' if is_packed else 'unpacked'}_int{bits}_by_{sharing}": SignedIntegers(
            bits, sharing, is_packed=is_packed
        )
        for bits in (4, *WIDTHS)
        for sharing in _SHARINGS
        for is_packed in (False, True)
    },
    **{f"fp8_by_{sharing}": Fp8(sharing) for sharing in _SHARINGS},
    # Despite its name, that scale multiplies too.
    **{f"fp8_inv_by_{sharing}": Fp8(sharing, "weight_scale_inv") for sharing in _SHARINGS},
    "mxfp4": Fp4("mxfp4", "weight_packed"),
    "nvfp4": Fp4("nvfp4", "weight_packed", "weight_global_scale", divides=True),
    "modelopt_nvfp4": Fp4("nvfp4", "weight", "weight_scale_2"),
    "mxfp4_stack": STACK,
}
