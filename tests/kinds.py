"""A Layer for every layout, and for every way of reaching it through the public modules."""

import functools
import itertools
import math
from typing import NamedTuple

import pytest
import torch

import awq_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
import packers
from kernels_py._formats.numbers import Unpacked
from kernels_py._formats.registry import TILED_LAYOUTS
from kernels_py._ops.tiled import NUMBERS, tiled_gemm
from kernels_py.compat import aphrodite
from kernels_py.compat._handles import EXL, EXLV2
from number_types import BITS, BLOCKS, random_matrix
from support import FP16, NONE, Layer

WIDTHS = (8, 6, 5, 4, 3, 2)


class Gemv(Layer):
    layout = "gemv"
    pack = staticmethod(packers.gemv)
    live = (("qweight", 0), ("scales", 0), ("qzeros", 0))

    @classmethod
    def holds(cls, k, n, group_size):
        return k % group_size == 0 and k % 8 == 0

    def bind(self, *packed):
        return lambda x: awq_ext.gemv_forward_cuda(x, *packed, self.group_size)


class Gemmv2(Gemv):
    def bind(self, *packed):
        return lambda x: awq_ext.gemmv2_forward_cuda(x, *packed, self.group_size, 8)


class Decode(Layer):
    layout = "gemv_fast"
    live = (("qweight", 0), ("scales", 1), ("qzeros", 1))

    @classmethod
    def holds(cls, k, n, group_size):
        return k % group_size == 0 and k % 64 == 0 and n % 4 == 0

    @staticmethod
    def pack(codes, scales, zeros):
        return packers.gemv_fast(codes, scales, (-zeros * scales.double()).to(scales.dtype))

    def draw(self, exact):
        packed, _ = super().draw(exact)
        scales, offsets = (tensor[self.group_of_row].double() for tensor in packed[1:])
        return packed, self.codes * scales + offsets

    def bind(self, *packed):
        n = 4 * len(packed[0])
        return lambda x: awq_v2_ext.gemv_forward_cuda_decode(
            x, *packed, math.prod(x.shape[:-1]), n, self.k, self.group_size
        )


class Prefill(Decode):
    @classmethod
    def holds(cls, k, n, group_size):
        return super().holds(k, n, group_size) and (group_size in (32, 64) or group_size >= 128)

    def bind(self, *packed):
        return lambda x: awq_v2_ext.gemm_forward_cuda_prefill(x, *packed)

    @functools.cached_property
    def possible_group_sizes(self):
        """Those that give tensors of the same shapes."""
        sizes = (size for size in range(1, self.k + 1) if self.holds(self.k, self.n, size))
        return [size for size in sizes if packers.padded_groups(self.k, size) == len(self.packed.scales)]

    def problem(self, m, dtype):
        return super().problem(m, dtype)._replace(group_size=math.gcd(*self.possible_group_sizes))


class HandleLayer(Layer):
    """Called through a handle, into a buffer. Subclasses give `make_handle`, `into` and `family`."""

    @functools.cached_property
    def handle(self):
        return self.make_handle(*self.packed)

    @functools.cached_property
    def matmul(self):
        return self._allocating(self.handle, self.n, poison=True)

    def bind(self, *packed):
        return self._allocating(self.make_handle(*packed), packed[0].shape[1], poison=True)

    def bind_bare(self, *packed):
        return self._allocating(self.make_handle(*packed), packed[0].shape[1], poison=False)

    def _allocating(self, handle, n, poison):
        def matmul(x):
            out = x.new_full((x.shape[0], n), float("nan")) if poison else x.new_empty(x.shape[0], n)
            assert self.into(x, handle, out) is None
            return out

        return matmul

    def problem(self, m, dtype):
        return self.family.matrix(self.handle).problem(m, dtype)


