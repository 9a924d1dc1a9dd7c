"""Loads the CPU's kernels. A build for Windows and a source checkout have none, and use plain PyTorch."""

import importlib
import importlib.util

import torch  # noqa: F401  # loads the libtorch that the extension links to

from kernels_py._build.manifest import CPU_EXTENSION

NAME = f"kernels_py.{CPU_EXTENSION}"
ABSENCE = "this build has no kernels for the CPU, where matmuls take plain PyTorch"

module = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else None
_info = module.build_info() if module else {}
# Those that this CPU can run, the narrowest first. The last is used wherever a matrix is wide enough.
instruction_sets: tuple[str, ...] = _info.get("instruction_sets", ())
# Whether torch's dense matmul has instructions for bfloat16 here, which outrun ours for float32.
multiplies_bfloat16: bool = _info.get("multiplies_bfloat16", False)


def instruction_set_for(layout: str, k: int, n: int, group_size: int) -> str | None:
    """None if no kernel takes such a matrix."""
    weights = layout, len(instruction_sets) - 1, *[0] * 6, k, n, group_size, False
    return module.instruction_set(weights) if module else None
