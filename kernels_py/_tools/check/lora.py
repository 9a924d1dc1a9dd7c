"""The adapters' products in `generate`."""

import itertools
from collections.abc import Iterator

import torch

from kernels_py._base.arguments import FLOAT_DTYPES, name_of
from kernels_py._ops.lora import Adapter, add_lora
from kernels_py._tools.check.cases import Case

DEPTH, WIDTHS, RANKS = 1100, (72, 40), (16, 3)


def cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    for dtype, rows, is_wide in itertools.product(FLOAT_DTYPES, (1, 5), (False, True)):
        yield _case(dtype, torch.float32 if is_wide else dtype, rows, generator, device)


def _case(
    dtype: torch.dtype, own: torch.dtype, rows: int, generator: torch.Generator, device: torch.device
) -> Case:
    """Small integers, so that every sum is exact."""

    def integers(*shape: int) -> torch.Tensor:
        return torch.randint(-2, 3, shape, generator=generator).double()

    x, y = integers(rows, DEPTH), integers(rows, sum(WIDTHS))
    pairs = [
        (integers(rank, DEPTH), integers(width, rank)) for width, rank in zip(WIDTHS, RANKS, strict=True)
    ]
    exact = y + torch.cat([x @ a.T @ b.T for a, b in pairs], 1) / 2

    def call() -> torch.Tensor:
        first, second = (Adapter(a.to(device, own), b.to(device, own), 0.5) for a, b in pairs)
        given = y.to(device, dtype), x.to(device, dtype)
        return add_lora(*given, *first, *second, *Adapter(), WIDTHS[1], 0, False, None, 0)

    details = f"{name_of(dtype)}, adapters in {name_of(own)}, {rows} rows"
    return Case("adapters, add_lora", details, call, exact.to(dtype))
