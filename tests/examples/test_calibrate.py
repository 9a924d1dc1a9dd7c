"""examples/calibrate.py with the real AutoRound, which patches transformers and so gets a process."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import transformers

from checkpoints import VOCABULARY
from kernels_py import load_model
from support import ROOT, relative_error

VARIABLE = "AWQ_KERNELS_TEST_AUTOROUND"  # a folder that holds it, unless it is installed
pytestmark = pytest.mark.skipif(
    not os.environ.get(VARIABLE) and importlib.util.find_spec("auto_round") is None,
    reason=f"needs auto-round, installed or in {VARIABLE}",
)


@torch.no_grad()
def test_the_calibrated_model_is_closer_to_the_dense_one_than_the_rounded_one_is(tmp_path, dense, rounded):
    tokens, held_out = torch.randint(VOCABULARY, (1100,)), torch.randint(VOCABULARY, (2, 256))
    (tmp_path / "text.txt").write_text(" ".join(f"w{token}" for token in tokens.tolist()))
    paths = os.pathsep.join(filter(None, map(os.environ.get, ["PYTHONPATH", VARIABLE])))
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / "calibrate.py", dense, "text.txt", "out", "--samples=4"],
        env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    *_, text, saved = result.stdout.splitlines()
    calibrated = load_model(tmp_path / saved.removeprefix("Saved in "))
    expected = calibrated.generate(
        tokens[None, :32].to(calibrated.device), max_new_tokens=32, do_sample=False
    )
    assert text.split() == [f"w{token}" for token in expected[0].tolist()]

    plain = load_model(rounded)
    exact = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)(held_out).logits
    assert bytes_in(calibrated) == bytes_in(plain)  # no layer stays dense
    errors = [
        relative_error(model(held_out.to(model.device)).logits.cpu(), exact) for model in (calibrated, plain)
    ]
    print(errors)
    assert errors[0] < 0.9 * errors[1]


def bytes_in(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())
