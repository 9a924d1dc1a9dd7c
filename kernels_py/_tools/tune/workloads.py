"""Random layers to tune on. Small integers times powers of two make every sum exact, on any plan."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kernels_py._tools.harness import formulas, timing
from kernels_py._tools.harness.moe import Experts, Routing, grouped_gemm, rotation
from kernels_py._tools.harness.samples import SAMPLES, Exl2, Matmul, Weights


class Shape(NamedTuple):
    k: int
    n: int
    experts: int = 0  # of a grouped GEMM
    top: int = 1  # how many of them a token takes

    def __str__(self) -> str:
        return f"{self.k}x{self.n}" + (f" (top {self.top} of {self.experts})" if self.experts else "")


class Job(NamedTuple):
    layout: str  # a name in SAMPLES
    shape: Shape
    group_size: int
    dtype: torch.dtype
    scale_dtype: torch.dtype
    bits: int = 4

    def __str__(self) -> str:
        bits = f" {self.bits}-bit" * (len(SAMPLES[self.layout].layout.widths) > 1)
        return f"{self.layout}{bits} {self.shape}"


class Trial(NamedTuple):
    matmuls: Sequence[Matmul]  # one matmul, on enough copies of the weights to pass L2
    x: torch.Tensor
    expected: torch.Tensor  # from the first of them


class Workload:
    """Holds a job's weights for all its values of M."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job = job
        self.weights = Weights(job.shape.k, job.shape.n, job.group_size, device, exact=True)

    def trials(self, tokens: int) -> Iterator[Trial]:
        raise NotImplementedError

    def small_integers(self, *shape: int) -> torch.Tensor:
        return self.weights.draw(7, *shape).to(self.job.dtype) - 3


class Linear(Workload):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        kind = SAMPLES[job.layout]
        if kind is Exl2:
            kind = type("Exl2OfOneWidth", (Exl2,), {"widths": (job.bits,)})
        sample = kind(self.weights, job.scale_dtype)
        count = timing.copies_past_l2(sum(tensor.nbytes for tensor in sample.tensors))
        copies = [[tensor.clone() for tensor in sample.tensors] for _ in range(count)]
        self.dense = sample.dense
        # Each function, as they may pose different problems: prefill is not told the group size.
        self.rotations = [[sample.bind(name, *copy) for copy in copies] for name in kind.functions]

    def trials(self, tokens: int) -> Iterator[Trial]:
        x = self.small_integers(tokens, self.weights.k)
        expected = (x.float() @ self.dense).to(x.dtype)
        for matmuls in self.rotations:
            yield Trial(matmuls, x, expected)


class Moe(Workload):
    """Tokens choose their experts uniformly."""

    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        self.experts = Experts(job.shape.experts, self.weights, job.scale_dtype)

    def trials(self, tokens: int) -> Iterator[Trial]:
        (k, _, count, top), weights = self.job.shape, self.weights
        logits = torch.randn(tokens, count, generator=weights.generator, device=weights.device)
        shares, ids = formulas.top_k(logits, top)
        active_bytes = len(ids.unique()) * sum(tensor[0].nbytes for tensor in self.experts.tensors)
        turns = list(itertools.islice(rotation(self.experts, ids), timing.copies_past_l2(active_bytes)))
        matmul = functools.partial(grouped_gemm, weights=shares.float(), weighted=False)
        matmuls = [
            functools.partial(matmul, tensors=tensors, routing=Routing.expected(renamed, count))
            for tensors, renamed in turns
        ]
        x = self.small_integers(tokens, top, k)
        yield Trial(matmuls, x, self.experts.expected(x, turns[0][1]).to(x.dtype))


def prepare(job: Job, device: torch.device) -> Workload:
    return (Moe if job.shape.experts else Linear)(job, device)
