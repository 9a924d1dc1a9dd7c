"""Random matrices in every layout, and the public functions that multiply by them.

They are packed here, apart from kernels_py.pack on purpose, so that the two cannot share a mistake.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch

import awq_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
from kernels_py._formats.exl2 import MAX_ROWS as MOST_EXL2_ROWS
from kernels_py._runtime.plans import Problem
from kernels_py.compat._handles import EXLV2

Matmul = Callable[[torch.Tensor], torch.Tensor]

ABSENT = torch.empty(1, 1, device="meta")
COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


class Weights:
    """Random 4-bit weights before any layout. With `exact`, every scale is a power of two."""

    def __init__(self, k: int, n: int, group_size: int, device: torch.device, *, exact: bool = False) -> None:
        self.k, self.n, self.group_size, self.device = k, n, group_size, device
        self.generator = torch.Generator(device).manual_seed(0)
        self.codes, self.zeros = self.draw(16, k, n), self.draw(16, k // group_size, n)
        steps = self.draw(256, *self.zeros.shape).int()
        self.scales = (1 / (16 << steps % 4) if exact else 0.002 + 0.004 / 255 * steps).half()
        self.dense = self.expand(self.codes, self.zeros, self.scales)

    def draw(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self.generator, dtype=torch.uint8, device=self.device)

    def shuffled_rows(self) -> torch.Tensor:
        return torch.randperm(self.k, generator=self.generator, device=self.device)

    def expand(self, codes: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        centred = codes.view(-1, self.group_size, self.n).float().sub_(zeros[:, None])
        return centred.mul_(scales[:, None]).view(self.k, self.n)


def _words(nibbles: torch.Tensor, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Along the last axis, lowest nibble first."""
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten().view(dtype).view(*nibbles.shape[:-1], -1)


def _bit_streams(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Down each column. Eight codes fill `bits` bytes."""
    eights = functools.reduce(torch.bitwise_or, (codes.T[:, i::8].long() << bits * i for i in range(8)))
    stream = eights.flatten().view(torch.uint8).view(-1, 8)[:, :bits]
    return stream.contiguous().flatten().view(torch.int32).view(codes.shape[1], -1).T


def _pad_groups(values: torch.Tensor, group_size: int) -> torch.Tensor:
    multiple = {32: 32, 64: 16}.get(group_size, 8)
    return torch.nn.functional.pad(values, (0, 0, 0, -len(values) % multiple))


def _into_new_output(fill: Callable[[torch.Tensor, torch.Tensor], None], n: int) -> Matmul:
    def matmul(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), n)
        fill(x, out)
        return out

    return matmul


class Sample:
    """`tensors` hold the matrix `dense` [K, N], in the order that the layout's functions take them."""

    layout: str
    functions: tuple[str, ...]
    few_rows = math.inf  # clients call the second function above this

    def __init__(self, weights: Weights, scale_dtype: torch.dtype = torch.float16) -> None:
        self.weights, self.dense = weights, weights.dense
        self.tensors = [tensor.contiguous() for tensor in self.pack(weights, weights.scales.to(scale_dtype))]

    @staticmethod
    def misfit(k: int, group_size: int) -> str | None:
        """Why the layout cannot hold such a matrix, given that 8 divides N and the group size divides K."""
        return "K is not a multiple of 8" if k % 8 != 0 else None

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        raise NotImplementedError

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        """One of `functions`, on copies of `self.tensors`."""
        raise NotImplementedError

    def bind_as_a_client(self, *tensors: torch.Tensor) -> Matmul:
        first = self.bind(self.functions[0], *tensors)
        second = first if self.few_rows == math.inf else self.bind(self.functions[1], *tensors)
        return lambda x: (first if len(x) <= self.few_rows else second)(x)

    @classmethod
    def problem(cls, layer: Problem) -> Problem:
        """What the planner is asked when this layout holds `layer`."""
        return layer._replace(layout=cls.layout)


class Gemm(Sample):
    layout = "gemm"
    functions = ("gemm_forward_cuda",)

    @staticmethod
    def misfit(k: int, group_size: int) -> str | None:
        return None

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        qweight, qzeros = (
            _words(values.unflatten(1, (-1, 8))[..., COLUMN_OF_NIBBLE].flatten(1))
            for values in (weights.codes, weights.zeros)
        )
        return [qweight, scales, qzeros]

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        qweight, scales, qzeros = tensors
        return lambda x: awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8)


class Gemv(Sample):
    layout = "gemv"
    functions = ("gemv_forward_cuda", "gemmv2_forward_cuda")
    few_rows = 8

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        scales, zeros = (_pad_groups(values, weights.group_size).T for values in (scales, weights.zeros))
        return [_words(weights.codes.T), scales, _words(zeros)]

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        (qweight, scales, qzeros), size = tensors, self.weights.group_size
        if function == "gemv_forward_cuda":
            return lambda x: awq_ext.gemv_forward_cuda(x, qweight, scales, qzeros, size)
        return lambda x: awq_ext.gemmv2_forward_cuda(x, qweight, scales, qzeros, size, 8)


