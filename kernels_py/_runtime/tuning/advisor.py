"""Answers the extensions from the tuning table. Each thread asks once per problem, from inside the op."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kernels_py._runtime.native import after_late_load, extension_of_layout
from kernels_py._runtime.plans import PLANNERS_CHOICE, Override, Problem, overriding
from kernels_py._runtime.tuning import table
from kernels_py._runtime.tuning.table import Layer, Target

Plans = dict[tuple[Target, Layer], dict[int, str]]  # then by M


class Advisor:
    """Reads its file at the first question, so that importing neither fails nor starts CUDA."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._plans: Plans | None = None
        self._has_warned = False

    def choose(self, problem: Problem) -> int:
        target = Target.of(problem.device)
        plan_at = self._load(target).get((target, Layer.of(problem)), {})
        for m in sorted(m for m in plan_at if problem.m <= m < 2 * problem.m):
            for index, plan in enumerate(problem.candidates()):
                has_as_many_tiles = math.ceil(problem.m / plan.tokens) == math.ceil(m / plan.tokens)
                if has_as_many_tiles and str(plan) == plan_at[m]:
                    return index
        if problem.m in plan_at:
            self._warn_once(f"Ignoring {plan_at[problem.m]!r} in {self.path}: this build has no such plan.")
        return PLANNERS_CHOICE

    def _load(self, target: Target) -> Plans:
        with self._lock:
            if self._plans is None:
                rows, self._plans = table.read(self.path), {}
                for row in rows:
                    self._plans.setdefault((row.target, row.layer), {})[row.m] = row.plan
        if other := next((other for other, _ in self._plans if other != target), None):
            self._warn_once(
                f"Ignoring the rows of {self.path} for another GPU or build, such as {', '.join(other)}. "
                f"This is {', '.join(target)}. Run `awq-kernels tune` for it, and delete the rows that you "
                "no longer need."
            )
        return self._plans

    def _warn_once(self, message: str) -> None:
        with self._lock:
            is_first, self._has_warned = not self._has_warned, True
        if is_first:
            warnings.warn(message, stacklevel=1)


_advisor: Advisor
_thread = threading.local()
_told: Callable[..., int] | None = None
after_late_load.append(lambda: _tell_extensions(_told))


def install() -> None:
    """Makes every thread follow the table as it is now. Without a file, no op calls back into Python."""
    global _advisor
    _advisor = Advisor(table.location())
    _tell_extensions(_advise if os.path.exists(_advisor.path) else None)


@contextlib.contextmanager
def listening() -> Iterator[list[Problem]]:
    """Collects this thread's problems as the engine sees them, and leaves each to the planner."""
    _tell_extensions(_advise)
    heard: list[Problem] = []
    _thread.heard = heard
    try:
        with overriding(Override()):  # on both ends, this also empties the thread's plan cache
            yield heard
    finally:
        _thread.heard = None


def _tell_extensions(function: Callable[..., int] | None) -> None:
    global _told
    _told = function
    for extension in set(extension_of_layout.values()):
        if extension.module is not None:
            extension.module.advise(function)


def _advise(
    device_index: int,
    m: int,
    k: int,
    n: int,
    group_size: int,
    x_is_bf16: int,
    scales_are_bf16: int,
    layout: str,
    bits: int,
    experts: int,
    shared_weights: int,
    x_is_fp8: int,
) -> int:
    dtype, scale_dtype = (torch.bfloat16 if flag else torch.float16 for flag in (x_is_bf16, scales_are_bf16))
    device = torch.device("cuda", device_index)
    kind = layout, bits, experts, shared_weights, bool(x_is_fp8)
    problem = Problem(device, m, k, n, group_size, dtype, scale_dtype, *kind)
    if (heard := getattr(_thread, "heard", None)) is not None:
        heard.append(problem)
        return PLANNERS_CHOICE
    return PLANNERS_CHOICE if x_is_fp8 else _advisor.choose(problem)  # the table's rows are for 16-bit x
