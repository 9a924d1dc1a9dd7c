"""FP8 activations: the ops' last argument, and how each row of x is quantized."""

import torch
from torch import Tensor

from kernels_py._base.arguments import reject

SCHEMA = "int activations=0"
# The op counts the rows, so that one compiled graph serves any number of them. The last is for measuring.
SIXTEEN_BITS, FP8_WHERE_FASTER, FP8_ALWAYS = range(3)

LARGEST_CODE = 448.0  # of E4M3
SMALLEST_RANGE = 2.0**-100  # keeps both quotients normal, even for a row of zeros


def check(activations: int = SIXTEEN_BITS, has_kernel: bool = True) -> None:
    if not SIXTEEN_BITS <= activations <= FP8_ALWAYS:
        reject("activations", "0, 1 or 2", activations)
    if activations and not has_kernel:
        reject("activations", "0, for this number type", activations)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values of the E4M3 codes [M, K] and the rows' scales [M, 1], in float32, as the kernel has them."""
    wide = x.float()
    largest = torch.nn.functional.pad(wide.abs(), (0, 1), value=SMALLEST_RANGE).amax(1, keepdim=True)
    limit = torch.full_like(largest, LARGEST_CODE)  # with a number, torch would multiply by a reciprocal
    codes = (wide * (limit / largest)).clamp(-LARGEST_CODE, LARGEST_CODE).to(torch.float8_e4m3fn)
    return codes.float(), largest / limit
