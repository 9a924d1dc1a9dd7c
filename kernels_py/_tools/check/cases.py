"""One call of `awq-kernels check`, and how its result is judged."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernels_py._runtime.plans import Problem, force_main_loop

DTYPES = ((torch.float16, torch.float16), (torch.bfloat16, torch.float16), (torch.bfloat16, torch.bfloat16))
FLOAT32_ROUNDOFF = 2.0**-24


class Case(NamedTuple):
    op: str
    details: str
    call: Callable[[], torch.Tensor]
    expected: torch.Tensor  # on the CPU
    slack: torch.Tensor | float = 0.0  # how far each element may be off

    def matches(self) -> bool:
        got, expected = self.call().cpu(), self.expected
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return False
        return bool(((got.double() - expected.double()).abs() <= self.slack).all())


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def rounded(
    exact: torch.Tensor, dtype: torch.dtype, error: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`expected` and `slack` for a result that is within `error` of `exact` before its last rounding."""
    expected = exact.to(dtype)
    last_rounding = roundoff(dtype) * (exact.abs() + error).clamp(min=torch.finfo(dtype).smallest_normal)
    return expected, (expected - exact).abs() + error + last_rounding


def loops_of(problem: Problem) -> list[str | None]:
    if problem.device.type != "cuda":
        return [None]
    return [loop for loop, obstacle in problem.obstacles().items() if not obstacle]


def on_loop(loop: str | None, call: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
    with force_main_loop(loop):
        return call(*arguments)
