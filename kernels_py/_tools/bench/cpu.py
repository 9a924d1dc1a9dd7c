"""The CPU: one layer beside torch's dense and int4 ops, and a small model beside its dense twin."""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from kernels_py._runtime import cpu
from kernels_py._tools.bench.measure import require_close
from kernels_py._tools.bench.tables import print_table
from kernels_py._tools.harness import options
from kernels_py._tools.harness.samples import SAMPLES, Matmul, Weights
from kernels_py._tools.harness.timing import Call

K, N, GROUP_SIZE, ROWS = 4096, 14336, 128, (1, 16, 256)
MODEL, PROMPT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "The sky is blue because", 64
_DEVICE = torch.device("cpu")
_MOST_LAPS, _SECONDS = 21, 10


def report(arguments: argparse.Namespace) -> None:
    options.need_transformers("the cpu suite")
    kernels = f"kernels in {cpu.instruction_sets[-1]}" if cpu.module else "no kernels"
    print(
        f"On {options.describe_device(_DEVICE)}, with torch {torch.__version__} and {kernels}, in bfloat16."
    )
    counts = sorted({1, torch.get_num_threads()})
    _report_layer(arguments.layouts, counts)
    _report_model(counts)


def _report_layer(layouts: Sequence[str], thread_counts: Sequence[int]) -> None:
    weights, x = Weights(K, N, GROUP_SIZE, _DEVICE), torch.randn(max(ROWS), K).bfloat16()
    matmuls: dict[str, Matmul] = {}
    for name in layouts:
        sample = SAMPLES[name](weights)
        matmuls[name] = sample.bind_as_a_client(*sample.tensors)
        require_close(matmuls[name](x[:1]), x[:1].float() @ sample.dense.float(), f"from {name}")
    dense = weights.dense.T.bfloat16().contiguous()
    matmuls |= {
        "torch's int4": _torchs_int4(weights),
        "dense": lambda x: torch.nn.functional.linear(x, dense),
    }
    require_close(matmuls["torch's int4"](x[:1]), x[:1].float() @ weights.dense, "from torch's int4")
    for count in thread_counts:
        with _threads(count):
            laps = [
                _race({name: functools.partial(each, x[:m]) for name, each in matmuls.items()}) for m in ROWS
            ]
        table = {name: [1e3 * lap[name] for lap in laps] for name in matmuls}
        print_table(f"ms for {K}x{N}, threads: {count}", [(f"M={m}", 1) for m in ROWS], table)


def _torchs_int4(weights: Weights) -> Matmul:
    """Its weight is (code - 8) * scale + offset."""
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weights.codes.T.int().contiguous(), 1)
    scales = weights.scales.float()
    both = torch.stack([scales, (8 - weights.zeros.float()) * scales], 2).bfloat16()
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, GROUP_SIZE, both)


def _report_model(thread_counts: Sequence[int]) -> None:
    import transformers

    from kernels_py._checkpoints.checkpoint import open_checkpoint
    from kernels_py._hf.convert.rewrite import rewrite
    from kernels_py._hf.load.load import load_model

    inputs = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    with tempfile.TemporaryDirectory() as folder:
        rewrite(open_checkpoint(MODEL), Path(folder, "awq"), "awq", None, _DEVICE, False)
        models = {
            "4 bits": load_model(Path(folder, "awq"), device=_DEVICE, dtype=torch.bfloat16),
            "dense": transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16),
        }
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    calls = {name: functools.partial(model.generate, **inputs, **length) for name, model in models.items()}
    laps = []
    for count in thread_counts:
        with _threads(count):
            laps.append(_race(calls))
    table = {name: [NEW_TOKENS / lap[name] for lap in laps] for name in calls}
    print_table("SmolLM2-135M, tokens/s", [(f"threads: {count}", 1) for count in thread_counts], table)


def _race(calls: Mapping[str, Call]) -> dict[str, float]:
    """Median seconds. They take turns, so none finds its weights in the cache, and noise hits all alike."""
    warming = sum(map(_seconds, calls.values()))
    laps = [
        [_seconds(call) for call in calls.values()]
        for _ in range(min(_MOST_LAPS, max(3, math.ceil(_SECONDS / warming))))
    ]
    return {name: statistics.median(times) for name, *times in zip(calls, *laps, strict=True)}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