class GemvFast(Sample):
    layout = "gemv_fast"
    functions = ("gemv_forward_cuda_decode", "gemm_forward_cuda_prefill")
    few_rows = 7

    @staticmethod
    def misfit(k: int, group_size: int) -> str | None:
        if group_size < 128 and group_size not in (32, 64):
            return "prefill needs a group size of 32, 64, or 128 or more"
        return "K is not a multiple of 64" if k % 64 != 0 else None

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        # The axes are n / 4, n % 4, k / 64, k % 64 / 32, k % 32 / 8 (the nibble) and k % 8.
        tiles = weights.codes.T.reshape(weights.n // 4, 4, -1, 2, 4, 8).permute(0, 2, 1, 3, 5, 4)
        padded = (_pad_groups(values, weights.group_size) for values in (scales, -scales * weights.zeros))
        return [_words(tiles.flatten(1), torch.int16), *padded]

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        (qweight, scales, qzeros), w = tensors, self.weights
        if function == "gemm_forward_cuda_prefill":
            return lambda x: awq_v2_ext.gemm_forward_cuda_prefill(x, qweight, scales, qzeros)
        return lambda x: awq_v2_ext.gemv_forward_cuda_decode(
            x, qweight, scales, qzeros, len(x), w.n, w.k, w.group_size
        )


class Gptq(Sample):
    layout = "gptq"
    functions = ("q4_matmul", "gemm_half_q_half")

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        # With g_idx, which most checkpoints have: the shapes alone do not decide every group size.
        rows = self.rows()
        g_idx = (rows // weights.group_size).int()
        return [_words(weights.codes[rows].T).T, _words((weights.zeros + 15) % 16), scales, g_idx]

    def rows(self) -> torch.Tensor:
        return torch.arange(self.weights.k, device=self.weights.device)

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        (qweight, qzeros, scales, g_idx), n = tensors, self.weights.n
        if function == "q4_matmul":
            q4 = exl_ext.make_q4(qweight, qzeros, scales, g_idx, qweight.get_device())
            return _into_new_output(lambda x, out: exl_ext.q4_matmul(x, q4, out), n)
        handle = exlv2_ext.make_q_matrix(
            qweight, ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, qzeros, scales, g_idx, ABSENT
        )
        return _into_new_output(lambda x, out: exlv2_ext.gemm_half_q_half(x, handle, out, False), n)


class GptqActOrder(Gptq):
    def rows(self) -> torch.Tensor:
        rows = self.weights.shuffled_rows()
        self.dense = self.weights.dense[rows]
        return rows


class Exl2(Sample):
    """Each of `widths` takes an equal share of the groups. Every weight is exact in 16 bits."""

    layout = "exl2"
    functions = ("gemm_half_q_half",)
    widths: tuple[int, ...] = (5, 4, 4, 3)

    @staticmethod
    def misfit(k: int, group_size: int) -> str | None:
        if k > MOST_EXL2_ROWS:
            return f"K is above {MOST_EXL2_ROWS}"
        return "the group size is not a multiple of 32" if group_size % 32 != 0 else None

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        count, size = len(scales), weights.group_size
        widths = [self.widths[group * len(self.widths) // count] for group in range(count)]
        runs = [(bits, len(list(run))) for bits, run in itertools.groupby(widths)]
        codes = [weights.draw(2**bits, groups * size, weights.n) for bits, groups in runs]
        q_weight = torch.cat([_bit_streams(part, bits) for part, (bits, _) in zip(codes, runs, strict=True)])

        bits = torch.tensor(widths, device=weights.device)
        q_groups = torch.stack([bits, (bits.cumsum(0) - bits) * size // 32], 1).flatten()
        roots = 4 << weights.draw(3, count, weights.n)
        scale_max, perm = 1 / (2048 << bits), weights.shuffled_rows()
        stored = weights.expand(
            torch.cat(codes), 1 << bits[:, None] - 1, roots.int() ** 2 * scale_max[:, None]
        )
        self.dense = stored[perm.argsort()]
        indices = perm.short(), perm.argsort().short()
        return [q_weight, *indices, _words(roots - 1), scale_max.to(scales.dtype), q_groups.short()]

    def _handle(self, *tensors: torch.Tensor) -> int:
        q_weight, perm, invperm, q_scale, scale_max, q_groups = tensors
        return exlv2_ext.make_q_matrix(
            q_weight, perm, invperm, q_scale, scale_max, q_groups, ABSENT, ABSENT, ABSENT, ABSENT
        )

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        handle, n = self._handle(*tensors), self.weights.n
        return _into_new_output(lambda x, out: exlv2_ext.gemm_half_q_half(x, handle, out, False), n)

    @classmethod
    def problem(cls, layer: Problem) -> Problem:
        # K is padded by how the groups fall, which eight columns show as well as all.
        narrow = cls(Weights(layer.k, 8, layer.group_size, torch.device("cpu")))
        problem = EXLV2.matrix(narrow._handle(*narrow.tensors)).problem(layer.m, layer.dtype)
        return problem._replace(device=layer.device, n=layer.n)


SAMPLES: dict[str, type[Sample]] = {
    "gemm": Gemm,
    "gemv": Gemv,
    "gemv_fast": GemvFast,
    "gptq": Gptq,
    "gptq_act_order": GptqActOrder,
    "exl2": Exl2,
}
