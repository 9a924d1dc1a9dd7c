"""Names this machine's GPUs as the compilers do: sm_86 or gfx942.

It never starts CUDA, after which a process could not fork.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def names() -> list[str]:
    """Until torch has started the GPUs, it counts those that the process cannot see too."""
    if torch.cuda.is_initialized():
        found = [name_of(index) for index in range(torch.cuda.device_count())]
    elif torch.version.hip:
        found = _from_amds_driver()
    else:
        found = _from_nvidias_driver() if torch.version.cuda else []
    return sorted(set(found))


def name_of(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return str(gpu.gcnArchName.partition(":")[0]) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def _from_nvidias_driver() -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
    return [f"sm_{major}{minor}" for major, minor in re.findall(r"^(\d+)\.(\d)$", answer, re.MULTILINE)]


def _from_amds_driver() -> list[str]:
    if forced := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", "")):
        return [_gfx(*map(int, forced.groups()))]
    versions: list[int] = []
    for path in AMD_NODES.glob("*/properties"):
        try:
            versions += map(int, re.findall(r"gfx_target_version (\d+)", path.read_text()))
        except PermissionError:  # another container's GPU
            continue
    # A CPU's node has 0.
    return [_gfx(number // 10000, number // 100 % 100, number % 100) for number in versions if number]


def _gfx(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"
