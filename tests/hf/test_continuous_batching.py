"""transformers' continuous batching, and the attentions that a caller may name."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, GenerationConfig

from checkpoints import make_pair
from kernels_py import load_model
from kernels_py._hf.decode.attention import NAME

PROMPTS = [[5, 6, 7], list(range(10, 31)), [40], list(range(50, 59))]
NEW_TOKENS = 8


def greedy():
    return GenerationConfig(do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=-1, pad_token_id=0)


def small(**options):
    """With room for only part of the prompts in a step, so that they mix with other requests' new tokens."""
    return ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, **options)


def batched(model, persistent_manager=False, **options):
    results = model.generate_batch(PROMPTS, greedy(), small(**options), persistent_manager=persistent_manager)
    assert [result.error for result in results.values()] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results.values()]


def assert_greedy(model, replies):
    """Plain generate's tokens, unless the first that differs was within rounding of the best."""
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        plain = model.generate(
            ids, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        for got, best, logits in zip(reply, plain.sequences[0, len(prompt) :], plain.logits, strict=True):
            if got != best:
                assert logits.max() - logits[0, got] < 0.01
                break


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return make_pair(tmp_path_factory.mktemp("llama")).packed


@pytest.mark.parametrize(
    ("kind", "name"),
    [("awq", "llama"), ("act_order", "mistral"), ("compressed", "qwen3"), ("gptq", "qwen3_moe")],
)
def test_it_gives_the_tokens_of_generate_which_then_takes_the_fast_path(tmp_path, device, counts, kind, name):
    model = load_model(make_pair(tmp_path, kind, name).packed, device=device)
    replies = batched(model)
    assert model.config._attn_implementation == NAME
    assert_greedy(model, replies)
    assert counts["steps"] >= len(PROMPTS) * (NEW_TOKENS - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_async", [False, True], ids=["one stream", "async"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_it_runs_as_cuda_graphs_on_its_own_streams(tmp_path, name, is_async):
    model = load_model(make_pair(tmp_path, "awq", name).packed, device="cuda")
    assert_greedy(model, batched(model, use_cuda_graph=True, use_async_batching=is_async))


def test_a_manager_that_is_kept_and_a_copy_of_the_model_work_too(folder, device):
    model = copy.deepcopy(load_model(folder, device=device))
    for _ in range(2):
        assert_greedy(model, batched(model, persistent_manager=True))
        assert model.config._attn_implementation == NAME
    model.destroy_cached_continuous_batching_manager()


def test_generate_batches_when_asked_for_a_paged_cache(folder, device):
    model, ids = load_model(folder, device=device), torch.tensor([PROMPTS[0]], device=device)
    settings = greedy()
    settings.continuous_batching_config = small()
    paged = model.generate(ids, generation_config=settings, cache_implementation="paged")
    assert model.config._attn_implementation == NAME
    assert paged.flatten().tolist() == model.generate(ids, generation_config=greedy())[0].tolist()


@pytest.mark.parametrize(
    "removal",
    [
        "del transformers.ContinuousBatchingManager.switch_to_cb_friendly_attn",
        "del sys.modules['transformers']._class_to_module['ContinuousBatchingManager']",
    ],
    ids=["method", "class"],
)
def test_loading_and_generate_survive_a_rename_in_the_manager(folder, removal):
    script = f"""if True:
        import sys, torch, transformers.modeling_utils
        {removal}
        owner = getattr(sys.modules["transformers"], "ContinuousBatchingManager", None)
        assert not hasattr(owner, "switch_to_cb_friendly_attn")
        from kernels_py import load_model
        model = load_model(".", device="cpu")
        ids = model.generate(torch.tensor([[5]]), max_new_tokens=4)
        print(model.config._attn_implementation, ids.tolist())
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    expected = load_model(folder, device="cpu").generate(torch.tensor([[5]]), max_new_tokens=4)
    assert result.stdout == f"{NAME} {expected.tolist()}\n", result.stderr


def test_a_manager_that_is_not_patched_refuses_our_attention(folder, monkeypatch):
    stock = ContinuousBatchingManager.switch_to_cb_friendly_attn.__wrapped__
    monkeypatch.setattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", stock)
    with pytest.raises(ValueError, match=NAME):
        batched(load_model(folder, device="cpu"))
    model = load_model(folder, device="cpu", attn_implementation="sdpa")
    assert_greedy(model, batched(model))


def test_our_attention_refuses_a_manager_that_would_keep_it(folder, monkeypatch):
    monkeypatch.setattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", lambda *_: None)
    model = load_model(folder, device="cpu")
    results = model.generate_batch(PROMPTS, greedy(), small())
    assert results
    for result in results.values():
        assert not result.generated_tokens
        assert 'attn_implementation="sdpa"' in result.error


def test_ours_is_the_default_attention_either_way(folder, patched):
    for load in load_model, transformers.AutoModelForCausalLM.from_pretrained:
        assert load(folder).config._attn_implementation == NAME


@pytest.mark.filterwarnings("ignore:.*prefix is no longer needed")
@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("load_model", "sdpa"),
        ("load_model", "paged|eager"),
        ("from_pretrained", "sdpa"),
        ("from_pretrained", "paged|sdpa"),
        ("set_attn_implementation", "eager"),
    ],
)
def test_an_attention_that_is_named_is_kept(folder, device, patched, way, name):
    if way == "load_model":
        model = load_model(folder, device=device, attn_implementation=name)
    elif way == "from_pretrained":
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(folder, device_map=device, attn_implementation=name)
    else:
        model = load_model(folder, device=device)
        model.set_attn_implementation(name)
    kept = model.config._attn_implementation
    assert kept == name or (name, kept) == ("paged|sdpa", "sdpa")  # later releases drop that prefix
    replies = batched(model)
    assert model.config._attn_implementation == kept
    if kept.startswith("paged|"):
        model.set_attn_implementation("sdpa")
    assert_greedy(model, replies)
