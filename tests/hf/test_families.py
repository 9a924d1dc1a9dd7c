"""The fast path on each family of decoders: its logits, and what it recognises."""

import collections
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoints import CACHE, LLAMA, make_pair
from generating import DETAILED, TOLERANCES, continued, padded_prompt, turn
from kernels_py import cuda_graphs, load_model
from kernels_py._hf.decode import obstacles
from kernels_py._hf.decode.generate import fast_path_of
from other_formats import KINDS
from support import BF16, FP16, relative_error

HEADS = {"head_dim": 32}
WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
DELTA = HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"rms_norm_eps": 0.01}  # or the norm of a head near zero magnifies rounding, in any loop
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 32, "q_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
ALL, NO_NORM = {"Norm", "Attention", "Mlp", "Block"}, {"Attention", "Mlp", "Block"}
MOE = {"Norm", "Attention", "Moe", "Block"}
# The config's changes, and which kinds of modules are fused.
FAMILIES = {
    "llama": ({}, ALL),
    "qwen2": ({}, ALL),
    "qwen3": ({}, ALL),
    "mistral": ({}, ALL),
    "gemma": (HEADS, ALL),
    "gemma2": ({"attn_logit_softcapping": 2.0}, ALL),
    "gemma3_text": (HEADS | MIXED, ALL),
    "phi3": ({}, ALL),
    "olmo2": ({}, ALL),
    "olmo3": (MIXED, ALL),
    "granite": ({"residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 2.0}, ALL),
    "glm4": (HEADS, ALL),
    "smollm3": ({"no_rope_layers": [1, 0]}, ALL),
    "helium": (HEADS, ALL),
    "ernie4_5": (HEADS, ALL),
    "exaone4": (MIXED, ALL),
    "seed_oss": (HEADS, ALL),
    "mixtral": ({}, MOE),
    "qwen3_moe": ({}, MOE),
    "qwen2_moe": ({}, ALL),
    "stablelm": ({}, NO_NORM),
    "starcoder2": (WINDOW, {"Attention", "Block"}),
    "cohere2": (WINDOW, {"LayerNorm", "Attention", "Mlp"}),  # its branches run side by side
    "phi": ({}, {"Attention"}),
    "olmo": ({"clip_qkv": 50.0}, {"Mlp"}),  # a clamp that ordinary values never meet
    "ministral3": (HEADS, ALL - {"Attention"}),  # it scales queries, but only far into a context
    "gpt_neox": ({}, set()),
    "gpt2": ({}, {"Block"}),
    "qwen3_5_text": (DELTA, ALL - {"Attention"}),
    "qwen3_next": (DELTA | {"mlp_only_layers": [0, 1]}, ALL - {"Attention"}),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, ALL),
    "deepseek_v3": (LATENT, ALL - {"Attention"}),
}


def load(folder, name, device, kind="gptq", dtype=FP16):
    pair = make_pair(folder, kind, name, dtype=dtype, **FAMILIES[name][0])
    return load_model(pair.packed, device=device), pair.twin(device)


def fused_kinds(model):
    names = {type(module).__name__ for module in fast_path_of(model).find()[0].recipe.shadow.modules()}
    return {name.removeprefix("Fused") for name in names if name.startswith("Fused")} - {"Head"}


@pytest.mark.parametrize("name", FAMILIES)
def test_two_interleaved_chats_with_padding_past_the_window(tmp_path, device, counts, name):
    model, twin = load(tmp_path, name, device)
    share = 0.75 if "moe" in name or name == "mixtral" else 1.0
    prompts = [padded_prompt(device), padded_prompt(device, (3, 0, 0), 5)]
    firsts = [turn(model, twin, prompt, share=share) for prompt in prompts]
    for prompt, first in zip(prompts, firsts, strict=True):
        turn(model, twin, continued(prompt, first.sequences), first[CACHE], share=share)
    assert counts["steps"] == 4 * 8
    assert (counts["replays"] >= 4 * 8 - 1) == (device.type == "cuda")
    assert fused_kinds(model) == FAMILIES[name][1]


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("kind", ["awq", "awq_gemv", "act_order", "compressed", "exl2"])
def test_each_format(tmp_path, device, counts, kind, dtype):
    turn(*load(tmp_path, "qwen2", device, kind, dtype), padded_prompt(device))
    assert counts["steps"] == 8


def test_sinks_in_a_dense_model(device, counts):
    shape = LLAMA | HEADS | MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
    config = transformers.GptOssConfig(**shape, eos_token_id=None, initializer_range=0.1)
    twin = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="batched_mm")
    for layer in twin.half().float().eval().to(device).model.layers:
        layer.self_attn.sinks.data.copy_(torch.arange(4))
    model = type(twin)(twin.config).eval().to(device, FP16)
    model.load_state_dict(twin.state_dict())
    with cuda_graphs(model):
        turn(model, twin, padded_prompt(device))
        assert "Attention" in fused_kinds(model)
    assert counts["steps"] == 8


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_the_text_side_of_a_vision_model(device, counts, name):
    prompt, image = padded_prompt(device, (0,)), 95
    text = LLAMA | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.1}
    prompt["input_ids"][0, 2:7] = torch.tensor([94, image, image, image, image])
    is_image = (prompt["input_ids"] == image).long()
    if name == "gemma3":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        vision |= {"image_size": 8, "patch_size": 2}
        config = transformers.Gemma3Config(
            text_config=text | HEADS | MIXED,
            vision_config=vision,
            mm_tokens_per_image=4,
            image_token_index=image,
        )
        pictures = {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": is_image}
    else:
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 6, 6]}}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 128,
        }
        config = transformers.Qwen2_5_VLConfig(
            text_config=text | rope, vision_config=vision, image_token_id=image, vision_start_token_id=94
        )
        pictures = {"pixel_values": torch.randn(16, 1176), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        pictures["mm_token_type_ids"] = is_image
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=FP16).eval().to(device)
    pictures = {
        key: value.to(device, FP16 if value.is_floating_point() else None) for key, value in pictures.items()
    }
    forced = {"max_new_tokens": 9, "sequence_bias": [[[7], 1e4]], **DETAILED}
    calls = [prompt | pictures, padded_prompt(device), prompt | pictures]
    expected = [torch.stack(model.generate(**each, **forced).logits) for each in calls]
    with cuda_graphs(model):
        recipes = set()
        for each, wanted in zip(calls, expected, strict=True):
            assert (
                relative_error(torch.stack(model.generate(**each, **forced).logits), wanted)
                < TOLERANCES[FP16]
            )
            recipes.add(fast_path_of(model).find()[0])
    assert (counts["steps"], len(recipes)) == (3 * 8, 1)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.ops[op.name()] += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("llama", 7),
        ("qwen3", 7),
        ("mistral", 7),
        ("phi3", 8),
        ("olmo2", 11),
        ("gemma2", 10),
        ("qwen3_moe", 14),
    ],
)
def test_the_launches_of_a_block(tmp_path, name, most):
    def launches(blocks, tokens):
        model = load_model(
            make_pair(tmp_path / f"{blocks}-{tokens}", "awq", name, num_hidden_layers=blocks).packed,
            device="cpu",
        )
        model.generate(**(prompt := padded_prompt("cpu")), max_new_tokens=2)
        with Launches() as seen:
            model.generate(**prompt, max_new_tokens=tokens)
        return seen.ops.total()

    assert 4 < (launches(2, 3) - launches(2, 2)) - (launches(1, 3) - launches(1, 2)) <= most


