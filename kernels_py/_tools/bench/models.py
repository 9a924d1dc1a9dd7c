"""A model's dense twin, and the timing of whole models."""

import contextlib
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.decode.cudnn import sparing_cudnn
from kernels_py._hf.decode.lending import cuda_graphs
from kernels_py._ops.matmul import awq_dequantize
from kernels_py._tools.bench.checkpoint import empty_model
from kernels_py._tools.harness import timing

PROMPT, FEW_TOKENS, NEW_TOKENS = 128, 8, 256


def dense_twin(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """transformers' own model, with nothing of this package in it."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    state = load_file(folder / "model.safetensors", str(device))
    for name in [key.removesuffix("qweight") for key in state if key.endswith("qweight")]:
        packed = (state.pop(name + part) for part in ("qweight", "scales", "qzeros"))
        state[name + "weight"] = awq_dequantize(*packed).T.to(dtype).contiguous()
    model = empty_model(config, dtype)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def with_adapter(model: Any, rank: int) -> Any:
    """A random LoRA on every linear layer of its blocks, in float32 as peft makes it."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=rank, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def some_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, model.config.vocab_size, (batch, length), generator=generator).to(model.device)


def _milliseconds(model: Any, tokens: torch.Tensor, count: int, **options: Any) -> float:
    call = partial(
        model.generate, tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options
    )
    return timing.wall_us(call, 1) / 1e3


def forced_logits(model: Any, batch: int, **options: Any) -> torch.Tensor:
    """Of a step. With one token to choose, all models take the same path."""
    options |= {"sequence_bias": [[[1], 1e9]], "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(some_tokens(model, batch, PROMPT), max_new_tokens=FEW_TOKENS, **options)
    logits: torch.Tensor = result.logits[-1]
    return logits


def decode(model: Any, mode: str, batch: int) -> tuple[float, torch.Tensor]:
    """Tokens a second from a whole call of `generate`, and the logits of a step."""
    tokens, options = some_tokens(model, batch, PROMPT), dict[str, Any](disable_compile=mode == "eager")
    if mode == "compile":
        torch.compiler.reset()
        config = transformers.CompileConfig(fullgraph=True, dynamic=False)
        options |= {"cache_implementation": "static", "compile_config": config}
    with sparing_cudnn, cuda_graphs(model) if mode == "graph" else contextlib.nullcontext():
        logits = forced_logits(model, batch, **options)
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


def first_token(model: Any, length: int) -> float:
    """Milliseconds for plain `generate` to answer a prompt with one token."""
    tokens = some_tokens(model, 1, length)
    _, *times = (_milliseconds(model, tokens, 1) for _ in range(10))
    return statistics.median(times)


@torch.no_grad()
def prompt(model: Any, length: int) -> tuple[float, torch.Tensor]:
    """Milliseconds to the first token's logits, and those."""
    tokens = some_tokens(model, 1, length)

    def run() -> Any:
        return model(tokens, use_cache=True, logits_to_keep=1).logits

    logits = run()
    return timing.wall_us(run, 9) / 1e3, logits
