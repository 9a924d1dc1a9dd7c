"""How each checkpoint format's tensors map to those of a QuantLinear layout, and back."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._formats.act_order import groups_in_order, groups_meant_by
from kernels_py._formats.common import ceil_div, pack_nibbles, unpack_nibbles
from kernels_py._layers.layouts import STORAGES
from kernels_py._layers.weights import Weights
from kernels_py._quantize import MAX_CODE

SYMMETRIC_ZEROS = 0x77777777  # eight zero points of 8, as the gptq layout stores them
_INDICES = (torch.int16, torch.int32, torch.int64)


class Spec(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int | None, ...]  # None where the contents decide
    is_optional: bool = False


class Format:
    """One whose tensors are its layout's own."""

    codes = "qweight"  # the tensor that marks a layer as packed
    order = "g_idx"  # the one that gives each row's group, if the format has it

    def __init__(self, layout: str) -> None:
        self.layout = layout

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        """Raises if the layout cannot hold such a layer."""
        return {
            name: Spec(FLOAT_DTYPES_AND_FP32 if t.is_floating_point() else (t.dtype,), tuple(t.shape))
            for name, t in STORAGES[self.layout](k, n, group_size).blank("meta").items()
        }

    def read(self, stored: Weights) -> Weights:
        """`stored` holds the file's tensors. Here and in `write`, the codes are a view of those given."""
        return stored

    def write(self, weights: Weights) -> dict[str, Tensor]:
        """Every tensor that a file may hold for the layer."""
        return dict(weights.tensors)


class Gptq(Format):
    def __init__(self, zero_offset: int) -> None:
        super().__init__("gptq")
        self._zero_offset = zero_offset  # the file's stored zero points, less the layout's

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        return super().specs(k, n, group_size) | {"g_idx": Spec(_INDICES, (k,), True)}

    def read(self, stored: Weights) -> Weights:
        tensors = dict(stored.tensors)
        if "qzeros" in tensors:
            tensors["qzeros"] = _add_to_nibbles(tensors["qzeros"], -self._zero_offset)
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
        return weights.tensors | {"qzeros": _add_to_nibbles(weights.tensors["qzeros"], self._zero_offset)}


class PackQuantized(Gptq):
    """compressed-tensors' format is GPTQ v2, transposed."""

    codes, order = "weight_packed", "weight_g_idx"
    _NAMES: Mapping[str, str] = {
        "weight_packed": "qweight",
        "weight_scale": "scales",
        "weight_zero_point": "qzeros",
        "weight_g_idx": "g_idx",
        "bias": "bias",
    }

    def __init__(self) -> None:
        super().__init__(zero_offset=1)

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        specs = super().specs(k, n, group_size)
        transposed = {
            name: specs[ours]._replace(shape=specs[ours].shape[::-1], is_optional=ours in ("qzeros", "g_idx"))
            for name, ours in self._NAMES.items()
            if ours in specs
        }
        return transposed | {"weight_shape": Spec(_INDICES, (2,), True)}

    def read(self, stored: Weights) -> Weights:
        shape = stored.tensors.get("weight_shape")
        if shape is not None and shape.tolist() != [stored.n, stored.k]:
            raise ValueError(
                f"weight_shape holds {shape.tolist()}, but the config gives {[stored.n, stored.k]}"
            )
        tensors = {
            ours: stored.tensors[name].t() for name, ours in self._NAMES.items() if name in stored.tensors
        }
        return super().read(stored._replace(tensors=tensors))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        tensors = super().write(weights)
        transposed = {name: tensors[ours].t() for name, ours in self._NAMES.items() if ours in tensors}
        return transposed | {"weight_shape": torch.tensor([weights.n, weights.k], device="cpu")}


class Exl2(Format):
    codes = "q_weight"

    def __init__(self) -> None:
        super().__init__("exl2")

    def specs(self, k: int, n: int, group_size: int) -> dict[str, Spec]:
        specs = super().specs(k, n, group_size)
        any_length = {name: spec._replace(shape=(None, *spec.shape[1:])) for name, spec in specs.items()}
        return any_length | {"q_invperm": Spec(_INDICES, (k,)), "q_perm": Spec(_INDICES, (k,), True)}

    def read(self, stored: Weights) -> Weights:
        return stored._replace(tensors={name: t for name, t in stored.tensors.items() if name != "q_perm"})


def _add_to_nibbles(words: Tensor, amount: int) -> Tensor:
    return pack_nibbles((unpack_nibbles(words) + amount) & MAX_CODE) if amount else words


FORMATS = {
    "awq": Format("gemm"),
    "awq_gemv": Format("gemv"),
    "awq_gemv_fast": Format("gemv_fast"),
    "gptq": Gptq(zero_offset=0),
    "gptq_v2": Gptq(zero_offset=1),
    "compressed-tensors": PackQuantized(),
    "exl2": Exl2(),
}
CODE_NAMES = frozenset(each.codes for each in FORMATS.values())


@functools.lru_cache(maxsize=256)
def specs_of(format_name: str, k: int, n: int, group_size: int) -> dict[str, Spec]:
    """A model has many layers of few shapes. Callers share the result, and must not change it."""
    return FORMATS[format_name].specs(k, n, group_size)
