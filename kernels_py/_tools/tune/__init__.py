"""Measure the fastest plans for a model's layers on this GPU, and store them for later processes."""

import argparse
import itertools
import sys
from collections.abc import Iterator

import torch

from kernels_py._base.arguments import reject, resolve_group_size
from kernels_py._runtime.tuning import table
from kernels_py._tools.harness import availability, options
from kernels_py._tools.harness.samples import SAMPLES
from kernels_py._tools.tune import dense, model
from kernels_py._tools.tune.dense import DenseShape
from kernels_py._tools.tune.model import Model
from kernels_py._tools.tune.quantized import Tuner
from kernels_py._tools.tune.workloads import Job, Shape

ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256]


def run(arguments: argparse.Namespace) -> int:
    wanted = settle(arguments)
    jobs, rows = list(jobs_for(wanted, arguments)), list(dict.fromkeys(arguments.rows))
    if not jobs and not wanted.dense:
        raise ValueError("nothing to tune: give --model, --shapes or --dense")
    device = options.choose_device(arguments.device)
    if device.type != "cuda":
        raise ValueError("tuning needs a CUDA GPU; `awq-kernels info` says what torch sees")
    for job in jobs:
        if reason := availability.why_unavailable(SAMPLES[job.layout].layout.name, device):
            raise ValueError(f"cannot tune {job.layout}: {reason}")
    print(f"Tuning for {wanted.dtype} on {options.describe_device(device)}", flush=True)
    with torch.cuda.device(device):
        tuner = Tuner(table.location(), device) if jobs else None  # a damaged table stops the command here
        if wanted.dense:
            setting = dense.tune(wanted.dense, rows, options.DTYPES[wanted.dtype], device, table.location())
            print(f"To use the dense matmuls' results, run your program with\n  {setting}", flush=True)
        if tuner:
            tuner.run(jobs, rows)
            print(*tuner.summary(), sep="\n")
            if tuner.wrong:
                raise RuntimeError(f"{tuner.wrong} solutions gave a WRONG RESULT and were not stored")
    return 0


def settle(arguments: argparse.Namespace) -> Model:
    """The model, with each option that was given in place of its own value."""
    own = Model() if arguments.model is None else model.read(arguments.model)
    return own._replace(
        shapes=own.shapes if arguments.shapes is None else tuple(Shape(*s) for s in arguments.shapes),
        dense=own.dense if arguments.dense is None else tuple(DenseShape(*s) for s in arguments.dense),
        group_size=own.group_size if arguments.group_size is None else arguments.group_size,
        dtype=arguments.dtype or own.dtype,
    )


def jobs_for(wanted: Model, arguments: argparse.Namespace) -> Iterator[Job]:
    """A shape that a layout cannot hold is an error if the user gave it, and otherwise left out."""
    options.expect_group_size(wanted.group_size)
    if (wanted.dtype, arguments.scale_dtype) == ("float16", "bfloat16"):
        reject("--scale-dtype", "float16 when --dtype is float16", arguments.scale_dtype)
    dtype, scale_dtype = options.DTYPES[wanted.dtype], options.DTYPES[arguments.scale_dtype]
    if wanted.unsupported and wanted.shapes and not arguments.layouts:
        raise ValueError(f"{arguments.model}: {wanted.unsupported}; give --layouts")
    layouts = arguments.layouts or [wanted.layout]
    for layout, shape in dict.fromkeys(itertools.product(layouts, wanted.shapes)):
        if reason := _misfit(layout, shape, wanted.group_size):
            if arguments.shapes:
                raise ValueError(f"cannot tune {layout} {shape}: {reason}")
            print(f"Leaving out {layout} {shape}: {reason}.", file=sys.stderr)
            continue
        widths = SAMPLES[layout].layout.widths
        for bits in arguments.exl2_bits if len(widths) > 1 else widths:
            yield Job(layout, shape, resolve_group_size(wanted.group_size, shape.k), dtype, scale_dtype, bits)


def _misfit(layout: str, shape: Shape, group_size: int) -> str | None:
    if shape.experts and layout != "gemm":
        return "the grouped GEMM is tuned only in the gemm layout"
    if shape.n % 8 != 0:
        return "N is not a multiple of 8"
    if shape.k % group_size != 0:
        return f"K is not a multiple of the group size, {group_size}"
    return SAMPLES[layout].misfit(shape.k, shape.n, resolve_group_size(group_size, shape.k))
