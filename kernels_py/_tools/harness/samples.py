"""Random matrices in every layout, and the functions that clients multiply them with."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

import awq_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
from kernels_py._formats.awq_gemv_fast import is_group_size
from kernels_py._formats.common import pack_nibbles
from kernels_py._formats.exl2 import MAX_ROWS as MOST_EXL2_ROWS
from kernels_py._formats.exl2 import pack_stream
from kernels_py._formats.layout import Layout
from kernels_py._formats.numbers import E2M1, E8M0_BIAS, FP8, Unpacked
from kernels_py._formats.registry import INT4_LAYOUTS, LAYOUTS, TILED_LAYOUTS
from kernels_py._formats.tiled import Tiled as TiledLayout
from kernels_py._ops.matmul import STANDARD
from kernels_py._ops.tiled import NUMBERS, tiled_gemm
from kernels_py._runtime.plans import Problem
from kernels_py.compat._handles import EXLV2

Matmul = Callable[[torch.Tensor], torch.Tensor]

ABSENT = torch.empty(1, 1, device="meta")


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


def _into_new_output(fill: Callable[[torch.Tensor, torch.Tensor], None], n: int) -> Matmul:
    def matmul(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), n)
        fill(x, out)
        return out

    return matmul


class Sample:
    """`tensors` hold the matrix `dense` [K, N], in the order that the layout's functions take them."""

    layout: Layout
    functions: tuple[str, ...]
    few_rows = math.inf  # clients call the second function above this
    other_functions: tuple[str, ...] = ()  # which read the tensors, but multiply nothing

    def __init__(self, weights: Weights, scale_dtype: torch.dtype = torch.float16) -> None:
        self.weights, self.dense = weights, weights.dense
        self.tensors = [tensor.contiguous() for tensor in self.pack(weights, weights.scales.to(scale_dtype))]

    @classmethod
    def misfit(cls, k: int, n: int, group_size: int) -> str | None:
        """Why the layout cannot hold such a matrix, given that 8 divides N and the group size divides K."""
        if k % cls.layout.k_multiple != 0:
            return f"K is not a multiple of {cls.layout.k_multiple}"
        try:
            cls.layout.check_layer(k, n, group_size)
        except ValueError as error:
            return str(error)
        return None

    def pack(self, weights: Weights, scales: torch.Tensor) -> Sequence[torch.Tensor]:
        return INT4_LAYOUTS[self.layout.name].pack(weights.codes, scales, weights.zeros)

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        """One of `functions`, on copies of `self.tensors`."""
        op, size = STANDARD[self.layout.name], self.weights.group_size
        return lambda x: op(x, *tensors, size)

    def bind_as_a_client(self, *tensors: torch.Tensor) -> Matmul:
        first = self.bind(self.functions[0], *tensors)
        second = first if self.few_rows == math.inf else self.bind(self.functions[1], *tensors)
        return lambda x: (first if len(x) <= self.few_rows else second)(x)

    @classmethod
    def problem(cls, layer: Problem) -> Problem:
        """What the planner is asked when this layout holds `layer`."""
        return layer._replace(layout=cls.layout.name)


class Gemm(Sample):
    layout = LAYOUTS["gemm"]
    functions = ("gemm_forward_cuda",)
    other_functions = ("dequantize_weights_cuda",)

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        qweight, scales, qzeros = tensors
        return lambda x: awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8)


class Gemv(Sample):
    layout = LAYOUTS["gemv"]
    functions = ("gemv_forward_cuda", "gemmv2_forward_cuda")
    few_rows = 8

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        (qweight, scales, qzeros), size = tensors, self.weights.group_size
        if function == "gemv_forward_cuda":
            return lambda x: awq_ext.gemv_forward_cuda(x, qweight, scales, qzeros, size)
        return lambda x: awq_ext.gemmv2_forward_cuda(x, qweight, scales, qzeros, size, 8)


class GemvFast(Sample):
    layout = LAYOUTS["gemv_fast"]
    functions = ("gemv_forward_cuda_decode", "gemm_forward_cuda_prefill")
    few_rows = 7

    @classmethod
    def misfit(cls, k: int, n: int, group_size: int) -> str | None:
        if not is_group_size(group_size):
            return "prefill needs a group size of 32, 64, or 128 or more"
        return super().misfit(k, n, group_size)

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        (qweight, scales, qzeros), w = tensors, self.weights
        if function == "gemm_forward_cuda_prefill":
            return lambda x: awq_v2_ext.gemm_forward_cuda_prefill(x, qweight, scales, qzeros)
        return lambda x: awq_v2_ext.gemv_forward_cuda_decode(
            x, qweight, scales, qzeros, len(x), w.n, w.k, w.group_size
        )


