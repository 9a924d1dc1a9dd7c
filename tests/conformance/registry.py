"""Every op, through each public function that reaches it. An entry here joins every test of this folder."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import attention_cases
import kinds
from attention_calls import CopyKv, attention_of
from calls import (
    Activation,
    Align,
    Experts,
    Grouped,
    JoinedRotary,
    Lora,
    Norm,
    NormOfSum,
    Rotary,
    SummedNorm,
    TopK,
    skewed_ids,
)
from fp8_calls import Fp8Matmul, Fp8Weights
from matmul_calls import Dequantize, Fused, TiledDequantize, TiledExperts, TiledGrouped, matmul_with
from paged_calls import PagedStep, PagedStore
from step_calls import DenseGemv, Guesses, RingStep, Sample, SlotSum
from support import FP16, GPU_PATHS


class Request(NamedTuple):
    device: torch.device
    tokens: int
    dtype: torch.dtype = FP16
    scale_dtype: torch.dtype = FP16
    exact: bool = True  # whether a matmul's sums need no rounding


class Entry(NamedTuple):
    make: Callable  # a Request -> a Call, large enough on a GPU that its sums are split
    loops: tuple[str, ...] = ()  # of GPU_PATHS, to be forced in turn


def matmul(kind, r, call=matmul_with):
    # Prefill's shapes then fit several group sizes.
    k = 1024 if r.device.type == "cuda" else 256
    return call(kind(k, 256, 128, r.device, r.scale_dtype, r.exact), r.tokens, r.dtype)


def grouped(shared, r):
    experts = Experts(4, 1024 if r.device.type == "cuda" else 256, 64, 64, r.device, r.scale_dtype, r.exact)
    return Grouped(experts, skewed_ids(r.tokens, 2, 4), r.dtype, shared)


def tiled_grouped(kind, r):
    experts = TiledExperts(
        kind, 4, 992 if r.device.type == "cuda" else 224, 64, 64, r.device, r.scale_dtype, r.exact
    )
    return TiledGrouped(experts, skewed_ids(r.tokens, 2, 4), r.dtype)


def tiled_dequantize(r):
    return TiledDequantize(
        kinds.TILED["int3"](96, 8 * r.tokens, 32, r.device, r.scale_dtype, r.exact), r.dtype
    )


def attention(kind, size, r):
    room = 10 + (8000 if r.device.type == "cuda" else 200) // max(r.tokens, 1)
    lengths = torch.randint(room + 5, [r.tokens]).tolist()
    # A compiled copy may alter a NaN, so nothing is poisoned.
    return attention_of(
        kind(r.device, r.dtype, size=size, room=room, lengths=lengths, alibi=True, poisoned=False)
    )


def room_for(r):
    return 12 + (4000 if r.device.type == "cuda" else 100) // max(r.tokens, 1)


def ring(tokens, r, **options):
    lengths = torch.randint(2 * room_for(r), [r.tokens]).tolist()
    return RingStep(r.device, r.dtype, lengths, tokens=tokens, room=room_for(r), poisoned=False, **options)


def paged(r):
    return PagedStep(r.device, r.dtype, torch.randint(room_for(r), [r.tokens]).tolist(), poisoned=False)


def copy(source, target, r):
    return CopyKv(r.device, (r.tokens, 2, 5, 32), source or r.dtype, target or r.dtype)


ROUTED_LOOPS = tuple(name for name in GPU_PATHS if name != "blas")
OPS = {
    **{
        name: Entry(functools.partial(matmul, kind), tuple(GPU_PATHS) if name in kinds.PIPELINES else ())
        for name, kind in (kinds.FUNCTIONS | kinds.only("uneven")).items()
    },
    # The tiled layouts share their bindings, and have these two ways to hold scales.
    "int8": Entry(functools.partial(matmul, kinds.TILED["int8"]), tuple(GPU_PATHS)),
    "nvfp4": Entry(functools.partial(matmul, kinds.TILED["nvfp4"])),
    "tiled-grouped": Entry(functools.partial(tiled_grouped, kinds.TILED["mxfp4"]), ROUTED_LOOPS),
    "tiled-dequantize": Entry(tiled_dequantize),
    "fused": Entry(functools.partial(matmul, kinds.Layer, call=Fused), tuple(GPU_PATHS)),
    "fp8-activations": Entry(functools.partial(matmul, kinds.Layer, call=Fp8Matmul)),
    "fp8-by-fp8": Entry(functools.partial(matmul, Fp8Weights, call=Fp8Matmul)),
    "dequantize": Entry(lambda r: Dequantize(Experts(r.tokens, 64, 24, 32, r.device, r.dtype, r.exact))),
    "grouped": Entry(functools.partial(grouped, True), ROUTED_LOOPS),
    "grouped-by-slot": Entry(functools.partial(grouped, False)),
    "norm": Entry(lambda r: Norm(r.device, (r.tokens, 3, 128), r.dtype)),
    "wide-norm": Entry(lambda r: Norm(r.device, (r.tokens, 9001), torch.float32)),
    "summed-norm": Entry(lambda r: SummedNorm(r.device, (r.tokens, 3, 128), r.dtype)),
    "wide-summed-norm": Entry(lambda r: SummedNorm(r.device, (r.tokens, 9001), torch.float32)),
    "norm-of-sum": Entry(lambda r: NormOfSum(r.device, (r.tokens, 3, 128), r.dtype)),
    "activation": Entry(lambda r: Activation(r.device, (r.tokens, 3, 64), r.dtype)),
    "rotary": Entry(lambda r: Rotary(r.device, (r.tokens, 3), dtype=r.dtype)),
    "joined-rotary": Entry(lambda r: JoinedRotary(r.device, r.tokens, dtype=r.dtype)),
    "topk": Entry(lambda r: TopK(r.device, r.tokens, 64, 4)),
    "align": Entry(lambda r: Align(r.device, skewed_ids(r.tokens, 16, 3), 3, 8)),
    **{
        f"{name}-attention": Entry(functools.partial(attention, kind, 64))
        for name, kind in (attention_cases.KINDS | {"masked": attention_cases.Masked}).items()
    },
    "portable-attention": Entry(functools.partial(attention, attention_cases.Ring, 24)),
    "causal-attention": Entry(lambda r: Guesses(r.device, r.dtype, r.tokens, room=room_for(r))),
    "step-attention": Entry(functools.partial(ring, 1)),
    "fp8-step-attention": Entry(functools.partial(ring, 3, is_fp8=True)),
    "paged-attention": Entry(paged),
    "paged-store": Entry(lambda r: PagedStore(r.device, r.dtype, r.tokens)),
    "slot-sum": Entry(lambda r: SlotSum(r.device, r.dtype, r.tokens)),
    "dense-gemv": Entry(lambda r: DenseGemv(r.device, r.dtype, r.tokens)),
    "lora": Entry(lambda r: Lora(r.device, r.tokens, 1100, [(72, 16), (9, None), (40, 3)], r.dtype)),
    "gated-lora": Entry(lambda r: Lora(r.device, r.tokens, 64, [(40, 8)] * 2, r.dtype, False, True, 1)),
    "sample": Entry(lambda r: Sample(r.device, r.tokens, 1000, r.dtype)),
    "copy": Entry(functools.partial(copy, None, None)),
    "copy-to-fp8": Entry(functools.partial(copy, None, torch.uint8)),
    "copy-from-fp8": Entry(functools.partial(copy, torch.uint8, None)),
}
