"""Starts the scripts in tests/serving with a vLLM on their path. pytest's own process never imports it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpoints import LOGIT_ERRORS, some_tokens, token_errors
from support import FP16, ROOT

VARIABLE = "AWQ_KERNELS_TEST_VLLM"  # folders that each hold a vLLM, separated as in PATH
FOLDERS = [Path(each) for each in os.environ.get(VARIABLE, "").split(os.pathsep) if each]
ON_A_GPU = [folder for folder in FOLDERS if any(folder.glob("vllm/_C*.so"))]
OURS = {"AwqKernelsLinearMethod", "AwqKernelsMoEMethod"}
TOKENS = some_tokens(batch=1, length=24)[0]


def each_vllm(folders, *values, marks=()):
    needed = "a CUDA GPU, and a vLLM with its libraries" if marks else "a vLLM"
    skip = pytest.mark.skip(reason=f"needs {needed} in {VARIABLE}")
    return [
        pytest.param((folder, *values), id="-".join([folder.name, *values]), marks=marks)
        for folder in folders
    ] or [pytest.param(None, marks=[*marks, skip])]


def cache_in(work, vllm):
    """All share what vLLM has noted of each architecture, which takes it a process of its own to learn."""
    cache, shared = work / "cache", ROOT / "build" / "vllm-modelinfos" / vllm.name
    shared.mkdir(parents=True, exist_ok=True)
    if not cache.exists():
        cache.mkdir(parents=True)
        (cache / "modelinfos").symlink_to(shared)
    return cache


def environment_for(vllm, work, **settings):
    inherited = {key: value for key, value in os.environ.items() if key != "AWQ_KERNELS_VLLM"}
    paths = [str(vllm), *filter(None, [os.environ.get("PYTHONPATH")])]
    local = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    # Neither library is among the requirements of these tests.
    plain = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
    own = {
        "PYTHONPATH": os.pathsep.join(paths),
        "VLLM_CACHE_ROOT": str(cache_in(work, vllm)),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return inherited | local | plain | own | settings


def start(script, arguments, environment, log):
    with log.open("w") as output:
        command = [sys.executable, ROOT / "tests" / "serving" / script, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output, cwd=log.parent)


def finish(processes, logs):
    """Gives what they printed."""
    try:
        statuses = [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    texts = [log.read_text(errors="replace") for log in logs]
    assert not any(statuses), "\n".join(text[-4000:] for text in texts)
    return texts


def job(folder, *, setting="1", environment=None, tokens=TOKENS, adapter=None, reload=None, **options):
    """`setting` is AWQ_KERNELS_VLLM's, and `options` are vLLM's engine arguments."""
    return {
        "folder": str(folder),
        "tokens": tokens,
        "environment": {"AWQ_KERNELS_VLLM": setting} | (environment or {}),
        "adapter": adapter and str(adapter),
        "reload": reload and str(reload),
        "options": {"dtype": "float16"} | options,
    }


def run_models(vllm, device, work, jobs, *, ranks=1, **settings):
    """Each job's result by its name, and the first rank's log under "log"."""
    work.mkdir(exist_ok=True)
    torch.save(jobs, work / "jobs.pt")
    hidden = (
        {"CUDA_VISIBLE_DEVICES": ""}
        if device == "cpu"
        else {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    )
    environment, logs = (
        environment_for(vllm, work, **hidden | settings),
        [work / f"{n}.log" for n in range(ranks)],
    )
    processes = [
        start("model_run.py", [work / "jobs.pt", work / "results.pt", device, rank, ranks], environment, log)
        for rank, log in enumerate(logs)
    ]
    log = finish(processes, logs)[0]
    return torch.load(work / "results.pt") | {"log": log}


@torch.no_grad()
def assert_is_twin(result, twin, dtype=FP16):
    """A near tie in a router may send a token to other experts. In one block that changes no other."""
    assert "error" not in result, result["error"]
    errors = token_errors(result["logits"], twin(TOKENS[None]).logits[0])
    has_experts = any(name.endswith("experts") for name, _ in twin.named_modules())
    assert int((~(errors < LOGIT_ERRORS[dtype])).sum()) <= 2 * has_experts, errors


def quantized_methods(result):
    assert "error" not in result, result["error"]
    return {name for name in result["methods"] if "Unquantized" not in name and "KVCache" not in name}


def write_adapter(pair, folder):
    import peft

    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(pair.twin(), config).save_pretrained(folder)
