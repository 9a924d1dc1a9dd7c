import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from adapting import peft, trained, with_lora
from checkpoints import LOGIT_ERRORS, logits_of, make_pair, ops_called, some_tokens
from kernels_py import load_model
from other_formats import KINDS as OTHER_KINDS
from support import BF16, FP16, Recorder, assert_same, relative_error


def gradients(model):
    tokens = some_tokens(model.device)
    (256 * model(tokens, labels=tokens).loss).backward()  # scaled, as float16 training is
    return {name: parameter.grad for name, parameter in trained(model).items()}


def assert_same_gradients(model, twin, dtype):
    got, expected = gradients(model), gradients(twin)
    assert got.keys() == expected.keys()
    assert max(relative_error(got[name], expected[name]) for name in got) < 2 * LOGIT_ERRORS[dtype]


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    "kind", ["awq", "awq_gemv", "awq_gemv_fast", "act_order", "compressed", "exl2", "mixed"]
)
def test_gradients_match_the_dense_models(tmp_path, device, kind, dtype):
    pair = make_pair(tmp_path, OTHER_KINDS.get(kind, kind), dtype=dtype)
    model = with_lora(load_model(pair.packed, device=device))
    assert len(trained(model)) == 2 * 7 * 2
    assert_same_gradients(model, with_lora(pair.twin(device)), dtype)


@pytest.mark.parametrize("kind", ["awq", "act_order"])
def test_gradients_pass_through_experts(tmp_path, device, kind):
    pair, targets = make_pair(tmp_path, kind, "mixtral"), ["q_proj", "v_proj"]
    model = with_lora(load_model(pair.packed, device=device), targets)
    assert_same_gradients(model, with_lora(pair.twin(device), targets), FP16)


def test_after_pefts_own_preparation_with_checkpointing(tmp_path, device):
    pair = make_pair(tmp_path)
    model = peft.prepare_model_for_kbit_training(load_model(pair.packed, device=device))
    model.gradient_checkpointing_enable()
    assert_same_gradients(with_lora(model).train(), with_lora(pair.twin(device)), FP16)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_a_few_steps_lower_the_loss_and_the_adapter_loads_again(tmp_path, device, dtype):
    pair, tokens = make_pair(tmp_path), some_tokens(device)
    model = peft.get_peft_model(
        load_model(pair.packed, device=device, dtype=dtype),
        peft.LoraConfig(target_modules=["k_proj", "up_proj"]),
    )
    optimizer, losses = torch.optim.Adam(trained(model).values(), 0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]

    model.save_pretrained(tmp_path / "adapter")
    first, second = (load_model(pair.packed, device=device, dtype=dtype) for _ in range(2))
    second.load_adapter(str(tmp_path / "adapter"))
    with torch.no_grad():
        expected = model(tokens).logits
        assert_same(peft.PeftModel.from_pretrained(first, tmp_path / "adapter")(tokens).logits, expected)
        assert relative_error(second(tokens).logits, expected) < LOGIT_ERRORS[dtype]


def test_transformers_trainer(tmp_path):
    model = with_lora(load_model(make_pair(tmp_path).packed, device="cpu", dtype=BF16))
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=6,
        learning_rate=0.01,
        logging_steps=1,
        bf16=True,
        use_cpu=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in some_tokens()]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]


def test_no_dense_weights_are_kept_for_the_backward_pass(tmp_path):
    model, kept = with_lora(load_model(make_pair(tmp_path).packed, device="cpu")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t), t)[1], lambda t: t):
        model(some_tokens(batch=1, length=2))
    assert max(t.numel() for t in kept if t.dtype == torch.int32) == 128 * 512 // 8
    assert max(t.numel() for t in kept if t.is_floating_point()) == model.lm_head.weight.numel()


def test_dora_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="no dense weight"):
        with_lora(load_model(make_pair(tmp_path).packed, device="cpu"), use_dora=True)


def test_an_adapter_for_the_experts_is_refused(tmp_path):
    pair = make_pair(tmp_path, "awq", "qwen3_moe")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(pair.twin(), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(RuntimeError, match="packed experts take no adapter"):
        peft.PeftModel.from_pretrained(load_model(pair.packed, device="cpu"), tmp_path / "adapter")


def adapted_pair(tmp_path, name="qwen2", **options):
    """The adapter lies in the packed model's folder. Also gives the logits that it should lead to."""
    pair = make_pair(tmp_path, "gptq", name)
    twin = with_lora(pair.twin(), **options).eval()
    twin.save_pretrained(pair.packed)
    return pair, logits_of(twin)


@pytest.mark.usefixtures("patched")
def test_an_adapter_in_the_models_folder_is_applied(tmp_path, device, convert):
    pair, expected = adapted_pair(tmp_path)
    assert relative_error(logits_of(pair.twin()), expected) > 10 * LOGIT_ERRORS[FP16]
    for model in (
        load_model(pair.packed, device=device),
        load_model(convert(pair.packed, "awq"), device=device),
        transformers.AutoModelForCausalLM.from_pretrained(pair.packed, device_map=device),
    ):
        assert relative_error(logits_of(model).cpu(), expected) < LOGIT_ERRORS[FP16]


@pytest.mark.parametrize(
    "load", [load_model, lambda path: transformers.AutoModelForCausalLM.from_pretrained(path)]
)
@pytest.mark.usefixtures("patched")
def test_an_adapter_that_cannot_be_applied_whole_is_refused(tmp_path, load):
    folder = adapted_pair(tmp_path)[0].packed
    tensors = load_file(file := folder / "adapter_model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    first = min(tensors)
    save_file(tensors | {first.replace("layers.0", "layers.7"): tensors[first].clone()}, file)
    with pytest.raises(ValueError, match="for which the model has no place"):
        load(folder)
    save_file({key: tensor for key, tensor in tensors.items() if key != first}, file)
    with pytest.raises(ValueError, match="which its config calls for"):
        load(folder)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(ValueError, match=r"there is no adapter_config\.json"):
        load(folder)


def test_an_adapter_needs_peft(tmp_path, monkeypatch):
    folder = adapted_pair(tmp_path)[0].packed
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="holds an adapter, which needs peft"):
        load_model(folder, device="cpu")


def test_adapted_layers_still_share_one_matmul(tmp_path):
    model = load_model(adapted_pair(tmp_path)[0].packed, device="cpu")
    with torch.inference_mode(), Recorder() as recorder:
        model(some_tokens())
    assert ops_called(recorder).count("gptq_gemm") == 8
