"""examples/serve_vllm.py, run as its docstring says."""

import re

import pytest
import torch

from support import ROOT
from vllm_runs import ON_A_GPU, each_vllm, environment_for, finish, start


@pytest.mark.model
@pytest.mark.parametrize("where", each_vllm(ON_A_GPU, "cuda", marks=[pytest.mark.gpu]))
def test_the_example_answers_with_these_kernels(where, tmp_path, smollm2, cli):
    folder = tmp_path / "awq"
    assert cli("convert", smollm2, folder)[0] == 0
    environment, log = environment_for(where[0], tmp_path), tmp_path / "example.log"
    if "H100" not in torch.cuda.get_device_name():
        environment["AWQ_KERNELS_VLLM"] = "1"
    # With a fixed cache, vLLM does not measure the free memory, which other tests change.
    arguments = [folder, "--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={1 << 27}"]
    (text,) = finish([start(ROOT / "examples" / "serve_vllm.py", arguments, environment, log)], [log])
    assert "for every layer that they can run" in text, text[-4000:]
    assert re.search(r"> What is the capital of France\?\n.*Paris", text), text[-4000:]
    assert re.search(r"> Why is the sky blue\?\n.*\bblue\b", text), text[-4000:]
