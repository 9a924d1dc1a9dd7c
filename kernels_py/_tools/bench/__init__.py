"""Time the kernels against cuBLAS, cuDNN, the memory's own speed and the 4-bit peers that are installed."""

import argparse

import torch

from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import force_main_loop
from kernels_py._runtime.tuning import table
from kernels_py._tools.bench import attention, cpu, elementwise, experts, matmul, model, step
from kernels_py._tools.harness import options

SUITES = {
    "matmul": matmul,
    "attention": attention,
    "experts": experts,
    "elementwise": elementwise,
    "step": step,
    "model": model,
}
CPU_SUITE = "cpu"


def run(arguments: argparse.Namespace) -> int:
    if arguments.chart and "matmul" not in arguments.suite:
        raise ValueError("--chart draws the matmul suite, which --suite leaves out")
    if arguments.activations and {"matmul", "model"}.isdisjoint(arguments.suite):
        raise ValueError("--activations is for the matmul and model suites, which --suite leaves out")
    if CPU_SUITE in arguments.suite:
        if set(arguments.suite) != {CPU_SUITE}:
            raise ValueError("the cpu suite runs alone, since the others need a GPU")
        cpu.report(arguments)
        return 0
    # Each suite refuses bad options here, before any has spent time.
    reports = [SUITES[name].prepare(arguments) for name in dict.fromkeys(arguments.suite)]
    device = options.choose_device(arguments.device)
    if device.type != "cuda":
        raise ValueError(
            "the benchmark needs a CUDA GPU, but for `--suite cpu`; `awq-kernels info` says what torch sees"
        )
    options.expect_activations(arguments.activations, device, arguments.main_loop)
    build = extension_of_layout["gemm"].require().build_info()
    print(f"Microseconds per call on {options.describe_device(device)}")
    print(f"with torch {torch.__version__} and kernels compiled by {build['platform']} {build['toolkit']}.")
    print(describe_plans(device, arguments.main_loop))
    with torch.cuda.device(device), force_main_loop(arguments.main_loop):
        for report in reports:
            report(device)
    return 0


def describe_plans(device: torch.device, main_loop: str | None) -> str:
    if main_loop:
        return f"Default plans of the {main_loop} loop; no tuning table is in use."
    path = table.location()
    if any(row.target == table.Target.of(device) for row in table.read(path)):
        return f"The tuning table {path} is in use, so these may not be the default plans."
    return "Default plans; no tuning table is in use."
