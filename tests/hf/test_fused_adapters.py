"""Unmerged LoRA adapters on the fast path, against peft's own forward method."""

import functools

import pytest
import torch
import transformers

from checkpoints import make_pair
from generating import DETAILED, TOLERANCES, errors_of, padded_prompt
from kernels_py import cuda_graphs, load_model
from kernels_py._hf.decode.explain import explain
from kernels_py._hf.decode.generate import fast_path_of
from other_formats import WEIGHT_ONLY_KINDS
from support import BF16, Recorder, relative_error

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    @functools.cache
    def make(kind="awq", name="llama", **options):
        folder, kind = tmp_path_factory.mktemp(name), WEIGHT_ONLY_KINDS.get(kind, kind)
        return make_pair(folder, kind, name, num_hidden_layers=1, **options)

    return make


@pytest.fixture
def model(pair_of, device):
    return load_model(pair_of().packed, device=device)


def lora(targets="all-linear", **options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, **options)


def run(model, calls, paddings=(0, 5, 1), prompt_calls=None):
    """Holds it to peft's logits and a step to so many calls of the op. Gives the first logits."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        prompt = padded_prompt(model.device, paddings)
    result = model.generate(**prompt, max_new_tokens=4, **DETAILED)
    assert errors_of(model, prompt, result).max() < TOLERANCES[model.dtype]
    with Recorder() as recorder:
        model.generate(**prompt, max_new_tokens=2)
    names = [op.name() for op, _ in recorder.calls]
    assert names.count("awq_kernels::ring_attention") == 2
    assert names.count("awq_kernels::add_lora") == calls + (calls if prompt_calls is None else prompt_calls)
    return result.logits[0]


@pytest.mark.parametrize(
    ("kind", "name", "options", "calls"),
    [
        ("awq", "qwen2", {}, 4),
        ("awq", "phi3", {"dtype": BF16}, 4),
        ("awq_gemv", "gemma2", {}, 4),
        ("awq_gemv_fast", "llama", {}, 4),
        ("act_order", "qwen3", {}, 4),
        ("act_order", "llama", {"shares_order": False}, 7),
        ("exl2", "llama", {}, 7),
        ("gptq-8", "llama", {}, 4),
        (
            "awq",
            "llama",
            {"group_size": lambda name: None if name.endswith(("k_proj", "down_proj")) else 32},
            6,
        ),
    ],
)
def test_every_layout_and_form(pair_of, device, kind, name, options, calls):
    model = load_model(pair_of(kind, name, **options).packed, device=device)
    run(peft.get_peft_model(model, lora()).eval(), calls)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"targets": ["v_proj", "up_proj"], "r": 1, "lora_alpha": 1, "lora_dropout": 0.5}, 2),
        ({"targets": ["q_proj", "gate_proj", "o_proj"], "use_rslora": True, "r": 64}, 3),
        ({"rank_pattern": {"k_proj": 3, "up_proj": 20}, "alpha_pattern": {"v_proj": 24, "up_proj": 5}}, 4),
    ],
)
def test_any_layers_ranks_and_scales(model, options, calls):
    run(peft.get_peft_model(model, lora(**options)).eval(), calls, [0])


def test_a_high_rank_takes_the_blas_for_the_prompt_alone(model):
    run(peft.get_peft_model(model, lora(r=256, lora_alpha=256)).eval(), 4, prompt_calls=0)


def test_a_dense_model_merged_or_not(pair_of, device):
    dense = transformers.AutoModelForCausalLM.from_pretrained(pair_of().dense, dtype=torch.float16).to(device)
    adapted = peft.get_peft_model(dense, lora(), autocast_adapter_dtype=False).eval()
    with cuda_graphs(adapted):
        apart = run(adapted, 7)
        adapted.merge_adapter()
        assert relative_error(run(adapted, 0), apart) < TOLERANCES[dense.dtype]


@pytest.mark.parametrize(("targets", "calls"), [(["q_proj", "up_proj"], 7), (["o_proj"], 4)])
def test_a_model_that_merging_made_partly_dense_stays_fused(model, targets, calls):
    apart = run(adapted := peft.get_peft_model(model, lora(targets)).eval(), len(targets))
    merged = adapted.merge_and_unload()
    assert relative_error(run(merged, 0), apart) < TOLERANCES[model.dtype]
    assert {text for name, text in explain(merged) if name.startswith("model.layers")} == {"fused"}
    run(peft.get_peft_model(merged, lora()).eval(), calls)


def test_both_ways_to_load_one(pair_of, model, device, tmp_path):
    peft.get_peft_model(load_model(pair_of().packed, device=device), lora()).save_pretrained(tmp_path)
    wrapped = peft.PeftModel.from_pretrained(load_model(pair_of().packed, device=device), tmp_path)
    model.load_adapter(str(tmp_path))
    assert relative_error(run(model, 4), run(wrapped, 4)) < TOLERANCES[model.dtype]


def test_adapters_are_switched_and_combined(model):
    adapted = peft.get_peft_model(model, lora())
    adapted.add_adapter("other", lora(["k_proj", "gate_proj", "down_proj"], r=5))
    model.model.layers[0].self_attn.q_proj.lora_A.half()
    model.model.layers[0].self_attn.q_proj.lora_B.half()
    seen = [run(adapted.eval(), 5)]
    with adapted.disable_adapter():
        seen.append(run(adapted, 0))
    for names, calls in ("other", 3), (["default", "other"], 8):
        adapted.base_model.set_adapter(names)
        seen.append(run(adapted, calls))
    assert torch.pdist(torch.stack(seen).flatten(1)).min() > 0.05 * seen[0].norm()


def test_it_follows_training_loading_and_scaling(model):
    adapted = peft.get_peft_model(model, lora()).eval()
    saved = {key: t.clone() for key, t in adapted.state_dict().items() if "lora_" in key}
    first, (decoder, _) = run(adapted, 4), fast_path_of(model).find()
    tokens = padded_prompt(model.device)["input_ids"]
    adapted.train()(tokens, labels=tokens).loss.backward()
    torch.optim.Adam([each for each in adapted.parameters() if each.requires_grad], lr=0.03).step()
    assert relative_error(run(adapted.eval(), 4), first) > 0.1
    assert fast_path_of(model).find()[0] is decoder  # so that its graphs read the new values
    adapted.load_state_dict(saved, strict=False, assign=True)
    assert run(adapted, 4).equal(first)
    with peft.helpers.rescale_adapter_scale(adapted, 2):
        assert relative_error(run(adapted, 4), first) > 0.1


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"use_dora": True}, "a variant of LoRA"), ({"lora_bias": True}, "more than a matrix")],
)
def test_what_does_more_runs_its_own_code_beside_the_fused_ones(pair_of, device, options, reason):
    pair = pair_of("awq", "qwen2", group_size=lambda name: None if name.endswith("q_proj") else 32)
    adapted = peft.get_peft_model(
        model := load_model(pair.packed, device=device), lora(["v_proj", "up_proj"])
    )
    adapted.add_adapter("other", lora(["q_proj"], **options))
    adapted.base_model.set_adapter(["default", "other"])
    run(adapted.eval(), 2)
    assert reason in dict(explain(model))["model.layers.*.self_attn.q_proj"]


def test_one_of_joined_layers_may_run_its_own_code(model):
    adapted = peft.get_peft_model(model, lora()).eval()
    model.model.layers[0].self_attn.k_proj.lora_dropout["default"] = torch.nn.Hardtanh(-900, 900).eval()
    run(adapted, 5)
    assert "does more than add" in dict(explain(model))["model.layers.*.self_attn.k_proj"]
