"""Two of vLLM's ranks, over gloo, against the dense twin that one rank is held to."""

from types import SimpleNamespace

import pytest
import torch

from checkpoints import edit_config, gptq, make_pair
from other_formats import WEIGHT_ONLY_KINDS
from vllm_runs import OURS, assert_is_twin, job, quantized_methods, run_models

CASES = {
    **{
        f"qwen2-{kind}": {"kind": kind, "model": "qwen2"}
        for kind in ("awq", "gptq", "act_order", "compressed")
    },
    "llama-one-kv-head": {"kind": "gptq_symmetric", "num_key_value_heads": 1},
    "llama-cut-group": {"kind": "gptq", "intermediate_size": 288},
    "llama-an-order-for-each-part": {"kind": "compressed_act_order", "shares_order": False},
    "llama-by-channel": {"kind": "gptq", "group_size": lambda _: -1},
    **{f"mixtral-{kind}": {"kind": kind, "model": "mixtral"} for kind in ("awq", "gptq", "compressed")},
    "mixtral-by-channel": {"kind": "gptq", "model": "mixtral", "group_size": lambda _: -1},
    **{
        f"qwen2-{name}": {"kind": WEIGHT_ONLY_KINDS[name], "model": "qwen2"}
        for name in ("gptq-3", "int8", "fp8-by-channel", "fp8-by-tensor", "nvfp4")
    },
    "mixtral-gptq-3": {"kind": WEIGHT_ONLY_KINDS["gptq-3"], "model": "mixtral"},
    "qwen2_moe-expert-parallel": {"kind": "awq", "model": "qwen2_moe"},
    "mixtral-act_order-expert-parallel": {"kind": "act_order", "model": "mixtral"},
}


@pytest.fixture(scope="module")
def runs(where, tmp_path_factory):
    torch.manual_seed(0)
    work = tmp_path_factory.mktemp("ranks")
    pairs = {name: make_pair(work / name, **options) for name, options in CASES.items()}
    for name in "llama-by-channel", "mixtral-by-channel":
        edit_config(pairs[name].packed, quantization_config=gptq(group_size=-1))
    jobs = {
        name: job(pair.packed, enable_expert_parallel="expert-parallel" in name)
        for name, pair in pairs.items()
    }
    jobs["cut act-order experts"] = job(pairs["mixtral-act_order-expert-parallel"].packed)
    return SimpleNamespace(pairs=pairs, of=run_models(*where, work / "run", jobs, ranks=2))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_twins_logits(runs, name):
    assert quantized_methods(runs.of[name]) <= OURS
    assert_is_twin(runs.of[name], runs.pairs[name].twin())


def test_act_order_experts_must_stay_whole(runs):
    assert "try --enable-expert-parallel" in runs.of["cut act-order experts"]["error"]
