"""Compile the kernels for GPUs that the installed build does not serve, and cache them."""

import argparse
import os

import torch

from kernels_py._build import architectures, cuda
from kernels_py._build.manifest import EXTENSIONS
from kernels_py._runtime import devices, on_demand
from kernels_py._runtime.native import gpus_for, installed_architectures


def run(arguments: argparse.Namespace) -> int:
    if not on_demand.SOURCES.is_dir():
        raise RuntimeError(f"{on_demand.SOURCES} is missing; install the package, not a source checkout")
    if arguments.architectures:
        targets, installed = _parse(arguments.architectures), []
    else:
        targets, installed = _own_gpus(), installed_architectures() or []
    for name in EXTENSIONS:
        own = gpus_for(name, targets)
        if not own:
            outcome = "none of these GPUs can run it"
        elif all(architectures.serves(gpus_for(name, installed), gpu) for gpu in own):
            outcome = f"the installed build serves {', '.join(own)}"
        else:
            outcome = str(on_demand.compile_once(name, own))
        print(f"{name.lstrip('_')}: {outcome}")
    return 0


def _parse(text: str) -> list[str]:
    if "gfx" in text:
        return architectures.parse_rocm(text, "--architectures")
    if (toolkit := cuda.find(os.environ)) is None:
        raise RuntimeError(cuda.NONE_FOUND)
    return architectures.parse_cuda(text, toolkit.capabilities, "--architectures")


def _own_gpus() -> list[str]:
    if torch.cuda.is_available():
        torch.cuda.init()  # torch then names the GPUs, even where the driver's tools are missing
    if not (gpus := devices.names()):
        raise ValueError(f"no GPU was found for torch {torch.__version__}; name some with --architectures")
    return architectures.for_gpus(gpus)
