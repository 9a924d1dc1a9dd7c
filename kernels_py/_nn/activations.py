"""What asking for FP8 activations means, and where they can run."""

from typing import Literal

import torch

from kernels_py._base.arguments import reject
from kernels_py._build import manifest
from kernels_py._formats.activations import FP8_WHERE_FASTER, SIXTEEN_BITS
from kernels_py._runtime.plans import Problem

Activations = Literal["fp8"] | None
FP8_LAYOUTS = tuple(name for name, row in manifest.LAYOUTS.items() if row.has_fp8_activations)


def mode_for(activations: Activations, layout: str = "gemm") -> int:
    """The ops' argument."""
    if activations is None:
        return SIXTEEN_BITS
    if activations != "fp8":
        reject("activations", "None or 'fp8'", repr(activations))
    if layout not in FP8_LAYOUTS:
        reject("layout", f"one of {', '.join(FP8_LAYOUTS)}, with FP8 activations", repr(layout))
    return FP8_WHERE_FASTER


def obstacle_to_fp8(
    device: torch.device, layout: str = "gemm", k: int = 128, n: int = 128, group_size: int = 128
) -> str | None:
    """Why the FP8 kernel cannot run such a layer there. The default sizes leave only the device's reasons."""
    if device.type != "cuda":
        return "it needs a Hopper GPU"
    bits = 8 if layout == "fp8" else 4
    return Problem(device, 1, k, n, group_size, layout=layout, bits=bits).obstacles()["wgmma"]
