"""A planner and a clock that stand in for a GPU's, around the plain PyTorch matmuls."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernels_py._runtime.native import Extension, extension_of_layout
from kernels_py._runtime.plans import Plan, Problem
from kernels_py._runtime.tuning.table import Target
from kernels_py._tools.harness import timing

TARGET = Target("Fake GPU", "cuda13.0-00e1")
GPU = torch.device("cuda", 0)
PLANS = [
    Plan(*[0] * len(Plan._fields))._replace(loop="mma", tokens=tokens, columns=128, splits=splits)
    for tokens in (8, 32)
    for splits in (1, 2, 3)
]
DEFAULT = PLANS[1]


def problem(m, k=128, n=64):
    return Problem(GPU, m, k, n, 128)


class FakeGpu(TorchDispatchMode):
    """Serves the GEMM layout and its grouped GEMM. A plan takes 10 us unless `us` says otherwise."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.advisor, self.forced, self.remembered = None, -1, {}
        self.us, self.spoil, self.ran = {}, {}, []
        for layout in extension_of_layout:
            monkeypatch.setitem(extension_of_layout, layout, Extension("fake", self, True))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: TARGET.gpu)
        monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
        monkeypatch.setattr(timing, "Recorder", lambda: self)
        monkeypatch.setattr(timing, "REST_SECONDS", 0)
        monkeypatch.setattr(timing, "SHORTEST_GRAPH_MS", 0.001)
        monkeypatch.setattr(timing, "_replay_ms", lambda graph_ms, count: [graph_ms] * count)

    def build_info(self):
        return {"platform": "CUDA", "toolkit": "13.0", "source_digest": "00e1"}

    def advise(self, function):
        self.advisor, self.remembered = function, {}

    def force(self, _loop, candidate, *_):
        self.forced, self.remembered = candidate, {}

    def candidates(self, _device, m, *_):
        """Their order depends on M, so that an index cannot stand for a plan."""
        return [plan._asdict() for plan in (PLANS if m % 2 == 0 else PLANS[::-1])]

    def chosen_plan(self, *question):
        if question not in self.remembered:
            index = self.advisor(*question) if self.advisor and self.forced < 0 else self.forced
            self.remembered[question] = self.candidates(*question)[index] if index >= 0 else DEFAULT._asdict()
        return self.remembered[question]

    def record(self, calls):
        self.ran.clear()
        for call in calls:
            call()
        return timing.Recording(sum(self.us.get(plan, 10) for plan in self.ran) / 1e3, len(calls))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        if op.name() in ("awq_kernels::awq_gemm", "awq_kernels::awq_grouped_gemm"):
            x, qweight, scales = args[:3]
            k, experts = x.shape[-1], len(qweight) if qweight.dim() == 3 else 0
            sizes = math.prod(y.shape[:-1]), k, y.shape[-1], k // scales.shape[-2]
            is_bf16 = (tensor.dtype == torch.bfloat16 for tensor in (x, scales))
            self.ran.append(Plan(**self.chosen_plan(0, *sizes, *is_bf16, "gemm", 4, experts, 0, False)))
            return self.spoil.get(self.ran[-1], lambda y: y)(y)
        return y
