"""A Llama-3-8B block's norm, rotary embedding and activation, against a copy of as many bytes."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import awq_ext
from kernels_py._tools.bench import measure
from kernels_py._tools.bench.tables import print_table
from kernels_py._tools.harness import formulas, options, timing

HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, INTERMEDIATE = 32, 8, 128, 4096, 14336
MANY_TOKENS = 8192
EPS = 1e-5

Draw = Callable[..., torch.Tensor]  # normal activations [1, tokens, *shape]


class Work(NamedTuple):
    run: Callable[..., None]  # takes a copy of `tensors`
    tensors: list[torch.Tensor]
    expected: dict[int, torch.Tensor]  # the checked tokens of each output, by its place in `tensors`
    moved_bytes: int  # of activations, read and written


def _checked(activations: torch.Tensor) -> torch.Tensor:
    return activations[:, :: max(1, activations.shape[1] // measure.CHECKED_ROWS)]


def _norm(draw: Draw) -> Work:
    x, weight = draw(HIDDEN), draw(HIDDEN)[0, 0].clone()
    return Work(
        lambda x, out: awq_ext.layernorm_forward_cuda(x, weight, out, EPS),
        [x, torch.zeros_like(x)],
        {1: formulas.rms_norm(_checked(x), weight, EPS)},
        2 * x.nbytes,
    )


def _rotary(draw: Draw) -> Work:
    tensors = [draw(HEADS, HEAD_SIZE), draw(KV_HEADS, HEAD_SIZE)]
    # Position 0 would turn nothing.
    rows = torch.arange(tensors[0].shape[1] + 1, device=tensors[0].device)
    positions, table = rows[None, 1:].clone(), formulas.cos_sin(rows, HEAD_SIZE).to(tensors[0].dtype)
    return Work(
        lambda query, key: awq_ext.rotary_embedding_neox(positions, query, key, HEAD_SIZE, table),
        tensors,
        dict(enumerate(formulas.rotate(_checked(each), table[_checked(positions)]) for each in tensors)),
        2 * sum(each.nbytes for each in tensors),
    )


def _activation(draw: Draw) -> Work:
    out, x = draw(INTERMEDIATE), draw(2 * INTERMEDIATE)
    return Work(
        awq_ext.silu_and_mul, [out, x], {0: formulas.silu_and_mul(_checked(x))}, out.nbytes + x.nbytes
    )


FUNCTIONS = {"layernorm_forward_cuda": _norm, "rotary_embedding_neox": _rotary, "silu_and_mul": _activation}


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    return functools.partial(_report, options.DTYPES[arguments.dtype])


def _report(dtype: torch.dtype, device: torch.device) -> None:
    def draw(tokens: int, *shape: int) -> torch.Tensor:
        return torch.randn(1, tokens, *shape, dtype=dtype, device=device)

    table = {}
    for name, make in FUNCTIONS.items():
        one, many = (make(functools.partial(draw, tokens)) for tokens in (1, MANY_TOKENS))
        # One token's activations are in L2, where the kernel before leaves them.
        one_us = _time(name, one, copies=1)
        many_us = _time(name, many, timing.copies_past_l2(sum(each.nbytes for each in many.tensors)))
        copy_us = measure.copy_us(many.moved_bytes // 2, device)
        table[name] = [one_us, many_us, copy_us, many.moved_bytes / many_us / 1e3, 100 * copy_us / many_us]
    columns = [("T=1", 2), (f"T={MANY_TOKENS}", 1), ("copy", 1), ("GB/s", 0), ("% of the copy's", 0)]
    print_table("elementwise", columns, table)


def _time(name: str, work: Work, copies: int) -> float:
    sets = [[tensor.clone() for tensor in work.tensors] for _ in range(copies)]
    work.run(*sets[-1])
    for place, expected in work.expected.items():
        measure.require_close(_checked(sets[-1][place]), expected, f"from {name}")
    return timing.device_us([functools.partial(work.run, *tensors) for tensors in sets])
