"""What the benchmark needs of a matmul to time it, and that for ours and for dense cuBLAS."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._formats.activations import FP8_WHERE_FASTER
from kernels_py._runtime.plans import Override
from kernels_py._tools.harness import fp8
from kernels_py._tools.harness.samples import SAMPLES, Gemm, Matmul, Sample, Weights

BASE_LAYOUT = Gemm.layout.name  # which peers and the other layouts are compared with
WITH_FP8 = ", FP8 x"  # ends a row's name
Bind = Callable[..., Matmul]  # takes a copy of the weights


class Layer(Weights):
    """Random 4-bit weights, and the numbers of rows that will be timed on them."""

    def __init__(self, k: int, n: int, group_size: int, rows: Sequence[int], device: torch.device) -> None:
        super().__init__(k, n, group_size, device)
        self.rows, self.packed = rows, Gemm(self).tensors
        self._activations = {
            dtype: torch.randn(max(rows), k, dtype=dtype, device=device) for dtype in FLOAT_DTYPES
        }

    def x(self, m: int, dtype: torch.dtype) -> torch.Tensor:
        return self._activations[dtype][:m]

    def __str__(self) -> str:
        return f"{self.k}x{self.n}"


class Prepared(NamedTuple):
    """A contender's own form of the weights, and its matmul on x and any copy of them."""

    weights: Sequence[torch.Tensor]
    bind: Bind
    dense: torch.Tensor | None = None  # if the weights are not the layer's
    schedules: Sequence[tuple[str, Bind]] = ()  # by name; the fastest of these and `bind` is timed


class Contender(NamedTuple):
    prepare: Callable[[Layer], Prepared]
    dtype: torch.dtype = torch.float16
    most_rows: float = float("inf")
    override: Override | None = None  # replaces the thread's own while this one runs
    has_fp8_activations: bool = False


def _ours(kind: type[Sample], scale_dtype: torch.dtype, layer: Layer) -> Prepared:
    sample = kind(layer, scale_dtype)
    return Prepared(sample.tensors, sample.bind_as_a_client, sample.dense)


def label(layout: str, dtype: torch.dtype) -> str:
    return f"{layout} {'fp16' if dtype == torch.float16 else 'bf16'}"


def ours(layout: str, dtype: torch.dtype) -> dict[str, Contender]:
    """The GEMM layout runs in every pair of dtypes, and the others in `dtype` with fp16 scales."""
    prepare = functools.partial(_ours, SAMPLES[layout], torch.float16)
    if layout != BASE_LAYOUT:
        return {label(layout, dtype): Contender(prepare, dtype)}
    all_bf16 = Contender(functools.partial(_ours, Gemm, torch.bfloat16), torch.bfloat16)
    mixed = {label(layout, each): Contender(prepare, each) for each in FLOAT_DTYPES}
    return mixed | {"gemm bf16, bf16 scales": all_bf16}


def _ours_with_fp8(kind: type[Sample], layer: Layer) -> Prepared:
    sample = kind(layer)
    return Prepared(sample.tensors, functools.partial(fp8.bind, sample, FP8_WHERE_FASTER), sample.dense)


def ours_with_fp8(layout: str, dtype: torch.dtype) -> dict[str, Contender]:
    """As a user gets them: quantizing x counts, and few rows stay in 16 bits."""
    if layout not in fp8.FP8_SAMPLES:
        return {}
    prepare = functools.partial(_ours_with_fp8, SAMPLES[layout])
    return {
        label(layout, each) + WITH_FP8: Contender(prepare, each, has_fp8_activations=True)
        for each in (FLOAT_DTYPES if layout == BASE_LAYOUT else [dtype])
    }


def ours_as_ampere(main_loop: str | None) -> Contender:
    """The GEMM layout in fp16. Overrides do not merge, so this one repeats the forced main loop."""
    prepare = functools.partial(_ours, Gemm, torch.float16)
    return Contender(prepare, override=Override(main_loop, as_ampere=True))


def _cublas(layer: Layer) -> Prepared:
    return Prepared([layer.dense.T.half().contiguous()], lambda w: lambda x: torch.nn.functional.linear(x, w))


OURS = label(BASE_LAYOUT, torch.float16)
OURS_AS_AMPERE = f"{OURS} as Ampere"
CUBLAS = "fp16 cuBLAS"
BASELINE = {CUBLAS: Contender(_cublas)}
