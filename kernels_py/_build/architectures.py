"""Which GPUs to compile for, by the compilers' own names: sm_86, compute_120 (PTX) or gfx942."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from kernels_py._build.errors import BuildError

OLDEST = 75
DEFAULT_CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)
DEFAULT_GFX = ("gfx90a", "gfx942", "gfx1100")
FAMILIES = {"Turing": "7.5", "Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}


def machine_code(capability: int) -> str:
    # Every 9.0 GPU runs 9.0a code, and only that has wgmma. MSVC cannot align its tensor maps.
    return "sm_90a" if capability == 90 and sys.platform != "win32" else f"sm_{capability}"


def capability_of(name: str) -> int | None:
    """86 for sm_86 and compute_86, and None for AMD's."""
    match = re.fullmatch(r"(?:sm|compute)_(\d+)a?", name)
    return int(match[1]) if match else None


def from_capability(names: Iterable[str], oldest: int) -> list[str]:
    """AMD's GPUs have no such limit."""
    return [name for name in names if (capability_of(name) or oldest) >= oldest]


def are_amd(names: Iterable[str]) -> bool:
    return all(capability_of(name) is None for name in names)


def for_gpus(gpus: Iterable[str]) -> list[str]:
    """The best code for each."""
    return [machine_code(number) if (number := capability_of(gpu)) else gpu for gpu in gpus]


def serves_all_of_nvidia(names: Collection[str]) -> bool:
    """Every supported GPU of an x86 machine, and later ones by PTX."""
    has_ptx = any(name.startswith("compute_") for name in names)
    return has_ptx and all(serves(names, f"sm_{capability}") for capability in DEFAULT_CAPABILITIES)


def serves(names: Iterable[str], gpu: str) -> bool:
    return any(_runs_on(name, gpu) for name in names)


def _runs_on(name: str, gpu: str) -> bool:
    code, own = capability_of(name), capability_of(gpu)
    if code is None or own is None:
        # Generic code, such as gfx11-generic or gfx10-3-generic, serves the names that start with its digits.
        if family := re.match(r"(gfx[\d-]+)generic", name):
            return gpu.startswith(family[1].replace("-", ""))
        return name.partition(":")[0] == gpu
    if name.startswith("compute_"):
        return own >= code
    return own == code if name.endswith("a") else own >= code and own // 10 == code // 10


def cuda_list(environ: Mapping[str, str]) -> str:
    """TORCH_CUDA_ARCH_LIST, or its default. NVIDIA's images set CUDA_VERSION, and are built without a GPU."""
    is_for_elsewhere = environ.get("CUDA_VERSION") or environ.get("PYPI_BUILD") == "1"
    return environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or ("all" if is_for_elsewhere else "native")


def choose_cuda(text: str, gpus: Sequence[str], supported: Collection[int]) -> list[str]:
    """A GPU that is newer than the toolkit needs the whole list's PTX."""
    if text == "native" and all(capability_of(gpu) in supported for gpu in gpus):
        return for_gpus(gpus)
    return parse_cuda(None if text in ("all", "native") else text, supported)


def parse_cuda(
    text: str | None, supported: Collection[int], source: str = "TORCH_CUDA_ARCH_LIST"
) -> list[str]:
    """No text means every default that the toolkit knows, and PTX."""
    entries = _entries(text)
    if not entries:
        known = [capability for capability in DEFAULT_CAPABILITIES if capability in supported]
        return [*map(machine_code, known), f"compute_{known[-1]}"]
    targets = set()  # of a capability and whether it is PTX
    for entry in entries:
        if only_ptx := re.fullmatch(r"compute_(\d+)(\d)", entry):
            targets.add((_parse_capability(f"{only_ptx[1]}.{only_ptx[2]}", supported, source), True))
            continue
        name = entry.removesuffix("+PTX")
        for number in FAMILIES.get(name, name).split(";"):
            capability = _parse_capability(number, supported, source)
            targets.add((capability, False))
        if name != entry:
            targets.add((capability, True))
    return [f"compute_{number}" if is_ptx else machine_code(number) for number, is_ptx in sorted(targets)]


def parse_rocm(text: str | None, source: str = "PYTORCH_ROCM_ARCH") -> list[str]:
    """Only the compiler knows which names exist."""
    entries = _entries(text)
    for entry in entries:
        if not re.fullmatch(r"gfx[0-9a-z:+-]+", entry):
            raise BuildError(f"{source}: expected entries such as gfx942, got {entry!r}")
    return list(dict.fromkeys(entries or DEFAULT_GFX))


def _entries(text: str | None) -> list[str]:
    return re.findall(r"[^\s;,]+", text or "")


def _parse_capability(text: str, supported: Collection[int], source: str) -> int:
    match = re.fullmatch(r"(\d+)\.(\d)[af]?", text)
    if not match:
        raise BuildError(f"{source}: expected entries such as 8.6, 9.0+PTX or compute_80, got {text!r}")
    capability = int(match[1] + match[2])
    if capability < OLDEST:
        raise BuildError(f"{source}: the kernels need compute capability 7.5 or later, got {text}")
    if capability not in supported:
        raise BuildError(f"{source}: this CUDA toolkit cannot compile for {text}")
    return capability
