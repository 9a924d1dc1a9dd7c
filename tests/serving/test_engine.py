"""vLLM's engine and server on a GPU, with these kernels and with its own."""

import itertools
import json
import socket
import subprocess
import sys
import time

import pytest
import requests
import torch
import transformers

from checkpoints import KINDS, edit_config, make_pair, some_tokens
from kernels_py import load_model
from kernels_py._cli import main
from other_formats import WEIGHT_ONLY_KINDS
from real_text import TEXT
from support import FP16
from vllm_runs import (
    ON_A_GPU,
    OURS,
    each_vllm,
    environment_for,
    finish,
    job,
    quantized_methods,
    start,
    write_adapter,
)

pytestmark = pytest.mark.parametrize("where", each_vllm(ON_A_GPU, "cuda", marks=[pytest.mark.gpu]))
MARLIN = {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel,HummingLinearKernel"}
TRITON = {
    "VLLM_DISABLED_KERNELS": MARLIN["VLLM_DISABLED_KERNELS"] + ",MarlinLinearKernel,ExllamaLinearKernel"
}
TINY = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "group_size": lambda _: 64}
PROMPTS = some_tokens(batch=4, length=64)
LOGPROB_ERROR = 2**-8  # logits near 4 have half that in their last bit


def run_engines(vllm, work, jobs, cache=None):
    """Side by side."""
    processes, logs = [], [work / f"{name}.log" for name in jobs]
    for (name, each), log in zip(jobs.items(), logs, strict=True):
        torch.save(each, work / f"{name}.job")
        environment = environment_for(
            vllm, cache or work / name, VLLM_ENABLE_V1_MULTIPROCESSING="0", **each["environment"]
        )
        processes.append(
            start("engine_run.py", [work / f"{name}.job", work / f"{name}.pt"], environment, log)
        )
    texts = finish(processes, logs)
    return {
        name: torch.load(work / f"{name}.pt") | {"log": text} for name, text in zip(jobs, texts, strict=True)
    }


def tiny(folder, kind, model):
    pair = make_pair(folder, kind, model, **TINY)
    edit_config(pair.packed, quantization_config=KINDS[kind] | {"group_size": 64})
    return pair


def distance(a, b):
    """Without the few tokens that a router may have sent elsewhere."""
    differences = (a - b).abs().flatten().sort().values
    return float(differences[: int(0.98 * len(differences))].mean())


@torch.no_grad()
def error_against(model, result):
    """Of the generated tokens too. The median passes over the few that a router sends elsewhere."""
    tokens = result["tokens"].to(model.device)
    expected = model(tokens).logits.float().log_softmax(2)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    errors = (result["logprobs"] - expected.cpu()).abs()
    return float(max(part.median() for half in errors.chunk(2) for part in (half, half[:, -16:])))


def assert_as_close_as_its_own(vllm, work, folder, tokens, others):
    """`others` make stock vLLM use other kernels."""
    stock = {
        name: job(folder, tokens=tokens, setting="0", **more)
        for name, more in (others | {"default": {}}).items()
    }
    results = run_engines(vllm, work, stock | {"ours": job(folder, tokens=tokens)})
    assert quantized_methods(results["ours"]) <= OURS
    assert all(OURS.isdisjoint(results[name]["methods"]) for name in stock)
    assert [name for name, result in results.items() if result["has_our_attention"]] == ["ours"]
    assert not torch.equal(*results["ours"]["logprobs"].chunk(2))
    for half, mode in enumerate(["as prompts", "as decoded"]):
        scores = {
            name: each["logprobs"].chunk(2)[half][:, : tokens.shape[1] - 1] for name, each in results.items()
        }
        own = {pair: distance(*map(scores.get, pair)) for pair in itertools.combinations(stock, 2)}
        ours = {name: distance(scores["ours"], scores[name]) for name in stock}
        print(f"{folder.name} {mode}: ours from {ours}; its own {own}")
        # Each is one draw of rounding noise, and varies by 2%. Stock's kernels also share one error, 3% of
        # the distance: they round each weight to 16 bits, which ours do not for a few rows.
        assert ours["default"] <= 1.08 * max(own.values())
    reference = load_model(folder, device="cuda", dtype=FP16)
    errors = {name: error_against(reference, result) for name, result in results.items()}
    print(f"{folder.name}: from load_model {errors}")
    assert errors["ours"] <= 1.5 * errors["default"]


def convert(source, folder, format_name):
    assert main(["convert", str(source), str(folder), "--format", format_name, "--device", "cuda"]) == 0
    return folder


@pytest.mark.model
@pytest.mark.parametrize("format_name", ["awq", "gptq", "compressed-tensors"])
def test_smollm2_is_as_close_to_stock_as_its_other_kernels_are(where, tmp_path, smollm2, format_name):
    folder = convert(smollm2, tmp_path / format_name, format_name)
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2)(TEXT, return_tensors="pt").input_ids
    assert_as_close_as_its_own(
        where[0],
        tmp_path,
        folder,
        tokens[0].unfold(0, 256, 53),
        {"marlin": {"environment": MARLIN}, "triton": {"environment": TRITON}},
    )