class Gptq(HandleLayer):
    layout = "gptq"
    pack = staticmethod(packers.gptq)
    family = EXL
    g_idx = NONE

    @classmethod
    def holds(cls, k, n, group_size):
        """Without g_idx, the group size must be the one that the module infers."""
        groups = -(-k // group_size)
        even = k // groups if k % groups == 0 else None
        power = 2 ** math.ceil(math.log2(k / groups))
        power = min(power, k) if -(-k // power) == groups else None
        inferred = even if cls.family is EXL and even and even % 32 == 0 else (power or even)
        return k % 8 == 0 and n % 8 == 0 and group_size == inferred

    def make_handle(self, *packed):
        index = packed[0].device.index
        return exl_ext.make_q4(*packed, self.g_idx, -1 if index is None else index)

    def into(self, x, handle, out):
        return exl_ext.q4_matmul(x, handle, out)


class GptqV2(Gptq):
    family = EXLV2

    def make_handle(self, qweight, qzeros, scales):
        orders = [NONE] * 2 if self.g_idx.is_meta else qweight.new_empty((2, self.k), dtype=torch.int16)
        return exlv2_ext.make_q_matrix(qweight, *orders, NONE, NONE, NONE, qzeros, scales, self.g_idx, NONE)

    def into(self, x, handle, out):
        return exlv2_ext.gemm_half_q_half(x, handle, out, False)


class ActOrder(Gptq):
    live = ()
    g_idx_device = "cpu"

    @classmethod
    def holds(cls, k, n, group_size):
        return k % 8 == 0 and n % 8 == 0

    def draw_groups(self):
        groups = self.shuffled_groups().to(self.device)
        self.g_idx = groups.to(self.g_idx_device or self.device, torch.int32)
        return groups

    def shuffled_groups(self):
        return torch.randperm(self.k) // self.group_size


class ActOrderV2(ActOrder, GptqV2):
    g_idx_device = None  # that of the weights


class Uneven(ActOrder):
    g_idx_device = None

    def shuffled_groups(self):
        return (torch.rand(self.k) ** 2 * len(self.zeros)).long()


class UnevenV2(Uneven, GptqV2):
    g_idx_device = "cpu"


class Exl2(HandleLayer):
    """Widths fall along K, as in a checkpoint."""

    layout = "exl2"
    live = (("q_weight", 1), ("q_scale", 1))
    family = EXLV2
    widths = WIDTHS
    into = GptqV2.into

    @classmethod
    def holds(cls, k, n, group_size):
        return k % 32 == 0 and k <= 2**16 and group_size % 32 == 0 and n % 8 == 0

    def draw_groups(self):
        """(bits, rows) of each."""
        starts = range(0, self.k, self.group_size)
        return [
            (self.widths[number * len(self.widths) // len(starts)], min(self.group_size, self.k - start))
            for number, start in enumerate(starts)
        ]

    def draw_scale_max(self, bits, exact):
        if exact:
            return 0.5 ** (8 + bits + torch.randint_like(bits, 2))
        return torch.empty(len(bits)).uniform_(0.002, 0.02) * 0.5 ** (bits + 4)

    def draw(self, exact):
        self.groups = self.draw_groups()
        bits, rows = torch.tensor(self.groups).T
        scale_max = self.draw_scale_max(bits, exact).to(self.device, self.scale_dtype)
        group = torch.arange(len(rows)).repeat_interleave(rows)
        levels, group = (2 ** bits[group, None]).to(self.device), group.to(self.device)
        codes = torch.randint(256, (self.k, self.n), device=self.device) % levels
        scale_codes = torch.randint(16, (len(rows), self.n), device=self.device)
        if exact:
            scale_codes = (4 << scale_codes % 3) - 1
        stored = (codes - levels // 2) * ((scale_codes + 1) ** 2 * scale_max[:, None].double())[group]
        perm = torch.randperm(self.k).to(self.device)
        return packers.exl2(codes, self.groups, scale_codes, scale_max, perm), stored[perm.argsort()]

    def make_handle(self, *packed):
        return exlv2_ext.make_q_matrix(*packed, NONE, NONE, NONE, NONE)


class Exl2Uneven(Exl2):
    """The widths come in no order, and each has its own group size."""

    def draw_groups(self):
        size = self.group_size
        pattern = itertools.cycle([(6, 32), (3, size), (8, 64), (2, 128), (5, 96), (3, size), (4, 32)])
        groups, left = [], self.k
        while left:
            bits, rows = next(pattern)
            groups.append((bits, min(rows, left)))
            left -= groups[-1][1]
        return groups


class Exl2Subnormal(Exl2):
    def draw_scale_max(self, bits, exact):
        return (1 + torch.randint_like(bits, 2 if exact else 40)) * 2.0**-24


class Aphrodite(Exl2Uneven):
    def make_handle(self, *packed):
        return aphrodite.make_q_matrix(*packed, packers.exl2_group_map(self.groups, self.device))

    def _allocating(self, handle, n, poison):
        return lambda x: aphrodite.exl2_gemm(x, handle)


class TiledTensors(NamedTuple):
    qweight: torch.Tensor
    scales: torch.Tensor
    column_scales: torch.Tensor


class Tiled(Layer):
    """A subclass for each number type. FP4's blocks take the place of the group size."""

    live = (("qweight", 1), ("scales", 1), ("column_scales", 0))

    @classmethod
    def holds(cls, k, n, group_size):
        return n % 8 == 0 and k % BLOCKS.get(cls.layout, 1) == 0

    def draw(self, exact):
        self.group_size = BLOCKS.get(self.layout, self.group_size)
        sizes = self.k, self.n, self.group_size
        return self.holding(random_matrix(self.layout, *sizes, self.device, self.scale_dtype, exact))

    def holding(self, matrix):
        tensors = TILED_LAYOUTS[self.layout].encode(Unpacked(*matrix))
        packed = TiledTensors(*(tensors[name] for name in TiledTensors._fields))
        return packed, matrix.dense(self.layout, self.group_size)

    def sizes(self):
        return {"number": NUMBERS.index(self.layout), "k": self.k, "group_size": self.group_size}

    def bind(self, *packed):
        return lambda x: tiled_gemm(x, *packed, *self.sizes().values(), None)

    def problem(self, m, dtype):
        size = self.k if self.layout in BLOCKS else min(self.group_size, self.k)
        return super().problem(m, dtype)._replace(group_size=size, scale_dtype=FP16, bits=BITS[self.layout])


TILED = {name: type(name.title(), (Tiled,), {"layout": name}) for name in BITS}
# One for each other set of kernels.
LAYOUTS = {"gemm": Layer, "gemv": Gemv, "decode": Decode, "gptq": Gptq, "exl2": Exl2}
# Those, and the ones with a kernel of their own before the matmul.
PIPELINES = LAYOUTS | {"prefill": Prefill, "act-order": ActOrder}
# Every public matmul.
FUNCTIONS = PIPELINES | {
    "gemmv2": Gemmv2,
    "gptq-v2": GptqV2,
    "act-order-v2": ActOrderV2,
    "aphrodite": Aphrodite,
}
IRREGULAR = {"uneven": Uneven, "uneven-v2": UnevenV2, "exl2-uneven": Exl2Uneven, "exl2-tiny": Exl2Subnormal}
ONE_WIDTH = {f"exl2-{bits}bit": type(f"Exl2Of{bits}", (Exl2,), {"widths": (bits,)}) for bits in WIDTHS}
KINDS = FUNCTIONS | IRREGULAR | ONE_WIDTH | TILED


def only(*names):
    return {name: KINDS[name] for name in names}


def each_kind(kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=kinds)


def each_layer(*tables):
    """Each table is (kinds, shapes). `make(device, ...)` is a Layer of each kind in each shape it holds."""
    makers = {
        f"{name}-{'x'.join(map(str, shape))}": functools.partial(kind, *shape)
        for kinds, shapes in tables
        for name, kind in kinds.items()
        for shape in shapes
        if kind.holds(*shape)
    }
    return pytest.mark.parametrize("make", makers.values(), ids=makers)
