"""A model of random 4-bit weights, its dense twin, and the timing of whole models."""

import contextlib
import itertools
import json
import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from kernels_py._formats.convert import pack
from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.decode.cudnn import sparing_cudnn
from kernels_py._hf.decode.lending import cuda_graphs
from kernels_py._ops.matmul import awq_dequantize
from kernels_py._tools.harness import timing

PROMPT, FEW_TOKENS, NEW_TOKENS = 128, 8, 256


def write_checkpoint(
    folder: Path, shape: Mapping[str, Any], group_size: int, dtype: torch.dtype, device: torch.device
) -> int:
    """In the AWQ GEMM layout, of a Llama unless `shape` has a model_type. Returns its size in bytes."""
    settings = {"model_type": "llama", **shape, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(**settings)
    empty, tensors = _empty_model(config, dtype), {}
    config.architectures, config.dtype = [type(empty).__name__], dtype
    for key, weight in _with_experts_apart(empty.state_dict()):
        if not key.endswith("_proj.weight"):
            values = torch.randn(weight.shape, device=device, dtype=dtype)
            tensors[key] = (values / 8 + 1 if "norm" in key else values).cpu()
            continue
        n, k = weight.shape
        groups = 1 if group_size == -1 else k // group_size
        codes, zeros = (
            torch.randint(*span, (rows, n), device=device, dtype=torch.uint8)
            for span, rows in (((0, 16), k), ((7, 9), groups))
        )
        scales = ((torch.rand(groups, n, device=device) + 0.5) / (5 * k**0.5)).half()  # codes deviate by 5
        tensors |= {
            key.removesuffix("weight") + name: t.cpu()
            for name, t in pack(codes, scales, zeros)._asdict().items()
        }
    quantization = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True}
    (folder / "config.json").write_text(
        json.dumps(config.to_diff_dict() | {"quantization_config": quantization})
    )
    save_file(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


def _with_experts_apart(state: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """As checkpoints hold them."""
    for key, weight in state.items():
        parent, _, name = key.rpartition(".")
        if weight.dim() < 3:
            yield key, weight
            continue
        roles = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for expert, role in itertools.product(range(len(weight)), roles):
            yield f"{parent}.{expert}.{role}.weight", weight[0, : weight.shape[1] // len(roles)]


def _empty_model(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def dense_twin(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """transformers' own model, with nothing of this package in it."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    state = load_file(folder / "model.safetensors", str(device))
    for name in [key.removesuffix("qweight") for key in state if key.endswith("qweight")]:
        packed = (state.pop(name + part) for part in ("qweight", "scales", "qzeros"))
        state[name + "weight"] = awq_dequantize(*packed).T.to(dtype).contiguous()
    model = _empty_model(config, dtype)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def some_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, model.config.vocab_size, (batch, length), generator=generator).to(model.device)


def _milliseconds(model: Any, tokens: torch.Tensor, count: int, **options: Any) -> float:
    call = partial(
        model.generate, tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options
    )
    return timing.wall_us(call, 1) / 1e3


def decode(model: Any, mode: str, batch: int) -> tuple[float, torch.Tensor]:
    """Tokens a second from a whole call of `generate`, and the logits of a step."""
    tokens, options = some_tokens(model, batch, PROMPT), dict[str, Any](disable_compile=mode == "eager")
    if mode == "compile":
        torch.compiler.reset()
        config = transformers.CompileConfig(fullgraph=True, dynamic=False)
        options |= {"cache_implementation": "static", "compile_config": config}
    with sparing_cudnn, cuda_graphs(model) if mode == "graph" else contextlib.nullcontext():
        # With one token to choose, both models take the same path.
        forced = {"sequence_bias": [[[1], 1e9]], "output_logits": True, "return_dict_in_generate": True}
        logits = model.generate(tokens, max_new_tokens=FEW_TOKENS, **forced, **options).logits[-1]
        _milliseconds(model, tokens, NEW_TOKENS if mode == "compile" else FEW_TOKENS, **options)
        return batch * NEW_TOKENS * 1e3 / _milliseconds(model, tokens, NEW_TOKENS, **options), logits


def chat(model: Any) -> dict[str, float]:
    """Milliseconds for calls of plain `generate`, each the median of three."""

    def median(count: int, lengths: tuple[int, ...] = (PROMPT,) * 3, **options: Any) -> float:
        return statistics.median(
            _milliseconds(model, some_tokens(model, 1, n), count, **options) for n in lengths
        )

    def second_turn(length: int) -> float:
        first = model.generate(some_tokens(model, 1, length), max_new_tokens=20, return_dict_in_generate=True)
        tokens, name = torch.cat([first.sequences, some_tokens(model, 1, 30)], 1), cache_argument(model)
        return _milliseconds(model, tokens, 1, **{name: first[name]})

    return {
        f"{NEW_TOKENS} tokens, greedy": median(NEW_TOKENS),
        f"{NEW_TOKENS} tokens, sampled": median(
            NEW_TOKENS, do_sample=True, temperature=0.7, top_k=50, top_p=0.9
        ),
        "first token, new length": median(1, (33, 301, 509)),
        "first token, second turn": statistics.median(map(second_turn, (200, 311, 450))),
        "reply of 20 tokens": median(20, (41, 57, 90)),
    }


@torch.no_grad()
def prompt(model: Any, length: int) -> tuple[float, torch.Tensor]:
    """Milliseconds to the first token's logits, and those."""
    tokens = some_tokens(model, 1, length)

    def run() -> Any:
        return model(tokens, use_cache=True, logits_to_keep=1).logits

    logits = run()
    return timing.wall_us(run, 9) / 1e3, logits
