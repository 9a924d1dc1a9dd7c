"""The README's code, and the examples that need only this package and transformers."""

import io
import re
import runpy
import sys
import textwrap

import pytest
import torch

from kernels_py import load_model
from support import ROOT

USER, ASSISTANT = 3, 4  # as in the model's chat template
README_BLOCKS = re.findall(r"^ *```python\n(.*?)^ *```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Gives what it printed."""

    def run(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_readmes_code_runs_as_written(rounded, tmp_path, monkeypatch, capsys):
    (tmp_path / "smollm2-awq").symlink_to(rounded)
    monkeypatch.chdir(tmp_path)
    for block in README_BLOCKS:
        exec(compile(textwrap.dedent(block), "README.md", "exec"), {"__name__": "__main__"})
    assert re.search(r"( w[1-9]\d*){8}", capsys.readouterr().out)  # the prompt's words are all w0


def test_chat_answers_each_question_from_the_whole_conversation(rounded, run_example):
    out = run_example("chat.py", rounded, "--max-new-tokens", 8, typed="w10 w11\nw12\n")
    model, conversation, expected = load_model(rounded), [], []
    for question in [10, 11], [12]:
        prompt = torch.tensor([[*conversation, USER, *question, ASSISTANT]], device=model.device)
        conversation = model.generate(prompt, max_new_tokens=8)[0].tolist()
        expected.append([f"w{token}" for token in conversation[-8:]])
    assert [reply.split() for reply in out.split("> ")[1:-1]] == expected


def test_kernel_call_separates_the_roundings_error_from_the_kernels(run_example):
    out = run_example("kernel_call.py")
    errors = {name: float(percent) / 100 for name, percent in re.findall(r"(.+): (\S+)%", out)}
    # Uniform weights, rounded to 15 equal steps.
    assert errors["kernel against the original weights"] == pytest.approx(1 / 15, rel=0.05)
    assert 0 < errors["kernel against the rounded weights"] < 6e-4
    assert 0 < errors["layer against the rounded weights"] < 6e-4