def test_an_moe_is_as_close_to_stock_as_its_triton_kernels_are(where, tmp_path):
    others = {"triton": {"environment": MARLIN, "quantization": "moe_wna16"}}
    folder = tiny(tmp_path, "awq", "mixtral").packed
    assert_as_close_as_its_own(where[0], tmp_path, folder, some_tokens(batch=16, length=256), others)


def test_what_stock_refuses_matches_load_model(where, tmp_path):
    import peft

    cases = {
        "asymmetric": ("gptq", "llama"),
        "act_order": ("act_order", "qwen2"),
        "experts": ("act_order", "mixtral"),
    }
    pairs = {name: tiny(tmp_path / name, *case) for name, case in cases.items()}
    jobs = {name: job(pair.packed, tokens=PROMPTS, setting="") for name, pair in pairs.items()}
    write_adapter(pairs["asymmetric"], tmp_path / "adapter")
    jobs["lora"] = job(
        pairs["asymmetric"].packed, tokens=PROMPTS, adapter=tmp_path / "adapter", enable_lora=True
    )
    models = {name: load_model(pair.packed, device="cuda", dtype=FP16) for name, pair in pairs.items()}
    twins = {name: pair.twin() for name, pair in pairs.items()}
    twins["lora"] = peft.PeftModel.from_pretrained(pairs["asymmetric"].twin(), tmp_path / "adapter")
    results = run_engines(where[0], tmp_path, jobs)
    assert all(quantized_methods(result) <= OURS for result in results.values())
    errors = {  # the twins show which side is wrong
        f"{name} from {side}": error_against(reference, results[name])
        for side, references in (("load_model", models), ("its twin", twins))
        for name, reference in references.items()
    }
    print(errors)
    assert all(error < LOGPROB_ERROR for error in errors.values()), errors


def test_other_number_types_match_their_twins(where, tmp_path):
    names = "int8", "fp8-by-channel", "mxfp4", "nvfp4"
    pairs = {name: make_pair(tmp_path / name, WEIGHT_ONLY_KINDS[name], head_dim=64) for name in names}
    jobs = {name: job(pair.packed, tokens=PROMPTS) for name, pair in pairs.items()}
    for name, result in run_engines(where[0], tmp_path, jobs).items():
        assert quantized_methods(result) == {"AwqKernelsLinearMethod"}
        assert error_against(pairs[name].twin(), result) < LOGPROB_ERROR, name


def test_a_compile_cache_replays_only_its_own_graphs(where, tmp_path):
    pair = tiny(tmp_path, "awq", "llama")
    for name, setting in ("on", "1"), ("off", "0"), ("on-again", "1"):
        jobs = {name: job(pair.packed, tokens=PROMPTS, setting=setting)}
        result = run_engines(where[0], tmp_path, jobs, cache=tmp_path)[name]
        assert OURS.isdisjoint(result["methods"]) == (name == "off")
        assert ("Directly load" in result["log"]) == (name == "on-again")
        assert error_against(pair.twin("cuda"), result) < LOGPROB_ERROR


@pytest.mark.model
def test_vllm_serve_streams_a_chat(where, tmp_path, smollm2):
    folder = convert(smollm2, tmp_path / "awq", "awq")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    limits = (
        "--max-model-len=512 --max-num-seqs=4 --kv-cache-memory-bytes=134217728 --gpu-memory-utilization=0.05"
    )
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        "--host=127.0.0.1",
        f"--port={port}",
        *limits.split(),
    ]
    environment, log, session = (
        environment_for(where[0], tmp_path),
        tmp_path / "serve.log",
        requests.Session(),
    )
    if "H100" not in torch.cuda.get_device_name():
        environment["AWQ_KERNELS_VLLM"] = "1"
    session.trust_env = False  # no proxy
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, cwd=tmp_path) as server,
    ):
        try:
            deadline = time.monotonic() + 600
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-4000:]
                assert time.monotonic() < deadline
                time.sleep(0.5)
            question = [{"role": "user", "content": "What is the capital of France?"}]
            request = {
                "model": str(folder),
                "messages": question,
                "stream": True,
                "temperature": 0,
                "max_tokens": 24,
            }
            with session.post(
                f"http://127.0.0.1:{port}/v1/chat/completions", json=request, stream=True, timeout=120
            ) as reply:
                *events, last = (line.removeprefix(b"data: ") for line in reply.iter_lines() if line)
        finally:
            server.terminate()
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    print(pieces)
    assert log.read_text().count("for every layer that they can run") == 1
    assert (last, len(pieces) > 3) == (b"[DONE]", True)
    assert "Paris" in "".join(pieces)
