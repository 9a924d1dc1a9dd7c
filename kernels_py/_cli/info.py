"""Show versions, the build, the GPU, and the path that each op will take."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator

import torch

from kernels_py._arguments import resolve_group_size
from kernels_py._cli import options
from kernels_py._native import extension
from kernels_py._plans import Problem

ROWS = (1, 32, 1024)
Line = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--shape", type=options.shape, default="4096x4096", help="the layer's KxN (default: %(default)s)"
    )
    options.add_group_size(parser, 128)


def run(arguments: argparse.Namespace) -> int:
    device = options.choose_device(arguments.device)
    k, n = arguments.shape
    group_size = resolve_group_size(arguments.group_size, k)
    for label, text in [*_installation(), *_paths(Problem(device, 1, k, n, group_size))]:
        print(f"{label:<24} {text}".rstrip())
    return 0


def _installation() -> Iterator[Line]:
    yield "autoawq-kernels", importlib.metadata.version("autoawq-kernels")
    yield "python", platform.python_version()
    yield "torch", torch.__version__
    if extension.module is None:
        yield "GPU kernels", f"none: {extension.problem}"
    else:
        build = extension.module.build_info()
        yield "GPU kernels", f"{extension.module.__file__} (sources {build['source_digest']})"
        yield "toolkit", f"CUDA {build['toolkit']}"
        yield "compiled for", build["architectures"].replace(",", " ")
    for index in range(torch.cuda.device_count()):
        yield "GPU", options.describe_device(torch.device("cuda", index))
    if not torch.cuda.is_available():
        yield "GPU", "none found" if torch.version.cuda else "none: this build of torch has no CUDA"
    yield "", ""


def _paths(problem: Problem) -> Iterator[Line]:
    yield f"On {problem.device}", f"K = {problem.k}, N = {problem.n}, group size {problem.group_size}"
    if problem.device.type != "cuda":
        gemm, dequantize = ["plain PyTorch; the kernels need a CUDA device"], "plain PyTorch, likewise"
    else:
        try:
            gemm, dequantize = list(_gemm_paths(problem)), "its CUDA kernel"
        except RuntimeError as error:
            gemm, dequantize = [f"will raise: {error}"], "will raise, likewise"
    for number, text in enumerate(gemm):
        yield "" if number else "gemm_forward_cuda", text
    yield "dequantize_weights_cuda", dequantize


def _gemm_paths(problem: Problem) -> Iterator[str]:
    for name, dtype in options.DTYPES.items():
        typed = problem._replace(dtype=dtype)
        for m in ROWS:
            yield f"{name}, M = {m}: {typed._replace(m=m).plan()}"
        for loop, obstacle in typed.obstacles().items():
            if obstacle:
                yield f"{name}: not {loop}, because {obstacle}"
