import re
import runpy
import sys

import pytest

from checkpoints import read_tensors
from kernels_py import load_model
from support import ROOT

pytest.importorskip("peft")


def test_the_merged_model_has_learned(rounded, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["qlora_merge.py", str(tmp_path), "--model", str(rounded)])
    names = runpy.run_path(str(ROOT / "examples" / "qlora_merge.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    merged = load_model(tmp_path)
    assert merged(names["text"], labels=names["text"]).loss < losses[-1] < losses[0] / 2
    assert {"model.layers.0.self_attn.o_proj.weight", "model.layers.0.mlp.up_proj.qweight"} < {
        *read_tensors(tmp_path)
    }
