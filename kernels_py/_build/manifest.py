"""What each extension holds, and its native sources."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from kernels_py._build.architectures import OLDEST
from kernels_py._build.errors import BuildError

FOLDER = "awq_ext"
# In an installed package: a copy of that folder, and the architectures that its extensions were compiled for.
INSTALLED_SOURCES = "_sources"
BUILT_FOR = "_built.json"

# The one extension that needs no toolkit. It is not in EXTENSIONS, which are those for a GPU.
CPU_EXTENSION = "_cpu_ext"
CPU_SOURCES = tuple(
    f"cpu/{stem}.cpp" for stem in ("attention", "instruction_sets", "matmul", "module", "norm")
)
CPU_KERNELS = "cpu/kernels.cpp"  # compiled once for each instruction set


class Layout(NamedTuple):
    stem: str  # of kernels_py/_formats/STEM.py and awq_ext/layouts/STEM.h
    extension: str
    # Otherwise its op is named STEM, and has the standard schema and binding.
    has_own_binding: bool = False
    has_grouped_gemm: bool = False  # for all of an MoE's experts at once
    has_fp8_activations: bool = False  # on Hopper
    number: str = ""  # which sets apart the layouts of one stem

    @property
    def own_stem(self) -> str:
        return f"{self.stem}_{self.number}" if self.number else self.stem

    @property
    def class_name(self) -> str:
        """Of its record in Python, and of its struct in C++."""
        return self.own_stem.title().replace("_", "")


LAYOUTS = {
    "gemm": Layout(
        "awq_gemm", "_awq_ext", has_own_binding=True, has_grouped_gemm=True, has_fp8_activations=True
    ),
    "gemv": Layout("awq_gemv", "_awq_ext"),
    "gemv_fast": Layout("awq_gemv_fast", "_awq_v2_ext", has_own_binding=True),
    "gptq": Layout("gptq", "_exl_ext", has_own_binding=True, has_fp8_activations=True),
    "exl2": Layout("exl2", "_exlv2_ext", has_own_binding=True),
    **{  # in the order of Number in tiled.h
        name: Layout(
            "tiled",
            "_tiled_ext",
            has_own_binding=True,
            has_grouped_gemm=True,
            has_fp8_activations=name == "fp8",
            number=name,
        )
        for name in ("int8", "int3", "int2", "fp8", "mxfp4", "nvfp4")
    },
}

# Every extension links its own copy of what it needs from these two lists, so that none depends on another.
COMMON = (
    "bindings/arguments.cpp",
    "bindings/module.cpp",
    "bindings/overlap.cpp",
    "bindings/staging.cpp",
    "bindings/torch_api.cpp",
    "core/device.cu",
)
# Host code and three small kernels, for extensions that have a layout.
ENGINE = (
    "bindings/blas.cpp",
    "bindings/fusion.cpp",
    "bindings/operands.cpp",
    "bindings/planner.cpp",
    "bindings/planner_methods.cpp",
    "matmul/cost.cpp",
    "matmul/finish.cu",
    "matmul/gather.cu",
    "matmul/plan.cpp",
    "matmul/split_k.cu",
    "matmul/wgmma_cost.cpp",
)
ROUTING = ("bindings/routing.cpp", "ops/align.cu", "ops/sum_slots.cu", "ops/topk.cu")
READ_FLOOR = ("bindings/read_floor.cpp", "ops/read_floor.cu")
ELEMENTWISE = ("bindings/elementwise.cpp", "ops/activation.cu", "ops/norm.cu", "ops/rotary.cu")
ATTENTION = (
    "attention/attention.cu",
    "attention/copy_kv.cu",
    "attention/paged.cu",
    "attention/plan.cpp",
    "attention/ring.cu",
    "attention/store_paged.cu",
    "bindings/attention.cpp",
    "bindings/copy_kv.cpp",
    "bindings/paged_attention.cpp",
    "bindings/ring_attention.cpp",
)
DECODE_LOOP = (
    "bindings/dense_gemv.cpp",
    "bindings/graph.cpp",
    "bindings/lora.cpp",
    "bindings/sample.cpp",
    "core/graph.cu",
    "ops/dense_gemv.cu",
    "ops/lora.cu",
    "ops/sample.cu",
)


class Contents(NamedTuple):
    """Of an extension, besides its layouts."""

    sources: tuple[str, ...] = ()
    oldest_capability: int = OLDEST
    method_tables: tuple[str, ...] = ()  # of bindings/module.h


EXTENSIONS = {
    "_awq_ext": Contents((*ROUTING, *ELEMENTWISE, *READ_FLOOR), method_tables=("read_floor_methods",)),
    "_awq_v2_ext": Contents(("ops/regroup.cu",), oldest_capability=80),
    "_exl_ext": Contents(),
    "_exlv2_ext": Contents(),
    "_tiled_ext": Contents(),
    "_awq_ft_ext": Contents((*ATTENTION, *DECODE_LOOP), method_tables=("graph_methods",)),
}


def parse_layouts(text: str | None) -> list[str]:
    """Those whose kernels a developer wants. No text means all."""
    names = re.findall(r"[^\s;,]+", text or "")
    if unknown := [name for name in names if name not in LAYOUTS]:
        raise BuildError(f"AWQ_KERNELS_LAYOUTS: expected any of {', '.join(LAYOUTS)}, got {unknown[0]!r}")
    return names or list(LAYOUTS)


def layouts_of(extension: str) -> dict[str, Layout]:
    return {name: layout for name, layout in LAYOUTS.items() if layout.extension == extension}


def sources(extension: str) -> list[str]:
    """Those in FOLDER. generated.py has the rest."""
    layouts = layouts_of(extension).values()
    bindings = dict.fromkeys(f"bindings/{layout.stem}.cpp" for layout in layouts if layout.has_own_binding)
    fp8 = ["matmul/quantize.cu"] * any(layout.has_fp8_activations for layout in layouts)
    return [*bindings, *EXTENSIONS[extension].sources, *fp8, *(ENGINE if layouts else ()), *COMMON]


def source_digest(folder: Path) -> str:
    """Names the native sources' contents. It is compiled in, so that tests can prove what they ran."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".h", ".cuh", ".cu", ".cpp"):
            digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
