"""The norm, the rotary embedding and the activation."""

import itertools
from collections.abc import Iterator

import torch

import awq_ext
from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, name_of
from kernels_py._tools.check.cases import FLOAT32_ROUNDOFF, Case, rounded
from kernels_py._tools.harness import formulas

WIDTHS = (128, 42)  # whole 16-byte vectors, and not
TOKENS, HEADS, KV_HEADS = 5, 4, 2
EPS = 1e-5


def cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    for dtype, width, make in itertools.product(FLOAT_DTYPES_AND_FP32, WIDTHS, (_norm, _rotary, _activation)):
        values = torch.randn(1, TOKENS, HEADS + KV_HEADS, width, generator=generator).to(dtype)
        yield make(f"{name_of(dtype)}, width {width}", values, device)


def _norm(details: str, values: torch.Tensor, device: torch.device) -> Case:
    x, weight = values.flatten(1, 2), values[0, 0, 0].flip(0)

    def call() -> torch.Tensor:
        out = torch.zeros_like(x, device=device)
        awq_ext.layernorm_forward_cuda(x.to(device), weight.to(device), out, EPS)
        return out

    exact = formulas.rms_norm(x, weight, EPS)
    error = (len(weight) + 8) * FLOAT32_ROUNDOFF * exact.abs()  # the sum, the root and the products
    return Case("elementwise, layernorm_forward_cuda", details, call, *rounded(exact, x.dtype, error))


def _rotary(details: str, heads: torch.Tensor, device: torch.device) -> Case:
    size = heads.shape[-1]
    positions = torch.arange(TOKENS)[None] * 7
    table = formulas.cos_sin(torch.arange(7 * TOKENS), size).to(heads.dtype)

    def call() -> torch.Tensor:
        query, key = (part.clone().to(device) for part in heads.split([HEADS, KV_HEADS], 2))
        awq_ext.rotary_embedding_neox(positions.to(device), query, key, size, table.to(device))
        return torch.cat([query, key], 2)

    exact = formulas.rotate(heads, table[positions])
    error = 4 * FLOAT32_ROUNDOFF * heads.double().abs().max()  # two products and their sum
    return Case("elementwise, rotary_embedding_neox", details, call, *rounded(exact, heads.dtype, error))


def _activation(details: str, values: torch.Tensor, device: torch.device) -> Case:
    x = values.view(-1, 2 * values.shape[-1])
    exact = formulas.silu_and_mul(x)

    def call() -> torch.Tensor:
        out = torch.zeros(exact.shape, dtype=x.dtype, device=device)
        awq_ext.silu_and_mul(out, x.to(device))
        return out

    error = 32 * FLOAT32_ROUNDOFF * exact.abs()  # a GPU's exponential of up to 5, its division, two products
    return Case("elementwise, silu_and_mul", details, call, *rounded(exact, x.dtype, error))
