"""Replays outputs recorded from the 0.0.7 package. They are not part of this repository."""

import importlib
import json
import os
import runpy
from pathlib import Path

import pytest
import torch

import awq_ext
from support import ROOT

FOLDER = Path(os.environ.get("AWQ_KERNELS_TEST_VECTORS", ROOT.parent / "shared" / "vectors"))
MANIFEST = FOLDER / "manifest.json"


@pytest.mark.skipif(
    not MANIFEST.exists(), reason="no recorded vectors; AWQ_KERNELS_TEST_VECTORS names their folder"
)
@pytest.mark.parametrize(("function", "count"), [("gemm_forward_cuda", 8), ("dequantize_weights_cuda", 6)])
def test_recorded_cases_match(device, function, count):
    from safetensors.torch import load_file

    run_case = runpy.run_path(str(FOLDER / "replay.py"))["run_case"]
    wanted = {(awq_ext.__name__, function)}
    cases = json.loads(MANIFEST.read_text())["cases"]
    cases = [
        case for case in cases if {(call["module"], call["function"]) for call in case["calls"]} == wanted
    ]
    assert len(cases) == count
    device = torch.empty(0, device=device).device
    for case in cases:
        assert run_case(case, load_file(FOLDER / case["file"]), device, importlib.import_module) == [], case[
            "name"
        ]
