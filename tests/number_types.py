"""What the codes of FP8 and FP4 mean, from the OCP's definitions, and random matrices of every type."""

from typing import NamedTuple

import torch

BITS = {"int8": 8, "int3": 3, "int2": 2, "fp8": 8, "mxfp4": 4, "nvfp4": 4}
BLOCKS = {"mxfp4": 32, "nvfp4": 16}
FP8 = torch.float8_e4m3fn


def small_float(codes, exponent_bits, mantissa_bits):
    codes = codes.long()
    mantissa, exponent = codes % 2**mantissa_bits, codes // 2**mantissa_bits % 2**exponent_bits
    size = (mantissa.double() / 2**mantissa_bits + (exponent > 0)) * power_of_two(
        exponent.clamp(min=1) + 1 - 2 ** (exponent_bits - 1)
    )
    return size.where(codes >> (exponent_bits + mantissa_bits) == 0, -size)


def power_of_two(exponents):
    """A GPU's pow is not exact."""
    return ((exponents.long() + 1023) << 52).view(torch.float64)


class Matrix(NamedTuple):
    codes: torch.Tensor  # uint8 [K, N]
    scales: torch.Tensor  # [groups, N]; bytes for FP4
    zeros: torch.Tensor | None = None
    global_scales: torch.Tensor | None = None

    def dense(self, name, group_size):
        """W in float64."""
        group = torch.arange(len(self.codes), device=self.codes.device) // BLOCKS.get(name, group_size)
        if name == "mxfp4":
            return small_float(self.codes, 2, 1) * power_of_two(self.scales.long() - 127)[group]
        if name == "nvfp4":
            return small_float(self.codes, 2, 1) * small_float(self.scales, 4, 3)[group] * self.global_scales
        values = small_float(self.codes, 4, 3) if name == "fp8" else self.codes.double() - self.zeros[group]
        return values * self.scales.double()[group]


def random_matrix(name, k, n, group_size, device="cpu", scale_dtype=torch.float16, exact=False):
    """With `exact`, the weights have few bits and span few powers of two."""

    def integers(low, high, rows):
        return torch.randint(low, high, (rows, n), device=device, dtype=torch.uint8)

    groups = -(-k // BLOCKS.get(name, group_size))
    codes = integers(0, 2 ** BITS[name], k)
    if name == "mxfp4":
        return Matrix(codes, integers(120, 123, groups))
    if name == "nvfp4":
        scales = 0x38 + 4 * integers(0, 4, groups) if exact else integers(0x60, 0x7F, groups)
        of_layer = (
            power_of_two(-5 - integers(0, 2, 1)[0].long())
            if exact
            else 1e-4 + 1e-4 * torch.rand(n, device=device)
        )
        return Matrix(codes, scales, None, of_layer.float())
    unit = 1 / 16 if BITS[name] == 8 and not (name == "fp8" and exact) else 1
    scales = (
        1 / (16 << integers(0, 4, groups).long())
        if exact
        else 0.002 + 0.018 * torch.rand(groups, n, device=device)
    )
    if name != "fp8":
        return Matrix(codes, (unit * scales).to(scale_dtype), integers(0, 2 ** BITS[name], groups))
    sizes = integers(0x38, 0x48, k) if exact else integers(0, 0x7F, k)
    return Matrix(codes & 0x80 | sizes, (unit * scales).to(scale_dtype))


def every_code(name, k, n, group_size):
    """Each code meets many rows and columns, and every zero point and NVFP4 scale occurs.

    Both 16-bit types hold every weight.
    """
    rows, columns = torch.arange(k)[:, None], torch.arange(n)
    codes, groups = (
        (rows + 3 * columns + rows // 16) % 2 ** BITS[name],
        rows[: -(-k // BLOCKS.get(name, group_size))],
    )
    if name == "mxfp4":  # 2^-12 to 2^11
        return Matrix(codes.byte(), (115 + (groups * 7 + columns) % 24).byte())
    if name == "nvfp4":
        return Matrix(codes.byte(), ((groups * 37 + columns) % 127).byte(), None, 2.0 ** -(columns % 3))
    scales = 2.0 ** -((groups + columns) % 5)
    if name == "fp8":
        return Matrix(codes.where(codes % 128 != 127, 0).byte(), scales)
    return Matrix(codes.byte(), scales, ((groups * 5 + columns) % 2 ** BITS[name]).byte())
