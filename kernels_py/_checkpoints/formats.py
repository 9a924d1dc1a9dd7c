"""Every checkpoint format by name, and the records of those whose codes a layout holds as they are."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kernels_py._checkpoints import repacked
from kernels_py._checkpoints.format import INDICES, Format, Spec, expect_stated_shape
from kernels_py._formats.act_order import groups_in_order, groups_meant_by
from kernels_py._formats.awq_gemm import NIBBLE_OF_COLUMN
from kernels_py._formats.common import ceil_div, pack_nibbles, unpack_nibbles
from kernels_py._formats.numbers import FP8
from kernels_py._formats.quantize import MAX_CODE
from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import Weights

SYMMETRIC_ZEROS = 0x77777777  # eight zero points of 8, as the gptq layout stores them
_ONES, _EIGHTS = 0x11111111, 0x88888888 - (1 << 32)  # as int32


class Awq(Format):
    def symmetric_zeros(self, qzeros: Tensor, n: int) -> Tensor | None:
        return qzeros if (qzeros == _EIGHTS).all() else None


class Quark(Awq):
    """AMD Quark's codes and zero points may be two's complement, and their nibbles in plain order."""

    def __init__(self, *, is_signed: bool = False, is_in_order: bool = False) -> None:
        super().__init__("gemm")
        self._sign_bits, self._is_in_order = _EIGHTS if is_signed else 0, is_in_order

    def read(self, stored: Weights) -> Weights:
        if not self._sign_bits:
            zeros = unpack_nibbles(stored.tensors["qzeros"])
            # Its config does not mark asymmetric signed codes. Their zero points lie near 0, not near 8.
            if ((zeros < 3) | (zeros > 12)).float().mean() > 0.9:
                raise ValueError(
                    "its zero points look signed, but the config's zero_point means unsigned ones"
                )
        return stored._replace(tensors=self._recoded(stored.tensors, NIBBLE_OF_COLUMN))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        return self._recoded(weights.tensors, [NIBBLE_OF_COLUMN.index(nibble) for nibble in range(8)])

    def symmetric_zeros(self, qzeros: Tensor, n: int) -> Tensor | None:
        return None if qzeros.any() else qzeros

    def _recoded(self, tensors: Mapping[str, Tensor], nibbles: Sequence[int]) -> dict[str, Tensor]:
        words = {name: tensors[name] ^ self._sign_bits for name in ("qweight", "qzeros")}
        if self._is_in_order:
            words = {name: pack_nibbles(unpack_nibbles(each), nibbles) for name, each in words.items()}
        return {**tensors, **words}


class Gptq(Format):
    writes_act_order = True

    def __init__(self, zero_offset: int) -> None:
        super().__init__("gptq")
        self._zero_offset = zero_offset  # the file's stored zero points, less the layout's
        self.writes_zero_point_0 = zero_offset != 0  # stored less one it wraps, and readers differ on that

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        return super().specs(k, n, group_size) | {"g_idx": Spec(INDICES, (k,), True)}

    def read(self, stored: Weights) -> Weights:
        tensors = dict(stored.tensors)
        if "qzeros" in tensors:
            tensors["qzeros"] = self._read_zeros(tensors["qzeros"])
        else:  # compressed-tensors leaves out symmetric ones
            size = ceil_div(stored.k, stored.group_size), stored.n // 8
            tensors["qzeros"] = tensors["qweight"].new_full(size, SYMMETRIC_ZEROS)
        g_idx = tensors.get("g_idx")
        if g_idx is None or (g_idx == -1).all():  # two more ways to say "in order"
            g_idx = groups_in_order(stored.k, stored.group_size, tensors["qzeros"].device)
        else:
            g_idx = groups_meant_by(g_idx, stored.k, stored.group_size)
        return stored._replace(tensors=tensors | {"g_idx": g_idx.int()})

    def write(self, weights: Weights) -> dict[str, Tensor]:
        return weights.tensors | {"qzeros": self._write_zeros(weights.tensors["qzeros"])}

    def symmetric_zeros(self, qzeros: Tensor, n: int) -> Tensor | None:
        """Tools mislabel the two versions, and a symmetric layer shows which it is."""
        if not any((qzeros == word).all() for word in (SYMMETRIC_ZEROS, _EIGHTS)):
            return None
        return self._write_zeros(torch.full_like(qzeros, SYMMETRIC_ZEROS))

    def _read_zeros(self, words: Tensor) -> Tensor:
        return _add_to_nibbles(words, -self._zero_offset)

    def _write_zeros(self, words: Tensor) -> Tensor:
        return _add_to_nibbles(words, self._zero_offset)


class BorrowingGptq(Gptq):
    """GPTQModel and AutoRound take 0x11111111 from whole words, so a zero point of 0 borrows."""

    def __init__(self) -> None:
        super().__init__(zero_offset=1)

    def _read_zeros(self, words: Tensor) -> Tensor:
        return super()._read_zeros(words + _ONES)

    def _write_zeros(self, words: Tensor) -> Tensor:
        return super()._write_zeros(words) - _ONES


class PackQuantized(Gptq):
    """compressed-tensors' format is GPTQ v2, transposed."""

    order, writes_bfloat16_scales = "weight_g_idx", True
    writes_act_order = writes_experts_zero_points = writes_conv1d = False
    _BY_COLUMN = ("weight_packed", "weight_scale")  # a row for each of N
    _NAMES: Mapping[str, str] = {
        "weight_packed": "qweight",
        "weight_scale": "scales",
        "weight_zero_point": "qzeros",
        "weight_g_idx": "g_idx",
        "bias": "bias",
    }

    def __init__(self) -> None:
        super().__init__(zero_offset=1)
        self.codes = "weight_packed"

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        specs = super().specs(k, n, group_size)
        transposed = {
            name: specs[ours]._replace(shape=specs[ours].shape[::-1], is_optional=ours in ("qzeros", "g_idx"))
            for name, ours in self._NAMES.items()
            if ours in specs
        }
        return transposed | {"weight_shape": Spec(INDICES, (2,), True)}

    def unaligned_specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        specs = self.specs(k, n + -n % 8, group_size)
        return specs | {
            name: specs[name]._replace(shape=(n, specs[name].shape[1])) for name in self._BY_COLUMN
        }

    def aligned(self, tensors: dict[str, Tensor], n: int) -> tuple[dict[str, Tensor], int]:
        if not (missing := -n % 8):
            return tensors, n
        padded = {
            name: torch.nn.functional.pad(tensors[name], (0, 0, 0, missing)) for name in self._BY_COLUMN
        }
        if "weight_shape" in tensors:
            padded["weight_shape"] = tensors["weight_shape"] + torch.tensor([missing, 0], device="cpu")
        return tensors | padded, n + missing

    def read(self, stored: Weights) -> Weights:
        expect_stated_shape(stored.tensors, stored.k, stored.n)
        tensors = {
            ours: stored.tensors[name].t() for name, ours in self._NAMES.items() if name in stored.tensors
        }
        return super().read(stored._replace(tensors=tensors))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        tensors = super().write(weights)
        transposed = {name: tensors[ours].t() for name, ours in self._NAMES.items() if ours in tensors}
        return transposed | {"weight_shape": torch.tensor([weights.n, weights.k], device="cpu")}


