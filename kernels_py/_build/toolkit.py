"""A toolkit that can compile the kernels."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str  # "13.0"
    library_dirs: tuple[str, ...]
    capabilities: frozenset[int] = frozenset()  # that nvcc can compile for; 75 for 7.5
    is_rocm: bool = False

    @property
    def tag(self) -> str:
        """cu130 or rocm71."""
        return ("rocm" if self.is_rocm else "cu") + self.version.replace(".", "")

    def __str__(self) -> str:
        return f"{'ROCm' if self.is_rocm else 'CUDA'} {self.version}"
