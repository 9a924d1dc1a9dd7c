import pytest
import torch

from conformance.registry import OPS, Request
from kernels_py._runtime.plans import Override, overriding
from support import GPU_PATHS


class Subject:
    """Makes calls of one registered op, on one device and main loop."""

    def __init__(self, name, path):
        self.entry, self.override = OPS[name], GPU_PATHS.get(path, Override())
        self.device = torch.device("cpu" if path == "cpu" else "cuda")

    def __call__(self, tokens=9, *dtypes, exact=True):
        call = self.entry.make(Request(self.device, tokens, *dtypes, exact=exact))
        if self.override.loop and (obstacle := call.problem().obstacles()[self.override.loop]):
            pytest.skip(f"not {self.override.loop}, because {obstacle}")
        return call


def subject_fixture(paths_of):
    cases = [
        pytest.param((name, path), id=f"{name}-{path}", marks=[] if path == "cpu" else [pytest.mark.gpu])
        for name, entry in OPS.items()
        for path in paths_of(entry)
    ]

    @pytest.fixture(params=cases)
    def fixture(request):
        subject = Subject(*request.param)
        with overriding(subject.override):
            yield subject

    return fixture


# On the CPU and on each main loop; on the latter alone; and on both devices with the planner's choice.
op = subject_fixture(lambda entry: ["cpu", *(entry.loops or ["cuda"])])
gpu_op = subject_fixture(lambda entry: entry.loops or ["cuda"])
planned_op = subject_fixture(lambda entry: ["cpu", "cuda"])
