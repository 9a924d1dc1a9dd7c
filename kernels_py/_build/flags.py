"""Which GPUs to compile for, and the compilers' flags."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernels_py._build.toolkit import BuildError

OLDEST = 75
HOPPER = 90
DEFAULT_CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)
FAMILIES = {"Turing": "7.5", "Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}

# Neither torch_cuda nor a shared runtime, so that one file loads under any build of torch.
LIBRARIES = ("torch_cpu", "cudart_static", "dl", "rt", "pthread")
LINK_FLAGS = ("-Wl,--exclude-libs,ALL", "-s")


class Target(NamedTuple):
    capability: int
    is_ptx: bool

    @property
    def name(self) -> str:
        if self.is_ptx:
            return f"compute_{self.capability}"
        # Every 9.0 card runs 9.0a code, and only that has wgmma.
        return "sm_90a" if self.capability == HOPPER else f"sm_{self.capability}"


def parse_targets(arch_list: str | None, supported: Collection[int]) -> list[Target]:
    """Reads TORCH_CUDA_ARCH_LIST. Unset, it means every default that the toolkit knows, and PTX."""
    entries = re.findall(r"[^\s;,]+", arch_list or "")
    if not entries:
        known = [capability for capability in DEFAULT_CAPABILITIES if capability in supported]
        return [*(Target(capability, False) for capability in known), Target(known[-1], True)]
    targets = set()
    for entry in entries:
        name = entry.removesuffix("+PTX")
        for number in FAMILIES.get(name, name).split(";"):
            capability = _parse_capability(number, supported)
            targets.add(Target(capability, False))
        if name != entry:
            targets.add(Target(capability, True))
    return sorted(targets)


def _parse_capability(text: str, supported: Collection[int]) -> int:
    match = re.fullmatch(r"(\d+)\.(\d)[af]?", text)
    if not match:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.6 or 9.0+PTX, got {text!r}")
    capability = int(match[1] + match[2])
    if capability < OLDEST:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST: the kernels need compute capability 7.5 or later, got {text}"
        )
    if capability not in supported:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST: this CUDA toolkit cannot compile for {text}")
    return capability


def describe(targets: Iterable[Target]) -> str:
    return ",".join(target.name for target in targets)


def compile_flags(
    targets: Collection[Target], toolkit_version: str, source_digest: str
) -> dict[str, list[str]]:
    # nvcc gets the digest so that a changed header changes its command: under a CPU-only torch, ninja is
    # not told which headers a .cu file includes, and would keep the stale object.
    digest = f"-DAWQ_SOURCE_DIGEST={source_digest}"
    gencode = [f"-gencode=arch={t.name.replace('sm_', 'compute_')},code={t.name}" for t in targets]
    device = ["-O3", "-std=c++17", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all", *gencode]
    host = [
        "-O2",
        "-g0",
        "-fvisibility=hidden",
        "-DTORCH_TARGET_VERSION=0x020a000000000000",  # the stable ABI of torch 2.10
        f"-DAWQ_TOOLKIT={toolkit_version}",
        f"-DAWQ_ARCHITECTURES={describe(targets)}",
    ]
    return {"cxx": [*host, digest], "nvcc": [*device, digest]}
