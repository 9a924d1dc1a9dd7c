"""Which of FlashAttention's steps the plug-in takes, and what it makes of them."""

from types import SimpleNamespace

import pytest
import torch

from attention_cases import same_bits
from paged_calls import PagedStep, PagedStore
from support import BF16, FP16
from vllm_runs import environment_for, finish, start

LENGTHS = [1, 16, 17, 700, 0]  # the last is a graph's padding
BOTH = {"attention", "storing"}
TAKEN = {
    "plain": {},
    "bf16": {"dtype": BF16, "size": 128},
    "window": {"call": {"window": 100}, "layer": {"per_layer_sliding_window": 100}},
    "softcap": {"call": {"softcap": 2.0}, "layer": {"logits_soft_cap": 2.0}},
    "long pages": {"call": {"page": 64}},
}
LEFT = {
    "a prompt": ({"step": {"max_query_len": 2}}, {"attention"}),
    "a mask": ({"step": {"rswa_prefix_lens": torch.tensor(LENGTHS)}}, {"attention"}),
    "no causality": ({"step": {"causal": False}}, {"attention"}),
    "one graph for prompts too": ({"graphs": "FULL"}, {"attention"}),
    "pages of 48": ({"call": {"page": 48}}, BOTH),
    "heads of 40": ({"size": 40}, BOTH),
    "alibi": ({"layer": {"alibi_slopes": [0.5] * 4}}, BOTH),
    "speculation": ({"config": {"speculative_config": True}}, BOTH),
    "a chosen backend": ({"attention_config": {"backend": "FLASH_ATTN"}}, BOTH),
    "a later vLLM": ({"version": (1, 0, 0)}, BOTH),
}


def job_for(device, dtype=FP16, size=64, call=None, **settings):
    step = PagedStep(device, dtype, LENGTHS, size=size, poisoned=False, **call or {})
    store = PagedStore(device, dtype, len(LENGTHS), size=size)
    page, newest = step["cache"].shape[2], step["lengths"].long() - 1
    pages = step["table"][range(len(LENGTHS)), newest // page]
    slots = (page * pages + newest % page).where(newest >= 0, -1)
    usual = {"step": {}, "layer": {}, "config": {}, "attention_config": {}, "version": None}
    job = store.arguments | step.arguments | usual | {"slots": slots, "graphs": "FULL_AND_PIECEWISE"}
    return step, job | settings


@pytest.fixture(scope="module")
def runs(where, tmp_path_factory):
    torch.manual_seed(0)
    (vllm, device), work = where, tmp_path_factory.mktemp("attention")
    cases = TAKEN | {name: settings for name, (settings, _) in LEFT.items()}
    made = {name: job_for(device, **settings) for name, settings in cases.items()}
    torch.save({name: job for name, (_, job) in made.items()}, work / "jobs.pt")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    environment = environment_for(vllm, work, AWQ_KERNELS_VLLM="1", **hidden)
    process = start(
        "attention_run.py", [work / "jobs.pt", work / "out.pt", device], environment, work / "log"
    )
    finish([process], [work / "log"])
    return SimpleNamespace(made=made, of=torch.load(work / "out.pt"), device=device)


@pytest.mark.parametrize("name", TAKEN)
def test_a_plain_step_is_taken_and_right(runs, name):
    (step, job), result = runs.made[name], runs.of[name]
    assert result["left"] == set()
    PagedStore.check([result["cache"]], job["k"], job["v"], job["cache"], job["slots"])
    step.check([result["out"]], **step.arguments | {"cache": result["cache"]})
    if runs.device == "cuda":  # so vLLM means the same by its cache, its window and its softcap
        assert same_bits(result["stock"]["cache"], result["cache"])
        step.check([result["stock"]["out"]], **step.arguments | {"cache": result["cache"]})


@pytest.mark.parametrize("name", LEFT)
def test_any_other_is_left_to_vllm(runs, name):
    assert runs.of[name]["left"] == LEFT[name][1]
