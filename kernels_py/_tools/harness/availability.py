"""Which layouts this build and this GPU can serve."""

import torch

from kernels_py._build.architectures import OLDEST
from kernels_py._build.manifest import EXTENSIONS, LAYOUTS
from kernels_py._runtime.native import extensions


def is_optional(extension: str) -> bool:
    """A build for the oldest GPUs alone leaves it out."""
    return EXTENSIONS[extension].oldest_capability > OLDEST


def why_unavailable(layout: str, device: torch.device) -> str | None:
    """Only what a sound installation can lack. Any other fault is left to raise."""
    name = LAYOUTS[layout].extension
    if device.type != "cuda" or not is_optional(name):
        return None
    major, minor = torch.cuda.get_device_capability(device)
    oldest = EXTENSIONS[name].oldest_capability
    if 10 * major + minor < oldest:
        return f"it needs compute capability {oldest / 10} or later"
    return None if extensions[name].is_built else extensions[name].problem
