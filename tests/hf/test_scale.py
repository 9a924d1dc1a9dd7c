"""Work grows with the number of layers and no faster, and memory stays near what has to be held."""

import cProfile
import gc
import pstats
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpoints import make_pair, read_tensors, write_tensors
from kernels_py import load_model
from kernels_py._tools.bench import model as model_suite
from kernels_py._tools.bench.checkpoint import write_checkpoint
from support import FP16

CPU = torch.device("cpu")


def llama(folder, layers, width):
    folder.mkdir()
    shape = {"vocab_size": 64, "hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    write_checkpoint(folder, shape | {"num_hidden_layers": layers}, 64, FP16, CPU)
    return folder


def python_calls(function, *arguments):
    """A measure of work that a busy machine does not change."""
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("job", ["load", "convert"])
def test_ten_times_the_layers_take_ten_times_the_work(tmp_path, cli, job):
    def run(folder):
        if job == "load":
            load_model(folder, device="cpu")
        else:
            assert cli("convert", folder, f"{folder}-out", "--format", "gptq", "--device", "cpu")[0] == 0

    _, few, many = (python_calls(run, llama(tmp_path / str(count), count, 64)) for count in (1, 10, 100))
    assert 5 * few < many < 10.5 * few


GROWTH = """
import re, sys
from pathlib import Path
from kernels_py._cli import main

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

for folder in sys.argv[1:]:  # the first one loads the libraries
    before = peak()
    assert main(["convert", folder, folder + "-out", "--format", "gptq", "--device", "cpu"]) == 0
print(peak() - before)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's account of memory")
def test_convert_holds_about_one_shard(tmp_path):
    small, large = llama(tmp_path / "small", 1, 64), llama(tmp_path / "large", 2, 512)
    tensors = read_tensors(large)
    block = {key: tensor for key, tensor in tensors.items() if ".layers.0." in key}
    for index in range(2, 240):
        tensors |= {key.replace(".0.", f".{index}."): tensor for key, tensor in block.items()}
    write_tensors(large, tensors, 5)
    config = large / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 240'))
    shard = max(file.stat().st_size for file in large.iterdir())
    result = subprocess.run(
        [sys.executable, "-c", GROWTH, small, large], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    print(f"grew by {(growth := int(result.stdout.split()[-1]) / shard):.2f} shards")
    assert growth < 2  # of five


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "name", "device_map"),
    [
        ("awq", "llama", "cuda"),
        ("act_order", "llama", None),
        ("compressed_symmetric", "llama", None),
        ("exl2", "llama", None),
        ("gptq", "mixtral", None),
    ],
)
def test_loading_peaks_near_the_checkpoints_size(tmp_path, kind, name, device_map):
    shape = {
        "num_hidden_layers": 24,
        "hidden_size": 512,
        "intermediate_size": 512 if name == "mixtral" else 1536,
    }
    folder = make_pair(tmp_path, kind, name, **shape, vocab_size=4096).packed
    gc.collect()  # or earlier tests' tensors could be freed in the middle of the measurement
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load_model(folder, device_map=device_map)
    ratio = (torch.cuda.max_memory_allocated() - before) / (folder / "model.safetensors").stat().st_size
    print(f"{kind} {name} peaks at {ratio:.3f}")
    assert 0.95 < ratio <= 1.10


@pytest.fixture
def small_model(monkeypatch):
    changes = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2}
    monkeypatch.setattr(model_suite, "SHAPE", model_suite.SHAPE | changes)


@pytest.mark.gpu
@pytest.mark.usefixtures("small_model")
def test_the_model_suite(cli):
    status, out, _ = cli("bench", "--suite", "model", "--modes", "graph", "eager")
    assert status == 0
    assert "GPU memory peaks at" in out
    for row in "prompt of 2048", "graph, batch 1 ", "eager, batch 16":
        assert f"| {row}" in out


@pytest.mark.gpu
@pytest.mark.usefixtures("small_model")
def test_a_wrong_model_is_not_timed(cli, monkeypatch):
    monkeypatch.setattr("kernels_py._hf.decode.self_attention.rotary_neox", lambda *_: None)
    status, _, err = cli("bench", "--suite", "model", "--modes", "graph")
    assert status == 1
    assert "wrong result" in err
