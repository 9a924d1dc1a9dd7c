"""Times vLLM's engine on random weights, with its own kernels and with the plug-in.

A checkpoint's engines start side by side, and are timed one after the other. Checkpoints take turns,
because the engines of several would not fit on one GPU.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any

import torch

from kernels_py._tools.bench import checkpoint, model, models

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": model.SHAPE,
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
KERNELS = {
    "default": {"AWQ_KERNELS_VLLM": "0"},
    "marlin": {"AWQ_KERNELS_VLLM": "0", "VLLM_DISABLED_KERNELS": "MacheteLinearKernel,HummingLinearKernel"},
    "plug-in": {"AWQ_KERNELS_VLLM": "1"},
}
BATCHES, PROMPTS = (1, 16, 64), (32, 512, 2048)


def measure(label: str, folder: Path, settings: dict[str, str], ready: Barrier, turn: Lock) -> None:
    os.environ.update(settings, VLLM_CACHE_ROOT=tempfile.mkdtemp(dir=folder))
    from vllm import LLM, SamplingParams

    memory = {"kv_cache_memory_bytes": 13 << 28, "gpu_memory_utilization": 0.1}
    limits = {"max_model_len": 4096, "max_num_seqs": max(BATCHES), "enable_prefix_caching": False}
    llm = LLM(str(folder), skip_tokenizer_init=True, **memory, **limits)

    def seconds(batch: int, length: int, new: int) -> float:
        tokens = torch.randint(1, 30000, (batch, length), generator=torch.Generator().manual_seed(0))
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": row} for row in tokens.tolist()], greedy, use_tqdm=False)
        return time.perf_counter() - start

    seconds(1, models.PROMPT, 8)
    ready.wait()
    with turn:
        new = models.NEW_TOKENS
        rates = {n: round(n * new / min(seconds(n, models.PROMPT, new) for _ in range(2))) for n in BATCHES}
        waits = {n: round(1e3 * min(seconds(1, n, 1) for _ in range(5)), 1) for n in PROMPTS}
        figures = {"tokens/s by batch": rates, "ms to the first token by prompt": waits}
        methods = set(re.findall(r"quant=(\w+)", llm.collective_rpc("get_model_inspection")[0]))
        print(label, json.dumps(figures), *sorted(methods), flush=True)
    with contextlib.suppress(threading.BrokenBarrierError):
        ready.wait()  # ending would disturb the others


def compare(folder: Path, kernels: list[str]) -> bool:
    """Times one checkpoint with each choice of kernels, and says whether every engine finished."""
    spawn = multiprocessing.get_context("spawn")
    ready, turn = spawn.Barrier(len(kernels)), spawn.Lock()
    engines = [
        spawn.Process(target=measure, args=(f"{folder.name} {kernel}", folder, KERNELS[kernel], ready, turn))
        for kernel in kernels
    ]
    for engine in engines:
        engine.start()
    wait([engine.sentinel for engine in engines])
    ready.abort()  # if that one has failed, the others would wait for ever
    for engine in engines:
        engine.join()
    return not any(engine.exitcode for engine in engines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=checkpoint.CONFIGS, default=["awq"])
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    arguments, finished = parser.parse_args(), []
    print(torch.cuda.get_device_name(), flush=True)
    for name, number in itertools.product(arguments.models, arguments.formats):
        with tempfile.TemporaryDirectory() as root:
            (folder := Path(root, f"{name}-{number}")).mkdir()
            dtype = torch.float16 if number == "awq" else torch.bfloat16  # as such files mostly are
            checkpoint.write_checkpoint(folder, SHAPES[name], 128, dtype, torch.device("cuda"), number)
            torch.cuda.empty_cache()
            finished.append(compare(folder, arguments.kernels))
    return not all(finished)


if __name__ == "__main__":
    raise SystemExit(main())
