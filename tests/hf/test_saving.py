"""save_pretrained onto a folder that holds a checkpoint."""

import errno
import json
import os
import shutil
import stat

import pytest
import transformers.modeling_utils

from checkpoints import assert_is_twin, assert_same_tensors, gptq, make_pair, read_config, read_tensors
from kernels_py import load_model
from kernels_py._checkpoints.shards import Shards, find_files

SIZES = {"single": "1GB", "shards": "100KB", "more shards": "60KB"}


def tensors_that_load(folder):
    shards = Shards(find_files(folder))
    return {key: shards.read(key) for key in shards.entries}


@pytest.fixture
def models(tmp_path):
    """Two of one config, and the tensors of each."""
    pairs = [make_pair(tmp_path / each, "gptq") for each in "ab"]
    return [load_model(pair.packed, device="cpu") for pair in pairs], [
        read_tensors(pair.packed) for pair in pairs
    ]


@pytest.mark.parametrize("new", SIZES)
@pytest.mark.parametrize("old", SIZES)
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, models, old, new):
    (first, second), tensors = models
    first.save_pretrained(folder := tmp_path / "model", max_shard_size=SIZES[old])
    second.save_pretrained(clean := tmp_path / "clean", max_shard_size=SIZES[new])
    key, seen = "model.norm.weight", []

    def look():
        assert (folder / "config.json").exists()
        found = tensors_that_load(folder)
        seen.append(int(found[key].equal(tensors[1][key])))
        assert_same_tensors(found, tensors[seen[-1]])

    def looking(function):
        return lambda *args, **kwargs: (function(*args, **kwargs), look())[0]

    with monkeypatch.context() as patch:
        for name in "replace", "rename", "unlink", "remove", "link":
            patch.setattr(os, name, looking(getattr(os, name)))
        patch.setattr(
            transformers.modeling_utils, "safe_save_file", looking(transformers.modeling_utils.safe_save_file)
        )
        second.save_pretrained(folder, max_shard_size=SIZES[new])
    assert (seen[0], seen[-1], sorted(seen)) == (0, 1, seen)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(clean))


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, models):
    (first, second), _ = models
    first.save_pretrained(folder := tmp_path / "model", max_shard_size=SIZES["shards"])
    before, write = (
        {file: file.read_bytes() for file in folder.iterdir()},
        transformers.modeling_utils.safe_save_file,
    )

    def write_one(tensors, file, **options):
        if "00001-of" not in file:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(tensors, file, **options)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_one)
    with pytest.raises(OSError, match="No space left"):
        second.save_pretrained(folder, max_shard_size=SIZES["more shards"])
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_file_system_without_hard_links(tmp_path, monkeypatch, models):
    def refuse(*_):
        raise PermissionError

    (first, second), tensors = models
    monkeypatch.setattr(os, "link", refuse)
    for model in first, second, second:
        model.save_pretrained(tmp_path / "model", max_shard_size=SIZES["shards"])
    assert_same_tensors(tensors_that_load(tmp_path / "model"), tensors[1])
    assert sorted(find_files(tmp_path / "model")) == sorted((tmp_path / "model").glob("*.safetensors"))


def test_other_files_and_permissions_stay(tmp_path, models):
    (first, second), tensors = models
    first.save_pretrained(folder := tmp_path / "model")
    (folder / "model.safetensors").chmod(0o600)
    shutil.copyfile(folder / "model.safetensors", folder / "model-backup.safetensors")
    first.save_pretrained(folder, variant="old", max_shard_size=SIZES["shards"])
    names = sorted(os.listdir(folder))
    second.save_pretrained(folder)
    assert sorted(os.listdir(folder)) == names
    assert "model.safetensors.index.old.json" in names
    assert stat.S_IMODE((folder / "model.safetensors").stat().st_mode) == 0o600
    assert_same_tensors(tensors_that_load(folder), tensors[1])


def test_an_earlier_checkpoints_side_file_does_not_change_the_new_ones_meaning(tmp_path):
    pair = make_pair(tmp_path, "gptq")
    (folder := tmp_path / "model").mkdir()
    (folder / "quantize_config.json").write_text(json.dumps(gptq(checkpoint_format="gptq_v2")))
    load_model(pair.packed, device="cpu").save_pretrained(folder)
    assert_is_twin(load_model(folder, device="cpu"), pair)


def test_a_state_dict_that_is_given_is_the_one_saved(tmp_path, models):
    (first, second), tensors = models
    first.save_pretrained(tmp_path / "model", state_dict=second.state_dict())
    assert_same_tensors(read_tensors(tmp_path / "model"), tensors[1])


def test_another_models_weights_never_load_under_the_old_config(tmp_path, monkeypatch):
    old, new = make_pair(tmp_path / "a", "gptq"), make_pair(tmp_path / "b", "gptq_v2")
    model, folder, replace = load_model(new.packed, device="cpu"), old.packed, os.replace
    states = {"gptq": read_tensors(folder), "gptq_v2": read_tensors(new.packed)}

    def replace_and_look(*paths):
        replace(*paths)
        if (folder / "config.json").exists():
            stated = read_config(folder)["quantization_config"].get("checkpoint_format", "gptq")
            assert_same_tensors(tensors_that_load(folder), states[stated])
        else:
            assert {"config.json.old", "config.json.new"} <= set(os.listdir(folder))

    monkeypatch.setattr(os, "replace", replace_and_look)
    model.save_pretrained(folder)
    assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_is_twin(load_model(folder, device="cpu"), new)
