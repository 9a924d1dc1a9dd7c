"""A GPTQ matrix and its optional LoRA, checked apart from the matmul so that a step can check all first."""

from typing import cast

from torch import Tensor

from kernels_py._base.arguments import expect_scales_for, is_absent, reject
from kernels_py._formats.fusion import Fusion
from kernels_py._ops.matrices import GptqMatrix
from kernels_py.compat._dense import expect_like_x, float32_matmul
from kernels_py.compat._handles import EXL


class Projection:
    """For inputs with the device and dtype of `x`. `name` is the handle's: `q_proj` has `q_a` and `q_b`."""

    def __init__(self, name: str, handle: int, a: Tensor | None, b: Tensor | None, x: Tensor) -> None:
        self.name, self.matrix = name, cast(GptqMatrix, EXL.matrix(handle, name))
        self.k, self.n = self.matrix.k, self.matrix.n
        if self.matrix.device != x.device:
            reject(name, f"the device of x ({x.device})", self.matrix.device)
        expect_scales_for(x, f"the scales of {name}", self.matrix.scales.dtype)
        self.lora: tuple[Tensor, Tensor] | None = None
        stem = name.removesuffix("_proj")
        if is_absent(a) != is_absent(b):
            reject(f"{stem}_a and {stem}_b", "both or neither", "one")
        if a is not None and b is not None and not is_absent(a):
            rank = a.shape[-1] if isinstance(a, Tensor) and a.dim() > 0 else 0
            expect_like_x(f"{stem}_a", a, x, (self.k, rank))
            expect_like_x(f"{stem}_b", b, x, (rank, self.n))
            self.lora = a, b

    def expect_features(self, k: int, n: int) -> None:
        if (self.k, self.n) != (k, n):
            reject(self.name, f"a matrix of shape {[k, n]}", [self.k, self.n])

    def apply(self, x: Tensor, out: Tensor, adds: bool = False) -> None:
        """Writes or adds the projection of x [..., K] to out [..., N]."""
        rows, low_rank = x.reshape(-1, self.k), None
        if self.lora is not None:  # first, because `out` may overlap x
            a, b = self.lora
            low_rank = float32_matmul(float32_matmul(rows, a).to(x.dtype), b)
        is_copied = out.dim() != 2 and not out.is_contiguous()  # its leading axes may not merge
        y = (out.contiguous() if is_copied else out).view(-1, self.n)
        self.matrix.matmul(rows, y, Fusion(residual=y if adds else None))
        if low_rank is not None:
            y.add_(low_rank)
        if is_copied:
            out.copy_(y.view(out.shape))