class Gptq(Sample):
    layout = LAYOUTS["gptq"]
    functions = ("q4_matmul", "gemm_half_q_half")

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        # With g_idx, which most checkpoints have: the shapes alone do not decide every group size.
        rows = self.rows()
        g_idx = (rows // weights.group_size).int()
        qweight, scales, qzeros = INT4_LAYOUTS["gptq"].pack(weights.codes[rows], scales, weights.zeros)
        return [qweight, qzeros, scales, g_idx]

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

    layout = LAYOUTS["exl2"]
    functions = ("gemm_half_q_half",)
    widths: tuple[int, ...] = (5, 4, 4, 3)

    @classmethod
    def misfit(cls, k: int, n: int, group_size: int) -> str | None:
        if k > MOST_EXL2_ROWS:
            return f"K is above {MOST_EXL2_ROWS}"
        return "the group size is not a multiple of 32" if group_size % 32 != 0 else None

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        count, size = len(scales), weights.group_size
        widths = [self.widths[group * len(self.widths) // count] for group in range(count)]
        runs = [(bits, len(list(run))) for bits, run in itertools.groupby(widths)]
        codes = [weights.draw(2**bits, groups * size, weights.n) for bits, groups in runs]
        q_weight = torch.cat([pack_stream(part, bits) for part, (bits, _) in zip(codes, runs, strict=True)])

        bits = torch.tensor(widths, device=weights.device)
        q_groups = torch.stack([bits, (bits.cumsum(0) - bits) * size // 32], 1).flatten()
        roots = 4 << weights.draw(3, count, weights.n)
        scale_max, perm = 1 / (2048 << bits), weights.shuffled_rows()
        stored = weights.expand(
            torch.cat(codes), 1 << bits[:, None] - 1, roots.int() ** 2 * scale_max[:, None]
        )
        self.dense = stored[perm.argsort()]
        indices = perm.short(), perm.argsort().short()
        return [q_weight, *indices, pack_nibbles(roots - 1), scale_max.to(scales.dtype), q_groups.short()]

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


class Tiled(Sample):
    """Codes and scales span so few powers of two that sums can be exact."""

    layout: TiledLayout

    def pack(self, weights: Weights, scales: torch.Tensor) -> list[torch.Tensor]:
        (k, n), bits, block = weights.codes.shape, self.layout.bits, self.layout.block
        if self.layout.name == "mxfp4":
            values = Unpacked(weights.codes, E8M0_BIAS - 8 + weights.draw(3, k // block, n))
        elif self.layout.name == "nvfp4":
            values = Unpacked(
                weights.codes,
                0x38 + 4 * weights.draw(4, k // block, n),
                None,
                scales.new_full([n], 2**-8).float(),
            )
        elif self.layout.name == "fp8":
            values = Unpacked(weights.draw(2, k, n) << 7 | 0x38 + weights.draw(32, k, n), scales)
        else:
            values = Unpacked(weights.draw(1 << bits, k, n), scales, weights.draw(1 << bits, *scales.shape))
        self.dense = self._expanded(values)
        tensors = self.layout.encode(values)
        return [tensors[name] for name in ("qweight", "scales", "column_scales")]

    def _expanded(self, values: Unpacked) -> torch.Tensor:
        codes, scales, zeros, global_scales = values
        if zeros is not None:
            return self.weights.expand(codes, zeros, scales)
        if not self.layout.block:
            return codes.view(FP8).float() * scales.repeat_interleave(self.weights.group_size, 0)
        sizes = torch.tensor(E2M1, device=codes.device)[codes.int() % 8]
        steps = (
            (scales.float() - E8M0_BIAS).exp2()
            if global_scales is None
            else scales.view(FP8).float() * global_scales
        )
        return sizes.where(codes < 8, -sizes) * steps.repeat_interleave(self.layout.block, 0)

    @classmethod
    def misfit(cls, k: int, n: int, group_size: int) -> str | None:
        return super().misfit(k, n, cls.layout.block or group_size)

    def bind(self, function: str, *tensors: torch.Tensor) -> Matmul:
        sizes = NUMBERS.index(self.layout.name), self.weights.k, self.layout.block or self.weights.group_size
        return lambda x: tiled_gemm(x, *tensors, *sizes, None)

    @classmethod
    def problem(cls, layer: Problem) -> Problem:
        size = layer.k if cls.layout.block else layer.group_size
        return layer._replace(
            layout=cls.layout.name, bits=cls.layout.bits, group_size=size, scale_dtype=torch.float16
        )


def _samples() -> Iterator[tuple[str, type[Sample]]]:
    """A layout that none of the five modules has a function for runs through its op."""
    in_modules = {kind.layout: kind for kind in (Gemm, Gemv, GemvFast, Gptq, Exl2)}
    for name, layout in LAYOUTS.items():
        base = Tiled if name in TILED_LAYOUTS else Sample
        yield (
            name,
            in_modules.get(layout) or type(name, (base,), {"layout": layout, "functions": (layout.op,)}),
        )
        if layout is Gptq.layout:
            yield "gptq_act_order", GptqActOrder


SAMPLES = dict(_samples())
