"""Replays outputs recorded from other programs. They are not part of this repository."""

import importlib
import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from support import ROOT

FOLDER = Path(os.environ.get("AWQ_KERNELS_TEST_VECTORS", ROOT.parent / "shared" / "vectors"))
MANIFEST = FOLDER / "manifest.json"
ALIASES = {"exllama_ext": "kernels_py.compat.exllama", "exl2_ops": "kernels_py.compat.aphrodite"}
# How many cases there are, over all tiers, whose names start so.
COUNTS = {
    "awq_ext.gemm_": 8,
    "awq_ext.dequantize_": 6,
    "awq_ext.gemv_": 4,
    "awq_ext.gemmv2_": 4,
    "awq_ext.layernorm": 5,
    "awq_ext.rotary": 3,
    "awq_ext.silu": 3,
    "awq_ext.topk": 5,
    "awq_ext.moe": 4,
    "awq_ext.grouped": 4,
    "awq_ft_ext.": 20,
    "awq_v2_ext.": 9,
    "exl_ext.": 10,
    "exlv2_ext.": 19,
    "exllama_ext.": 13,
    "exl2_ops.": 3,
}


pytestmark = pytest.mark.skipif(
    not MANIFEST.exists(), reason="no recorded vectors; AWQ_KERNELS_TEST_VECTORS names their folder"
)


def module_named(name):
    return importlib.import_module(ALIASES.get(name, name))


def test_no_case_is_left_out():
    assert len(json.loads(MANIFEST.read_text())["cases"]) == sum(COUNTS.values()) == 120


@pytest.mark.parametrize("prefix", COUNTS)
def test_recorded_cases_match(device, prefix):
    from safetensors.torch import load_file

    run_case = runpy.run_path(str(FOLDER / "replay.py"))["run_case"]
    cases = [case for case in json.loads(MANIFEST.read_text())["cases"] if case["name"].startswith(prefix)]
    assert len(cases) == COUNTS[prefix]
    device = torch.empty(0, device=device).device
    for case in cases:
        assert run_case(case, load_file(FOLDER / case["file"]), device, module_named) == [], case["name"]
