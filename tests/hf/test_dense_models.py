"""load_model, on checkpoints with no packed layer."""

from types import SimpleNamespace

import pytest
import torch

from adapting import assert_gives, with_lora
from checkpoints import assert_same_tensors, logits_of, make_pair, read_tensors, write_tensors
from generating import padded_prompt, turn
from kernels_py import load_model
from kernels_py._nn.collectives import ProcessGroup
from support import BF16, FP16, relative_error


def dense_pair(folder, name="qwen2", dtype=FP16):
    return make_pair(folder, model=name, dtype=dtype, group_size=lambda _: None)


@pytest.mark.parametrize(("name", "dtype"), [("qwen2", BF16), ("gpt2", FP16), ("mixtral", FP16)], ids=str)
def test_it_generates_and_saves_over_itself(tmp_path, device, counts, name, dtype):
    pair = dense_pair(tmp_path, name, dtype)
    model, before = load_model(pair.dense, device=device), read_tensors(pair.dense)
    assert (model.dtype, model.device.type, model.training) == (dtype, device.type, False)
    turn(model, pair.twin(device), padded_prompt(device), tokens=4, share=0.75 if name == "mixtral" else 1.0)
    assert counts["steps"] == 3 or name == "mixtral"  # whose experts are transformers' code
    model.save_pretrained(pair.dense)
    assert_same_tensors(read_tensors(pair.dense), before)


def test_float32_stays_so_unless_another_dtype_is_asked_for(tmp_path, device):
    pair = dense_pair(tmp_path, dtype=torch.float32)
    model, twin = load_model(pair.dense, device=device), pair.twin(device)
    assert relative_error(logits_of(model), logits_of(twin)) < 1e-5
    prompt = padded_prompt(device) | {"max_new_tokens": 3}
    assert model.generate(**prompt).equal(twin.generate(**prompt))
    assert load_model(pair.dense, device=device, dtype="bfloat16").dtype == BF16


def test_a_device_map_and_an_adapter_in_the_folder(tmp_path, device):
    pair = dense_pair(tmp_path)
    twin = with_lora(pair.twin()).eval()
    twin.save_pretrained(pair.dense)
    model = load_model(pair.dense, device_map={"": device}, dtype=torch.float32)
    assert (model.dtype, model.device.type) == (torch.float32, device.type)
    assert_gives(model, logits_of(twin))


def test_options_that_cannot_apply(tmp_path, refusal, monkeypatch):
    folder = dense_pair(tmp_path).dense
    refusal(folder, "offloads nothing", device=None, device_map={"model": "cpu", "lm_head": "disk"})
    monkeypatch.setattr(ProcessGroup, "of", lambda _: SimpleNamespace(size=2))
    refusal(folder, "tensor_parallel needs packed layers", tensor_parallel=True)


def test_a_missing_weight_is_not_made_up(tmp_path, refusal):
    folder = dense_pair(tmp_path).dense
    write_tensors(folder, {key: t for key, t in read_tensors(folder).items() if "1.mlp.up" not in key})
    refusal(folder, "model.layers.1.mlp.up_proj.weight, which the checkpoint lacks")
