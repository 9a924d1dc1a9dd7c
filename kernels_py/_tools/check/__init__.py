"""Run every op on this machine against independently computed values."""

import argparse
from collections.abc import Iterator

import torch

from kernels_py._nn.activations import obstacle_to_fp8
from kernels_py._runtime import cpu
from kernels_py._runtime.native import extensions
from kernels_py._tools.check import attention, elementwise, experts, fp8, lora, matmul
from kernels_py._tools.check.cases import Case
from kernels_py._tools.harness import availability, options


def run(arguments: argparse.Namespace) -> int:
    device = options.choose_device(arguments.device)
    if not _report_extensions(device):
        return 1
    passed = True
    for name, kind in matmul.KINDS.items():
        if reason := availability.why_unavailable(kind.layout.name, device):
            print(f"note  {name} was not run: {reason}")
        else:
            passed &= _report_cases(matmul.cases(name, kind, device))
    if reason := obstacle_to_fp8(device):
        print(f"note  FP8 activations were not run: {reason}")
    else:
        passed &= _report_cases(fp8.cases(device))
    for family in experts, elementwise, attention, lora:
        passed &= _report_cases(family.cases(device))
    caveat = "" if device.type == "cuda" else "; no GPU kernel was run"
    print(f"{'Passed' if passed else 'Failed'} on {options.describe_device(device)}{caveat}.")
    return 0 if passed else 1


def _report_extensions(device: torch.device) -> bool:
    print(f"ok    {cpu.NAME} loads" if cpu.module else f"note  {cpu.ABSENCE}")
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
    for case in cases:
        matches = case.matches()
        outcomes.setdefault(case.op, []).append(matches)
        if not matches:
            print(f"FAIL  {case.op}: wrong values for {case.details}")
    for op, results in outcomes.items():
        print(f"{'ok  ' if all(results) else 'FAIL'}  {op}: {sum(results)} of {len(results)} cases match")
    return all(all(results) for results in outcomes.values())