def as_a_new_release(monkeypatch, owner, name, source):
    """Replaces code as an upgrade of transformers would, so that it counts as that library's own."""
    home = vars(sys.modules[transformers.LlamaModel.__module__])
    monkeypatch.setitem(home, "before", getattr(owner, name))
    monkeypatch.setattr(owner, name, eval(source, home))


@pytest.mark.parametrize(
    ("owner", "name", "source", "unfused"),
    [
        ("LlamaRMSNorm", "forward", "lambda self, x: before(self, x) + 0.01", "Norm"),
        ("LlamaMLP", "forward", "lambda self, x: before(self, x.clamp(max=900))", "Mlp"),
        ("", "rotate_half", "lambda x: -before(x)", "Attention"),
        ("LlamaDecoderLayer", "forward", "lambda self, x, **k: before(self, x, **k) * 0.99", "Block"),
    ],
)
def test_changed_code_is_run_and_not_fused(tmp_path, monkeypatch, counts, owner, name, source, unfused):
    home = sys.modules[transformers.LlamaModel.__module__]
    as_a_new_release(monkeypatch, getattr(home, owner) if owner else home, name, source)
    model, twin = load(tmp_path, "llama", "cpu")
    turn(model, twin, padded_prompt("cpu"))
    assert (fused_kinds(model), counts["steps"]) == (ALL - {unfused}, 8)
    with torch.no_grad():
        tokens = padded_prompt("cpu", (0,))["input_ids"]
        assert relative_error(model(tokens).logits, twin(tokens).logits) < TOLERANCES[FP16]


