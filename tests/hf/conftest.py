import collections
import re

import pytest
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import kernels_py
from kernels_py._checkpoints.shards import Shards
from kernels_py._hf.decode.lane import Lane
from kernels_py._runtime.graphs import Graph
from kernels_py._runtime.tapes import Tape


@pytest.fixture
def counts(monkeypatch):
    """Of the fast path's steps, and of the graphs that it has captured and replayed."""
    seen = collections.Counter()

    def count(owner, name, label):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            result = original(*args, **kwargs)
            seen[label] += 1
            return result

        monkeypatch.setattr(owner, name, counting)

    count(Lane, "step", "steps")
    count(Lane, "step_and_choose", "steps")
    count(Graph, "__init__", "captures")
    count(Graph, "replay", "replays")
    count(Tape, "replay", "tape replays")
    return seen


@pytest.fixture
def patched(monkeypatch):
    methods = "awq", "gptq", "auto-round", "compressed-tensors", "exl2"
    for owner, name in (
        (transformers.PreTrainedConfig, "get_config_dict"),
        (transformers.PreTrainedModel, "from_pretrained"),
    ):
        monkeypatch.setattr(owner, name, vars(owner)[name])
    for method in *methods, *map(str.upper, methods):
        monkeypatch.setitem(
            AUTO_QUANTIZATION_CONFIG_MAPPING, method, AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
        )
    kernels_py.patch_transformers()
    kernels_py.patch_transformers()


@pytest.fixture
def refusal(monkeypatch):
    """Expects load_model to refuse a folder from its config and headers alone."""

    def expect(folder, message, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Shards, "read", lambda _, key: pytest.fail(f"{key} was read"))
            with pytest.raises((ValueError, FileNotFoundError), match=re.escape(message)):
                kernels_py.load_model(folder, **{"device": "cpu"} | options)

    return expect


@pytest.fixture
def convert(cli, tmp_path):
    def run(source, format_name, *options, device="cpu"):
        output = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        status, run.out, run.err = cli(
            "convert", source, output, "--format", format_name, "--device", device, *options
        )
        assert status == 0, run.err
        return output

    return run
