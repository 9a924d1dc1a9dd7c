"""What a release wrote opens whole in every later one. host/test_tuning_table.py has the tuning table."""

import io
import json

import pytest
import torch
from packaging.version import Version
from safetensors import safe_open
from safetensors.torch import load_file

from checkpoints import assert_same_tensors, read_config, read_tensors
from interfaces import samples
from kernels_py import QuantLinear, load_model
from support import FP16, assert_same

RELEASES = sorted(
    (path.parent for path in samples.DATA.glob("*/layers")), key=lambda path: Version(path.name)
)


def each_stored(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    assert paths, f"no samples match {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def assert_holds(layer, weights, bias):
    rows = torch.eye(len(weights), dtype=FP16, device=[*layer.buffers(), *layer.parameters()][0].device)
    assert_same(layer(rows).cpu(), weights + bias)


@each_stored("layers/*")
def test_a_stored_layer_opens(path, device):
    layer, stored = samples.blank_layer(path.stem).to(device), load_file(path)
    layer.load_state_dict(stored)
    assert_holds(layer, *samples.layer_values(path.stem))
    assert_same_tensors(layer.cpu().state_dict(), stored)


@pytest.mark.parametrize("sample", samples.LAYERS)
def test_a_layer_is_still_written_the_same(tmp_path, sample):
    samples.write_layer(sample, path := tmp_path / "layer.safetensors")
    assert_same_tensors(load_file(path), load_file(samples.layer_file(RELEASES[-1], sample)))


def test_a_rounded_exl2_layer_has_the_stored_ones_form():
    dense = torch.nn.Linear(samples.LAYER_K, samples.LAYER_N, dtype=FP16)
    state = QuantLinear.from_linear(dense, layout="exl2", bits=[6, 4, 3, 2], group_size=32).state_dict()
    stored = load_file(samples.layer_file(RELEASES[-1], "exl2"))
    assert {key: (t.dtype, t.shape) for key, t in state.items()} == {
        key: (t.dtype, t.shape) for key, t in stored.items()
    }
    assert_same(state["q_groups"], stored["q_groups"])


@pytest.mark.parametrize("sample", samples.LAYERS)
def test_a_pickled_state_dict_names_none_of_our_classes(sample):
    layer, stored = samples.blank_layer(sample), load_file(samples.layer_file(RELEASES[-1], sample))
    layer.load_state_dict(stored)
    torch.save(layer.state_dict(), file := io.BytesIO())
    assert_same_tensors(torch.load(io.BytesIO(file.getvalue()), weights_only=True), stored)


@each_stored("checkpoints/*")
@torch.no_grad()
def test_a_stored_checkpoint_opens(path, device):
    model = load_model(path, device=device)
    matrices, dense = samples.model_values(path.name)
    for name, matrix in matrices.items():
        assert_holds(model.get_submodule(name), matrix.weights(), dense.pop(f"{name}.bias", 0))
    others = {key: t.cpu() for key, t in model.named_parameters() if key.rpartition(".")[0] not in matrices}
    assert_same_tensors(others, dense)
    assert {key: getattr(model.config, key) for key in samples.CONFIG} == samples.CONFIG


@each_stored("checkpoints/*")
def test_a_stored_checkpoint_is_saved_as_it_was(tmp_path, path):
    load_model(path, device="cpu").save_pretrained(tmp_path)
    assert_same_tensors(read_tensors(tmp_path), read_tensors(path))
    assert read_config(tmp_path).get("quantization_config") == read_config(path).get("quantization_config")


@pytest.mark.parametrize("sample", samples.CHECKPOINTS)
def test_a_checkpoint_is_still_written_the_same(tmp_path, sample):
    written, stored = tmp_path / sample, samples.checkpoint_folder(RELEASES[-1], sample)
    samples.write_checkpoint(sample, written)
    assert {file.name for file in written.iterdir()} == {file.name for file in stored.iterdir()}
    for file in stored.glob("*.safetensors"):
        assert_same_tensors(load_file(written / file.name), load_file(file))
        assert safe_open(written / file.name, "pt").metadata() == safe_open(file, "pt").metadata()
    if sample.startswith("saved"):  # the rest of its JSON is transformers', and varies with that
        for key in *samples.CONFIG, "quantization_config":
            assert read_config(written)[key] == read_config(stored)[key]
    else:
        for file in stored.glob("*.json"):
            assert json.loads((written / file.name).read_text()) == json.loads(file.read_text())
