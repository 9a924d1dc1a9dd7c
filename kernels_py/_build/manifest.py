"""What each extension holds, and its native sources."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from kernels_py._build.architectures import OLDEST

FOLDER = "awq_ext"
# In an installed package: a copy of that folder, and the architectures that its extensions were compiled for.
INSTALLED_SOURCES = "_sources"
BUILT_FOR = "_built.json"


class Layout(NamedTuple):
    stem: str  # of kernels_py/_formats/STEM.py and awq_ext/layouts/STEM.h, whose struct is its CamelCase
    extension: str
    # Otherwise its op is named STEM, and has the standard schema and binding.
    has_own_binding: bool = False


LAYOUTS = {
    "gemm": Layout("awq_gemm", "_awq_ext", has_own_binding=True),
    "gemv": Layout("awq_gemv", "_awq_ext"),
    "gemv_fast": Layout("awq_gemv_fast", "_awq_v2_ext", has_own_binding=True),
    "gptq": Layout("gptq", "_exl_ext", has_own_binding=True),
    "exl2": Layout("exl2", "_exlv2_ext", has_own_binding=True),
}

# Every extension has its own copy of what it needs from these two lists, so that none depends on another.
COMMON = (
    "bindings/arguments.cpp",
    "bindings/module.cpp",
    "bindings/overlap.cpp",
    "bindings/staging.cpp",
    "bindings/torch_api.cpp",
    "core/device.cu",
)
# Host code and two small kernels, for extensions that have a layout.
ENGINE = (
    "bindings/blas.cpp",
    "bindings/operands.cpp",
    "bindings/planner.cpp",
    "bindings/planner_methods.cpp",
    "matmul/cost.cpp",
    "matmul/gather.cu",
    "matmul/plan.cpp",
    "matmul/sum_splits.cu",
)
STEM_OF_LAYOUT = {
    "gemm": "awq_gemm",
    "gemv": "awq_gemv",
    "gemv_fast": "awq_gemv_fast",
    "gptq": "gptq",
    "exl2": "exl2",
}

MAIN_LOOP_FILES = ("mma", "wgmma", "portable")
EXPERTS = (
    *(f"instances/awq_grouped_{loop}.cu" for loop in MAIN_LOOP_FILES),
    "bindings/routing.cpp",
    "ops/align.cu",
    "ops/topk.cu",
)
ELEMENTWISE = ("bindings/elementwise.cpp", "ops/activation.cu", "ops/norm.cu", "ops/rotary.cu")
ATTENTION = (
    "attention/attention.cu",
    "attention/copy_kv.cu",
    "attention/plan.cpp",
    "bindings/attention.cpp",
    "bindings/copy_kv.cpp",
)


class Contents(NamedTuple):
    layouts: tuple[str, ...]
    other_sources: tuple[str, ...] = ()
    oldest_capability: int = OLDEST


EXTENSIONS = {
    "_awq_ext": Contents(("gemm", "gemv"), (*EXPERTS, *ELEMENTWISE, "ops/read_floor.cu")),
    "_awq_v2_ext": Contents(("gemv_fast",), ("ops/regroup.cu",), oldest_capability=80),
    "_exl_ext": Contents(("gptq",)),
    "_exlv2_ext": Contents(("exl2",)),
    "_awq_ft_ext": Contents((), ATTENTION),
}


def sources(name: str, *, for_rocm: bool = False) -> list[str]:
    contents = EXTENSIONS[name]
    stems = [STEM_OF_LAYOUT[layout] for layout in contents.layouts]
    files = [
        *(f"instances/{stem}_{loop}.cu" for stem in stems for loop in MAIN_LOOP_FILES),
        *(f"bindings/{stem}.cpp" for stem in stems),
        f"bindings/extensions/{name.lstrip('_')}.cpp",
        *contents.other_sources,
        *(ENGINE if stems else ()),
        *COMMON,
    ]
    return [file for file in files if not (for_rocm and file.endswith("mma.cu"))]


def source_digest(folder: Path) -> str:
    """Names the native sources' contents. It is compiled in, so that tests can prove what they ran."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".h", ".cuh", ".cu", ".cpp"):
            digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
