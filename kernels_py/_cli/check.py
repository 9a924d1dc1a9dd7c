"""Run every op on this machine against independently computed values."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

import awq_ext
from kernels_py._arguments import name_of
from kernels_py._bench.samples import SAMPLES, Exl2, Matmul, Sample, Weights
from kernels_py._cli import availability, options
from kernels_py._native import extensions
from kernels_py._plans import Problem, force_main_loop

# K, N and the group size. Prefill has to read the third one's group size from its scales.
LAYERS = ((576, 192, 64), (1024, 288, 128), (512, 32, 256), (160, 72, 32), (100, 64, 100), (96, 40, 16))
ROWS = (1, 13, 32, 50, 200)
DTYPES = ((torch.float16, torch.float16), (torch.bfloat16, torch.float16), (torch.bfloat16, torch.bfloat16))

Case = tuple[str, str, Callable[[], torch.Tensor], torch.Tensor]  # op, details, call, expected


class Exl2OfEveryWidth(Exl2):
    widths = (8, 6, 5, 4, 3, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    device = options.choose_device(arguments.device)
    if not _report_extensions(device):
        return 1
    passed = True
    for name, kind in (SAMPLES | {"exl2": Exl2OfEveryWidth}).items():
        if reason := availability.why_unavailable(kind.layout, device):
            print(f"note  {name} was not run: {reason}")
        else:
            passed &= _report_cases(_cases(name, kind, device))
    caveat = "" if device.type == "cuda" else "; no GPU kernel was run"
    print(f"{'Passed' if passed else 'Failed'} on {options.describe_device(device)}{caveat}.")
    return 0 if passed else 1


def _report_extensions(device: torch.device) -> bool:
    sound = True
    for name, extension in extensions.items():
        if extension.module is not None:
            print(f"ok    {extension.name} loads")
        elif extension.is_built or (device.type == "cuda" and not availability.is_optional(name)):
            print(f"FAIL  {extension.problem}")
            sound = False
        else:
            print(f"note  {extension.problem}")
    return sound


def _report_cases(cases: Iterator[Case]) -> bool:
    outcomes: dict[str, list[bool]] = {}
    for op, details, call, expected in cases:
        got = call().cpu()
        matches = got.dtype == expected.dtype and torch.equal(got, expected)
        outcomes.setdefault(op, []).append(matches)
        if not matches:
            print(f"FAIL  {op}: wrong values for {details}")
    for op, results in outcomes.items():
        print(f"{'ok  ' if all(results) else 'FAIL'}  {op}: {sum(results)} of {len(results)} cases match")
    return all(all(results) for results in outcomes.values())


def _cases(name: str, kind: type[Sample], device: torch.device) -> Iterator[Case]:
    """Small integers times powers of two make every sum exact, so results must match bit for bit."""
    for (k, n, group_size), (dtype, scale_dtype) in itertools.product(LAYERS, DTYPES):
        if kind.misfit(k, group_size):
            continue
        sample = kind(Weights(k, n, group_size, torch.device("cpu"), exact=True), scale_dtype)
        tensors = [tensor.to(device) for tensor in sample.tensors]
        layer = f"K = {k}, N = {n}, group size {group_size}, {name_of(scale_dtype)} scales"
        if name == "gemm" and dtype == scale_dtype:
            qweight, scales, qzeros = tensors
            dequantize = functools.partial(
                awq_ext.dequantize_weights_cuda, qweight, scales, qzeros, 0, 0, 0, False
            )
            yield "gemm, dequantize_weights_cuda", layer, dequantize, sample.dense.to(dtype)

        x = sample.weights.draw(7, max(ROWS), k).double() - 3
        expected, x = (x @ sample.dense.double()).to(dtype), x.to(device, dtype)
        loops = _loops(kind.problem(Problem(device, 1, k, n, group_size, dtype, scale_dtype)))
        for function in kind.functions:
            matmul = sample.bind(function, *tensors)
            for loop, m in itertools.product(loops, ROWS):
                yield (
                    f"{name}, {function} ({loop or 'plain PyTorch'})",
                    f"{name_of(dtype)} x, M = {m}, {layer}",
                    functools.partial(_on_loop, loop, matmul, x[-m:]),
                    expected[-m:],
                )


def _loops(problem: Problem) -> list[str | None]:
    if problem.device.type != "cuda":
        return [None]
    return [loop for loop, obstacle in problem.obstacles().items() if not obstacle]


def _on_loop(loop: str | None, matmul: Matmul, x: torch.Tensor) -> torch.Tensor:
    with force_main_loop(loop):
        return matmul(x)
