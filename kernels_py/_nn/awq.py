"""The three AWQ layouts, whose ops read a checkpoint's tensors as they are."""

from typing import Any, ClassVar

import torch

from kernels_py._base.arguments import reject, resolve_group_size
from kernels_py._formats import awq_gemv, awq_gemv_fast, padded_groups, reference
from kernels_py._formats.convert import pack
from kernels_py._formats.quantize import quantize
from kernels_py._nn.storage import (
    Bits,
    GroupSize,
    Storage,
    expect_four_bits,
    expect_multiple,
    read_group_size,
)
from kernels_py._ops import matmul as _ops


class _AwqStorage(Storage):
    layout: ClassVar[str]
    group_size: int

    def __init__(self, k: int, n: int, group_size: GroupSize) -> None:
        expect_multiple("in_features", k, self.k_multiple)
        expect_multiple("out_features", n, self.n_multiple)
        super().__init__(k, n, resolve_group_size(read_group_size(group_size), k))

    def round(self, weight: torch.Tensor, group_size: GroupSize, bits: Bits) -> dict[str, torch.Tensor]:
        expect_four_bits(bits)
        return pack(*quantize(weight, self.group_size), layout=self.layout)._asdict()

    def operands(self, layer: Any) -> tuple[torch.Tensor, ...]:
        buffers = layer._buffers  # much quicker than a module's attributes
        return buffers["qweight"], buffers["scales"], buffers["qzeros"]


class GemmStorage(_AwqStorage):
    layout, n_multiple = "gemm", 8

    def blank(self, device: torch.device | str | None) -> dict[str, torch.Tensor]:
        groups = self.k // self.group_size
        return {
            "qweight": torch.zeros(self.k, self.n // 8, dtype=torch.int32, device=device),
            "scales": torch.zeros(groups, self.n, dtype=torch.float16, device=device),
            "qzeros": torch.zeros(groups, self.n // 8, dtype=torch.int32, device=device),
        }

    def multiply(self, x: torch.Tensor, *operands: Any) -> torch.Tensor:
        return _ops.awq_gemm(x, *operands)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        return _ops.awq_dequantize(*operands).to(dtype)


class GemvStorage(_AwqStorage):
    layout, k_multiple = "gemv", 8

    def blank(self, device: torch.device | str | None) -> dict[str, torch.Tensor]:
        padded = padded_groups.padded_count(self.k, self.group_size)
        return {
            "qweight": torch.zeros(self.n, self.k // 8, dtype=torch.int32, device=device),
            "scales": torch.zeros(self.n, padded, dtype=torch.float16, device=device),
            "qzeros": torch.zeros(self.n, padded // 8, dtype=torch.int32, device=device),
        }

    def multiply(self, x: torch.Tensor, *operands: Any) -> torch.Tensor:
        return _ops.awq_gemv(x, *operands, self.group_size)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        qweight, scales, qzeros = operands
        slabs = awq_gemv.slabs(qweight, scales, qzeros, self.group_size)
        return reference.dequantize(scales.new_empty(self.k, self.n, dtype=dtype), slabs)


class GemvFastStorage(_AwqStorage):
    layout, k_multiple, n_multiple = "gemv_fast", 64, 4

    def __init__(self, k: int, n: int, group_size: GroupSize) -> None:
        super().__init__(k, n, group_size)
        if not awq_gemv_fast.is_group_size(self.group_size):
            reject("group_size", awq_gemv_fast.GROUP_SIZES, group_size)

    def blank(self, device: torch.device | str | None) -> dict[str, torch.Tensor]:
        padded = padded_groups.padded_count(self.k, self.group_size)
        return {
            "qweight": torch.zeros(self.n // 4, self.k, dtype=torch.int16, device=device),
            "scales": torch.zeros(padded, self.n, dtype=torch.float16, device=device),
            "qzeros": torch.zeros(padded, self.n, dtype=torch.float16, device=device),
        }

    def multiply(self, x: torch.Tensor, *operands: Any) -> torch.Tensor:
        return _ops.awq_gemv_fast(x, *operands, self.group_size)

    def dense(self, dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        qweight, scales, qzeros = operands
        slabs = awq_gemv_fast.slabs(qweight, scales, qzeros, self.group_size)
        return reference.dequantize(scales.new_empty(self.k, self.n, dtype=dtype), slabs)