class Exl2(Format):
    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        specs = super().specs(k, n, group_size)
        any_length = {name: spec._replace(shape=(None, *spec.shape[1:])) for name, spec in specs.items()}
        return any_length | {"q_invperm": Spec(INDICES, (k,)), "q_perm": Spec(INDICES, (k,), True)}

    def read(self, stored: Weights) -> Weights:
        return stored._replace(tensors={name: t for name, t in stored.tensors.items() if name != "q_perm"})


def _add_to_nibbles(words: Tensor, amount: int) -> Tensor:
    return pack_nibbles((unpack_nibbles(words) + amount) & MAX_CODE) if amount else words


AWQ_FORMATS = {name: layout.awq_format for name, layout in LAYOUTS.items() if layout.awq_format}  # by version
_WRITTEN = {name: Format(layout) for layout, name in AWQ_FORMATS.items()} | {
    "awq": Awq("gemm"),
    "gptq": Gptq(zero_offset=0),
    "gptq_v2": Gptq(zero_offset=1),
    "compressed-tensors": PackQuantized(),
    "int8": repacked.FORMATS["packed_int8_by_columns"],
    "fp8": repacked.FORMATS["fp8_by_columns"],
}
DENSE = "dense"
WRITTEN_FORMATS = (*_WRITTEN, DENSE)  # by `convert`
FORMATS: dict[str, Format] = {
    **_WRITTEN,
    **repacked.FORMATS,
    "exl2": Exl2("exl2"),
    "gptq_borrowing": BorrowingGptq(),
    "quark": Quark(),
    "quark_signed": Quark(is_signed=True),
    "quark_in_order": Quark(is_in_order=True),
    "quark_in_order_signed": Quark(is_signed=True, is_in_order=True),
}
STACK_CODES = "gate_up_proj_blocks"
CODE_NAMES = frozenset({STACK_CODES, *(each.codes for each in FORMATS.values())} - {"weight", "blocks"})


def holds_codes(key: str, dtype: torch.dtype) -> bool:
    """Whether that tensor marks its module as packed."""
    name = key.rpartition(".")[2]
    return name in CODE_NAMES or (name == "weight" and dtype in (FP8, torch.int8, torch.uint8))


@functools.lru_cache(maxsize=256)
def specs_of(format_name: str, k: int, n: int, group_size: int) -> dict[str, Spec]:
    """A model has many layers of few shapes. Callers share the result, and must not change it."""
    return FORMATS[format_name].specs(k, n, group_size)