def test_a_mask_of_another_kind_is_applied_by_the_models_own_attention(tmp_path, monkeypatch, counts):
    source = "lambda **k: before(**k, and_mask_function=lambda b, h, q, kv: (kv < 14) | (kv == q))"
    as_a_new_release(
        monkeypatch, sys.modules[transformers.LlamaModel.__module__], "create_causal_mask", source
    )
    model, twin = load(tmp_path, "llama", "cpu")
    turn(model, twin, padded_prompt("cpu"))
    assert (fused_kinds(model), counts["steps"]) == (ALL - {"Attention"}, 8)


LONG = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [9.0] * 16, "rope_theta": 50.0}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0},
                "max_position_embeddings": 20,
            },
        ),
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 20}),
    ],
)
def test_frequencies_that_change_with_the_length(tmp_path, device, counts, name, shape):
    model = load_model(make_pair(tmp_path, "awq", name, **shape).packed, device=device)
    call = padded_prompt(device, (0, 2)) | DETAILED | {"max_new_tokens": 16, "sequence_bias": [[[7], 1e4]]}
    for _ in range(2):
        got, expected = (model.generate(**call, disable_compile=is_stock) for is_stock in (False, True))
        assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < TOLERANCES[FP16]
    assert counts["steps"] == 2 * 7


def test_a_step_that_reads_values_on_the_host_is_not_replayed(tmp_path, device, counts):
    pair = make_pair(tmp_path, "exl2", "qwen3_moe")
    model = load_model(pair.packed, device=device)
    turn(model, pair.twin(device), padded_prompt(device), share=0.75)
    assert "through the host" in fast_path_of(model).find()
    assert not counts


@pytest.mark.parametrize("paddings", [(0,), (0, 9)], ids=["causal", "masked"])
def test_a_softcap_holds_in_long_prompts_and_in_the_stock_loop(tmp_path, device, paddings):
    pair = make_pair(tmp_path, "awq", "gemma2", attn_logit_softcapping=0.5, sliding_window=4096)
    model, prompt = load_model(pair.packed, device=device), padded_prompt(device, paddings, 600)
    turn(model, pair.twin(device), prompt, tokens=3, disable_compile=True)


def test_attention_that_counts_its_keys_takes_the_stock_way(tmp_path, device, counts):
    pair = make_pair(tmp_path, "gptq", "gpt_neo", attention_types=[[["global", "local"], 1]])
    turn(load_model(pair.packed, device=device), pair.twin(device), padded_prompt(device))
    assert not counts


def test_a_hybrids_cache_that_records_its_past_takes_the_stock_way(tmp_path, counts):
    model, twin = load(tmp_path, "lfm2", "cpu")
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    turn(model, twin, padded_prompt("cpu"), cache)
    assert not counts


def test_a_large_model_is_not_tried_out_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(obstacles, "_LARGEST_ON_THE_CPU", 2 * 128 - 1)
    assert "its matmuls" in fast_path_of(load(tmp_path, "llama", "cpu")[0]).find()


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        (KINDS["gptq-3"], "llama", "14 of 3 bits, in the int3 layout"),
        ("gptq", "qwen3_moe", "16 of 4 bits, in the gptq layout"),
        ("exl2", "llama", "15 of 4 to 5 bits, in the exl2 layout"),
        ("exl2", "qwen3_moe", "17 of 4 to 5 bits, in the exl2 layout"),
        (None, "llama", "none"),
    ],
)
def test_info_gives_the_bits(tmp_path, cli, kind, name, expected):
    pair = make_pair(tmp_path, kind or "awq", name)
    status, out, _ = cli("info", "--model", pair.packed if kind else pair.dense)
    assert (status, out.splitlines()[0].removeprefix("packed layers").strip()) == (0, expected)


def test_info_says_which_path_each_part_takes(tmp_path, cli):
    status, out, _ = cli("info", "--model", make_pair(tmp_path, "awq", "olmo", clip_qkv=9.0).packed)
    lines = {line.split("  ")[0]: line.split("  ")[-1].strip() for line in out.splitlines()}
    assert status == 0
    assert lines["packed layers"] == "14 of 4 bits, in the gemm layout"
    assert lines["generate"].startswith("the fast path")
    assert lines["model.layers.*.mlp (2)"] == "fused"
    assert (
        lines["model.layers.*.self_attn (2)"]
        == "transformers' code, since it does more to q, k or v than a norm and a rotation"
    )
