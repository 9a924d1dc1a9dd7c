"""Run every op on this machine against independently computed values."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

import awq_ext
from kernels_py._arguments import name_of
from kernels_py._cli import options
from kernels_py._native import NAME, extension
from kernels_py._plans import Problem, force_main_loop

LAYERS = ((576, 192, 64), (1024, 512, 128), (160, 72, 32), (100, 64, 100), (96, 40, 16))  # K, N, group size
ROWS = (1, 13, 32, 50, 200)
DTYPES = ((torch.float16, torch.float16), (torch.bfloat16, torch.float16), (torch.bfloat16, torch.bfloat16))
COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)

Case = tuple[str, str, Callable[[], torch.Tensor], torch.Tensor]  # op, details, call, expected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    device = options.choose_device(arguments.device)
    if extension.module is not None:
        print(f"ok    {NAME} loads")
    elif extension.is_built or device.type == "cuda":
        print(f"FAIL  {extension.problem}")
        return 1
    else:
        print(f"note  {extension.problem}")

    outcomes: dict[str, list[bool]] = {}
    for op, details, call, expected in _cases(device):
        got = call().cpu()
        matches = got.dtype == expected.dtype and torch.equal(got, expected)
        outcomes.setdefault(op, []).append(matches)
        if not matches:
            print(f"FAIL  {op}: wrong values for {details}")
    for op, results in outcomes.items():
        print(f"{'ok  ' if all(results) else 'FAIL'}  {op}: {sum(results)} of {len(results)} cases match")
    passed = all(all(results) for results in outcomes.values())
    caveat = "" if device.type == "cuda" else "; no GPU kernel was run"
    print(f"{'Passed' if passed else 'Failed'} on {options.describe_device(device)}{caveat}.")
    return 0 if passed else 1


def _cases(device: torch.device) -> Iterator[Case]:
    """Small integers times powers of two make every sum exact, so results must match bit for bit."""
    draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
    for (k, n, group_size), (dtype, scale_dtype) in itertools.product(LAYERS, DTYPES):
        codes, zeros = draw(16, (k, n)), draw(16, (k // group_size, n))
        scales = 0.5 ** draw(4, 8, zeros.shape).double()
        weights = (codes - zeros.repeat_interleave(group_size, 0)) * scales.repeat_interleave(group_size, 0)
        packed = _pack(codes).to(device), scales.to(device, scale_dtype), _pack(zeros).to(device)
        layer = f"K = {k}, N = {n}, group size {group_size}, {name_of(scale_dtype)} scales"
        if dtype == scale_dtype:
            dequantize = functools.partial(awq_ext.dequantize_weights_cuda, *packed, 0, 0, 0, False)
            yield "dequantize_weights_cuda", layer, dequantize, weights.to(dtype)
        for m in ROWS:
            x = draw(-3, 4, (m, k)).double()
            for loop in _loops(Problem(device, m, k, n, group_size, dtype, scale_dtype)):
                yield (
                    f"gemm_forward_cuda ({loop or 'plain PyTorch'})",
                    f"{name_of(dtype)} x, M = {m}, {layer}",
                    functools.partial(_gemm, loop, x.to(device, dtype), *packed),
                    (x @ weights).to(dtype),
                )


def _pack(values: torch.Tensor) -> torch.Tensor:
    """Apart from kernels_py.pack on purpose, so that the two cannot share a mistake."""
    nibbles = values.unflatten(1, (-1, 8))[..., COLUMN_OF_NIBBLE]
    unsigned = (nibbles * 16 ** torch.arange(8)).sum(-1)
    return torch.where(unsigned < 2**31, unsigned, unsigned - 2**32).int()


def _loops(problem: Problem) -> list[str | None]:
    if problem.device.type != "cuda":
        return [None]
    return [loop for loop, obstacle in problem.obstacles().items() if not obstacle]


def _gemm(
    loop: str | None, x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> torch.Tensor:
    with force_main_loop(loop):
        return awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8)
