import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from kernels_py._runtime.native import extensions, installed_architectures
from kinds import LAYOUTS, TILED
from machine_code import cuobjdump
from sanitizers import sanitizer_decoder_sweep, sanitizer_sweep
from support import ROOT, skip_unless_it_can_run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.sanitizer,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH"),
]
SUMMARIES = {
    "memcheck": "SUMMARY: 0 errors",
    "racecheck": "SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    "initcheck": "SUMMARY: 0 errors",
    "synccheck": "SUMMARY: 0 errors",
}
# Starting under the sanitizer takes longer than the small parts do, so those share a process.
DECODER_PARTS = ["attention", "steps+cut_contexts", "copies+elementwise+routing+helpers", "grouped"]
TILED_PARTS = ["int8+int3+mxfp4", "nvfp4+int2+fp8"]
each_tool = pytest.mark.parametrize("tool", SUMMARIES)


def output_of_clean_run(tool, sweep, *arguments):
    # Without the caching allocator, each tensor's end is an allocation's end.
    environment = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
    }
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--print-limit=5",
        sys.executable,
        ROOT / "tests" / "sanitizers" / sweep,
        *arguments,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert SUMMARIES[tool] in result.stdout
    return result.stdout


@each_tool
@pytest.mark.parametrize("layout", [*(kind.layout for kind in LAYOUTS.values()), *TILED_PARTS])
def test_matmul_sweep_is_clean(layout, tool):
    skip_unless_it_can_run(layout)
    # Stream-K polls flags that nobody has written yet, by design.
    options = ["--without-cublas"] * (tool != "memcheck") + ["--without-stream-k"] * (tool == "initcheck")
    output = output_of_clean_run(tool, "sanitizer_sweep.py", layout, *options)
    assert len(re.findall(r"[1-9]\d* matmuls matched", output)) == len(layout.split("+"))


@each_tool
@pytest.mark.parametrize("parts", DECODER_PARTS)
def test_decoder_sweep_is_clean(parts, tool):
    # A cut context's flags are polled as stream-K's are.
    names = [name for name in parts.split("+") if (name, tool) != ("cut_contexts", "initcheck")]
    output = output_of_clean_run(tool, "sanitizer_decoder_sweep.py", *names)
    assert re.findall(r"(\w+): [1-9]\d* calls matched", output) == names


def test_the_sweeps_launch_every_kernel():
    if torch.cuda.get_device_capability() != (9, 0) or "sm_90a" not in installed_architectures():
        pytest.skip("only Hopper runs every main loop")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for kind in (LAYOUTS | TILED).values():
            sanitizer_sweep.sweep(kind.layout)
        sanitizer_decoder_sweep.main("+".join(DECODER_PARTS).split("+"))
    listings = "".join(cuobjdump(extension.require(), "-res-usage") for extension in extensions.values())
    compiled = set(map(torch._C._demangle, re.findall(r"Function (\S+):", listings)))
    print(len(compiled), "kernels")
    left_out = compiled - {event.name for event in profile.events()}
    assert left_out == {
        "awq::(anonymous namespace)::probe()"
    }  # it is empty, and only its attributes are read
