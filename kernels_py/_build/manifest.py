"""The native sources of each extension."""

import hashlib
from pathlib import Path

FOLDER = "awq_ext"

SOURCES = {
    "_awq_ext": (
        "bindings/arguments.cpp",
        "bindings/awq_gemm.cpp",
        "bindings/extensions/awq_ext.cpp",
        "bindings/planner.cpp",
        "bindings/torch_api.cpp",
        "core/device.cu",
        "instances/awq_gemm_mma.cu",
        "instances/awq_gemm_portable.cu",
        "instances/awq_gemm_wgmma.cu",
        "matmul/cost.cpp",
        "matmul/plan.cpp",
        "matmul/sum_splits.cu",
        "ops/read_floor.cu",
    ),
}


def source_digest(root: Path) -> str:
    """Names the native sources' contents. It is compiled in, so that tests can prove what they ran."""
    digest = hashlib.sha256()
    for path in sorted((root / FOLDER).rglob("*")):
        if path.suffix in (".h", ".cuh", ".cu", ".cpp"):
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
