"""Routing and the grouped GEMM."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

import awq_ext
from kernels_py._base.arguments import name_of
from kernels_py._formats.fusion import GATES
from kernels_py._ops.grouped import awq_grouped_gemm
from kernels_py._ops.routing import sum_slots
from kernels_py._runtime.plans import Problem
from kernels_py._tools.check.cases import DTYPES, FLOAT32_ROUNDOFF, Case, loops_of, on_loop, rounded
from kernels_py._tools.harness import formulas
from kernels_py._tools.harness.moe import BLOCK_SIZE, Choice, Experts, Routing, grouped_gemm
from kernels_py._tools.harness.samples import Weights

ROUTERS = ((1, 8, 2), (70, 8, 2), (13, 300, 8))  # tokens, experts, and how many a token takes
LAYERS = ((256, 192, 64), (96, 72, 16))  # K, N and the group size
EXPERTS, TOP, TOKENS = 6, 2, (1, 150)
PROMPT, PROMPTS_LAYER = 700, (256, 512, 128)  # an expert gets several of the tallest tiles
SUMS = ((1, 8, 256), (70, 2, 72))  # tokens, slots of each, and columns


def cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    for tokens, experts, top in ROUTERS:
        yield from _routing(torch.randn(tokens, experts, generator=generator), top, device)
    for layer, dtypes in itertools.product(LAYERS, DTYPES):
        yield from _matmuls(Weights(*layer, torch.device("cpu"), exact=True), *dtypes, device)
    for dtypes in DTYPES[:2]:
        weights = Weights(*PROMPTS_LAYER, torch.device("cpu"), exact=True)
        yield from _matmuls(weights, *dtypes, device, [PROMPT])
        yield from _gated(weights, *dtypes, device)
        for shape in SUMS:
            yield _sum(weights, shape, dtypes[0], device)


def _routing(logits: torch.Tensor, top: int, device: torch.device) -> Iterator[Case]:
    tokens, experts = logits.shape
    details = f"T = {tokens}, top {top} of {experts}"
    weights, ids = formulas.top_k(logits, top)

    def choose() -> Choice:
        choice = Choice.blank(logits.to(device), top)
        awq_ext.topk_softmax(*choice, logits.to(device))
        return choice

    def align() -> torch.Tensor:
        routing = Routing.blank(ids.to(device), experts)
        awq_ext.moe_alig_block_size(ids.to(device, torch.int32), experts, BLOCK_SIZE, *routing)
        return torch.cat(list(routing))

    error = (experts + 64) * FLOAT32_ROUNDOFF * weights  # the sum, and two exponentials of up to 8
    yield Case(
        "experts, topk_softmax", details, lambda: choose().weights, *rounded(weights, logits.dtype, error)
    )
    yield Case("experts, topk_softmax", details, lambda: choose().ids, ids.int())
    yield Case(
        "experts, moe_alig_block_size", details, align, torch.cat(list(Routing.expected(ids, experts)))
    )


def _matmuls(
    weights: Weights,
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    device: torch.device,
    counts: Sequence[int] = TOKENS,
) -> Iterator[Case]:
    """Exact, as the matmuls' cases are: the routing weights are powers of two as well."""
    experts, k, n, group_size = (
        Experts(EXPERTS, weights, scale_dtype),
        weights.k,
        weights.n,
        weights.group_size,
    )
    tensors = [tensor.to(device) for tensor in experts.tensors]
    layer = f"K = {k}, N = {n}, group size {group_size}, {name_of(scale_dtype)} scales"
    for tokens, weighted in itertools.product(counts, (False, True)):
        x = weights.draw(7, tokens, TOP if weighted else 1, k).float() - 3
        ids, factors = _skewed(weights, tokens), 1 / (1 << weights.draw(3, tokens, TOP))
        expected = experts.expected(x, ids) * (factors[..., None] if weighted else 1)
        routing = Routing.expected(ids.to(device), EXPERTS)
        arguments = x.to(device, dtype), tensors, factors.to(device), routing, weighted
        for loop in loops_of(
            Problem(device, ids.numel(), k, n, group_size, dtype, scale_dtype, experts=EXPERTS)
        ):
            yield Case(
                f"experts, grouped_gemm_forward ({loop or 'CPU'})",
                f"{name_of(dtype)} x, T = {tokens}, mul_weights = {weighted}, {layer}",
                functools.partial(on_loop, loop, grouped_gemm, *arguments),
                expected.to(dtype),
            )


def _skewed(weights: Weights, tokens: int) -> torch.Tensor:
    """The first expert gets about a third of the slots, and the last a few."""
    return weights.draw(EXPERTS, 2, tokens, TOP).amin(0).long()


def _gated(
    weights: Weights, dtype: torch.dtype, scale_dtype: torch.dtype, device: torch.device
) -> Iterator[Case]:
    """The sums are exact, so only the activation and the last rounding can err."""
    experts, sizes = Experts(EXPERTS, weights, scale_dtype), (weights.k, weights.n, weights.group_size)
    tensors = [tensor.to(device) for tensor in experts.tensors]
    for tokens, gate in itertools.product((1, PROMPT), range(1, len(GATES))):
        x, ids = (weights.draw(7, tokens, 1, weights.k).float() - 3) / 4, _skewed(weights, tokens)
        gates, factors = experts.expected(x, ids).double().unflatten(2, (-1, 2)).unbind(3)
        cubic = math.sqrt(8 / math.pi) * (gates + 0.044715 * gates**3)
        exponents = gates if GATES[gate] == "silu" else cubic
        exact = gates * exponents.sigmoid() * factors
        error = 16 * (1 + exponents.abs()) * FLOAT32_ROUNDOFF * exact.abs()  # exp magnifies its argument's
        error += (gates * factors).abs() * torch.finfo(torch.float32).smallest_normal * 4  # and may overflow
        slots = torch.ones(ids.shape, device=device), *Routing.expected(ids.to(device), EXPERTS), False, gate
        for loop in loops_of(Problem(device, ids.numel(), *sizes, dtype, scale_dtype, experts=EXPERTS)):
            yield Case(
                f"experts, gated grouped GEMM ({loop or 'CPU'})",
                f"{name_of(dtype)} x, T = {tokens}, gate = {GATES[gate]}",
                functools.partial(on_loop, loop, awq_grouped_gemm, x.to(device, dtype), *tensors, *slots),
                *rounded(exact, dtype, error),
            )


def _sum(weights: Weights, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Case:
    slots, shares = weights.draw(31, *shape).float() - 15, 1 / (1 << weights.draw(4, *shape[:2]))
    call = functools.partial(sum_slots, slots.to(device, dtype), shares.to(device), False, None)
    expected = (slots * shares[..., None]).sum(1).to(dtype)
    return Case("experts, weighted sum", f"{name_of(dtype)} slots of shape {list(shape)}", call, expected)
