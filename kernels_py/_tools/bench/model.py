"""A whole model of Llama-3-8B's shape in transformers, against its dense twin."""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernels_py._base.arguments import resolve_group_size
from kernels_py._tools.bench.tables import print_table
from kernels_py._tools.harness import fp8, options

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
MODES = ("eager", "graph", "compile", "adapter")
BATCHES, LONG_PROMPT, ADAPTER_RANK = (1, 16), 2048, 16
# Between the two models' logits. Both round in 16 bits through every block, and a wrong layer gives about 1.
MOST_ERROR = {torch.float16: 0.03, torch.bfloat16: 0.25}
# FP8's errors in a block's four matmuls, as if each came anew on the whole residual stream.
MOST_FP8_ERROR = fp8.MOST_ERROR * (4 * SHAPE["num_hidden_layers"]) ** 0.5


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    options.need_transformers("the model suite")
    for name in "hidden_size", "intermediate_size":
        resolve_group_size(arguments.group_size, SHAPE[name])
    return partial(_report, arguments)


def _report(arguments: argparse.Namespace, device: torch.device) -> None:
    import transformers

    from kernels_py._hf.load.load import load_model
    from kernels_py._tools.bench import checkpoint, models

    dtype = options.DTYPES[arguments.dtype]
    with tempfile.TemporaryDirectory() as folder:
        size = checkpoint.write_checkpoint(Path(folder), SHAPE, arguments.group_size, dtype, device)
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        packed = load_model(folder, device=device, dtype=dtype)
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
        dense = models.dense_twin(Path(folder), dtype, device)
        asked = arguments.activations
        with_fp8 = load_model(folder, device=device, dtype=dtype, activations=asked) if asked else None
    print(f"\nWith transformers {transformers.__version__}:")
    print(f"{size / 1e9:.2f} GB load in {seconds:.1f} s. GPU memory peaks at {peak / size:.3f} times that.")

    def compare(measure: Callable[..., tuple[float, torch.Tensor]], *settings: object) -> list[float]:
        (ours, logits), (theirs, expected) = (measure(model, *settings) for model in (packed, dense))
        if (
            not (error := float((logits.float() - expected).norm() / expected.float().norm()))
            < MOST_ERROR[dtype]
        ):
            raise RuntimeError(f"wrong result: the logits differ from the dense model's by {error:.1%}")
        return [ours, theirs, ours / theirs]

    columns = [("4-bit", 1), ("dense", 1), ("ratio", 2)]
    print_table("Milliseconds", columns, {f"prompt of {LONG_PROMPT}": compare(models.prompt, LONG_PROMPT)})
    if with_fp8 is not None:
        _report_fp8(packed, with_fp8)
    rows = {
        f"{mode}, batch {batch}": compare(models.decode, mode, batch)
        for mode in dict.fromkeys(arguments.modes)
        if mode != "adapter"
        for batch in BATCHES
    }
    if rows:
        print_table("Tokens a second", columns, rows)
    if "graph" in arguments.modes:
        print_table("Milliseconds", columns[:1], {name: [ms] for name, ms in models.chat(packed).items()})
    if "adapter" in arguments.modes:
        _report_adapter(packed)


def _report_adapter(model: Any) -> None:
    """The model keeps the adapter."""
    from kernels_py._tools.bench import models

    if importlib.util.find_spec("peft") is None:
        print("\nAn adapter was not timed, since peft is not installed.")
        return
    plain = {batch: models.decode(model, "graph", batch) for batch in BATCHES}
    adapted, rows = models.with_adapter(model, ADAPTER_RANK), {}
    for batch, (before, unadapted) in plain.items():
        after, logits = models.decode(adapted, "graph", batch)
        expected = models.forced_logits(adapted, batch, disable_compile=True).float()
        error, effect = (float((each - expected).norm() / expected.norm()) for each in (logits, unadapted))
        if not error < min(MOST_ERROR[model.dtype], effect / 2):
            raise RuntimeError(f"wrong result: the logits differ from those of peft's code by {error:.1%}")
        rows[f"rank {ADAPTER_RANK}, batch {batch}"] = [after, before, after / before, 100 * error]
    columns = [("with LoRA", 1), ("without", 1), ("ratio", 2), ("% off peft's logits", 2)]
    print_table("Tokens a second", columns, rows)


def _report_fp8(plain: Any, with_fp8: Any) -> None:
    from kernels_py._tools.bench import models

    (before, expected), (after, logits) = (models.prompt(each, LONG_PROMPT) for each in (plain, with_fp8))
    error = float((logits.float() - expected).norm() / expected.float().norm())
    if not error < MOST_FP8_ERROR:
        raise RuntimeError(f"wrong result: FP8 activations change the logits by {error:.1%}")
    times = {
        f"prompt of {LONG_PROMPT}, forward": [before, after],
        f"prompt of {LONG_PROMPT}, generate": [
            models.first_token(each, LONG_PROMPT) for each in (plain, with_fp8)
        ],
    }
    columns = [("16-bit x", 1), ("FP8 x", 1), ("speed-up", 2)]
    print_table("Milliseconds", columns, {name: [a, b, a / b] for name, (a, b) in times.items()})
    print(f"\nFP8 activations change this random model's logits by {error:.1%}.")
