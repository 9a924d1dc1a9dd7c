"""Finds one problem's fastest plan: a glance at every candidate, then a fair race of the best few."""

import functools
import math
from typing import NamedTuple

import torch

from kernels_py._runtime.plans import Override, Plan, overriding
from kernels_py._runtime.tuning.advisor import listening
from kernels_py._tools.harness import timing
from kernels_py._tools.tune.workloads import Trial

FINALISTS = 4
LEAST_GAIN = 0.02  # a smaller one may be noise


class Result(NamedTuple):
    plan: Plan
    default_us: float
    tuned_us: float

    @property
    def loss(self) -> float:
        """How much longer the planner's own choice takes."""
        return self.default_us / self.tuned_us - 1


class Search:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        with listening() as heard:
            self._is_right()
            (self.problem,) = heard
            self.plans = self.problem.candidates()
            self.default = self.plans.index(self.problem.plan())

    def wrong_candidates(self) -> list[int]:
        wrong = []
        for index, plan in enumerate(self.plans):
            try:
                with overriding(Override(candidate=index)):
                    if not self._is_right():
                        wrong.append(index)
            except RuntimeError as error:
                raise RuntimeError(f"solution {index} ({plan}) failed on {self.problem}: {error}") from error
        return wrong

    def fastest(self, wrong: list[int], recorder: timing.Recorder) -> Result:
        right = [index for index in range(len(self.plans)) if index not in wrong]
        x = torch.randn_like(self.trial.x)  # small integers draw less power than real activations
        calls = [functools.partial(matmul, x) for matmul in self.trial.matmuls]

        def record(index: int, rounds: int = 1) -> timing.Recording:
            with overriding(Override(candidate=index)):
                return recorder.record(calls * rounds)

        glances = {index: min(record(index).times_us()) for index in right}
        finalists = sorted(glances, key=glances.__getitem__)[:FINALISTS]
        rounds = math.ceil(1e3 * timing.SHORTEST_GRAPH_MS / (glances[finalists[0]] * len(calls)))
        racers = {index: record(index, rounds) for index in dict.fromkeys([self.default, *finalists])}
        times = dict(zip(racers, timing.race_us(list(racers.values())), strict=True))
        best = min(finalists, key=times.__getitem__)
        if self.default in right and times[self.default] < (1 + LEAST_GAIN) * times[best]:
            best = self.default
        return Result(self.plans[best], times[self.default], times[best])

    def _is_right(self) -> bool:
        y = self.trial.matmuls[0](self.trial.x)
        is_right = torch.equal(y, self.trial.expected)
        y.fill_(math.nan)  # the next candidate gets this memory, and must not pass by leaving it alone
        return is_right
