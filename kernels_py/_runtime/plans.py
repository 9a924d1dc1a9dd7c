"""Asks the planner what it would do on a GPU, and overrides it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernels_py._base.arguments import reject
from kernels_py._runtime.native import after_late_load, extension_of_layout

MAIN_LOOPS = ("wgmma", "mma", "simt", "blas")
PLANNERS_CHOICE = -1  # in place of an index into Problem.candidates()


class Plan(NamedTuple):
    loop: str
    tokens: int
    columns: int
    paired: bool  # two warps share each 32 columns
    splits: int
    cluster: int  # splits that meet in shared memory; 0 without clusters
    only_last_wave: bool  # full waves of tiles run without the split
    streaming_blocks: int  # that share out the stages of the first tiles (stream-K), or 0

    @property
    def partials(self) -> int:
        """Split-K partials of each output. More than one meet in a workspace."""
        return self.splits // max(self.cluster, 1)

    def __str__(self) -> str:
        """Tells apart any two plans of a problem."""
        meetings = [f"clusters of {self.cluster}"] * (self.cluster > 1) + ["a workspace"] * (
            self.partials > 1
        )
        split = f", K split {self.splits} ways through {' and '.join(meetings)}" if meetings else ""
        split += f", stream-K over {self.streaming_blocks} blocks" if self.streaming_blocks else ""
        tiles = f"{'paired ' * self.paired}tiles of {self.tokens} x {self.columns}"
        return f"{self.loop}, {tiles}{split}{' in the last wave' * self.only_last_wave}"


class Problem(NamedTuple):
    device: torch.device
    m: int
    k: int
    n: int
    group_size: int
    dtype: torch.dtype = torch.float16
    scale_dtype: torch.dtype = torch.float16
    layout: str = "gemm"
    bits: int = 4  # the widest codes'
    experts: int = 0  # of a grouped GEMM, whose m counts slots
    shared_weights: int = 0  # how many differ, if the columns draw on the same few scales, as EXL2's do
    has_fp8_x: bool = False  # `dtype` is then y's alone

    def plan(self) -> Plan:
        return Plan(**self._ask("chosen_plan"))

    def candidates(self) -> list[Plan]:
        return [Plan(**plan) for plan in self._ask("candidates")]

    def obstacles(self) -> dict[str, str | None]:
        """For each main loop, fastest first, why it cannot run this problem."""
        return dict(self._ask("obstacles"))

    def _ask(self, question: str) -> Any:
        index = torch.cuda.current_device() if self.device.index is None else self.device.index
        is_bf16 = (self.dtype == torch.bfloat16, self.scale_dtype == torch.bfloat16)
        answer = getattr(extension_of_layout[self.layout].require(), question)
        sizes = self.m, self.k, self.n, self.group_size
        kind = self.layout, self.bits, self.experts, self.shared_weights, self.has_fp8_x
        return answer(index, *sizes, *is_bf16, *kind)


class Override(NamedTuple):
    loop: str | None = None
    candidate: int = PLANNERS_CHOICE
    as_ampere: bool = False  # no wgmma, clusters or dependent launch


_thread = threading.local()


def current_override() -> Override:
    return getattr(_thread, "override", Override())


def _apply(override: Override) -> None:
    _thread.override = override
    for extension in set(extension_of_layout.values()):
        if extension.module is not None:
            extension.module.force(*override)


after_late_load.append(lambda: _apply(current_override()))


@contextlib.contextmanager
def overriding(override: Override) -> Iterator[None]:
    previous = current_override()
    _apply(override)
    try:
        yield
    finally:
        _apply(previous)


def force_main_loop(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Runs this thread's CUDA matmuls on "wgmma", "mma", "simt" or "blas" within a `with` block.

    A call that the loop cannot serve raises ValueError. None restores the automatic choice.
    """
    if name is not None and name not in MAIN_LOOPS:
        reject("name", f"one of {', '.join(MAIN_LOOPS)} or None", repr(name))
    return overriding(Override(name))
