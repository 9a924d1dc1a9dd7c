"""A Llama of random 4-bit weights, its dense twin, and the timing of whole models."""

import contextlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernels_py._formats.convert import pack
from kernels_py._hf.decode.cache import cache_argument
from kernels_py._hf.decode.graphs import cuda_graphs
from kernels_py._ops.matmul import awq_dequantize
from kernels_py._tools.harness import timing

PROMPT, FEW_TOKENS, MANY_TOKENS = 128, 16, 144


def write_checkpoint(
    folder: Path, shape: Mapping[str, Any], group_size: int, dtype: torch.dtype, device: torch.device
) -> int:
    """In the AWQ GEMM layout. Returns its size in bytes."""
    config = transformers.LlamaConfig(**shape, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    tensors = {}
    for key, weight in _empty_model(config, dtype).state_dict().items():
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
    quantization = {"quant_method": "awq", "bits": 4, "group_size": group_size}
    (folder / "config.json").write_text(
        json.dumps(config.to_diff_dict() | {"quantization_config": quantization})
    )
    save_file(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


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


def decode(model: Any, mode: str, batch: int) -> tuple[float, torch.Tensor]:
    """Tokens a second from `generate`, and the logits of a step."""
    tokens, cache = some_tokens(model, batch, PROMPT), None
    options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
    if mode != "eager":
        cache = transformers.StaticCache(model.config, PROMPT + MANY_TOKENS)
        options[cache_argument(model)] = cache
    if mode == "compile":
        torch.compiler.reset()
        options["compile_config"] = transformers.CompileConfig(fullgraph=True, dynamic=False)

    def generate(count: int, **more: Any) -> Any:
        if cache is not None:
            cache.reset()
        return model.generate(tokens, max_new_tokens=count, **options, **more)

    # cuDNN's attention makes a plan for each new length, which would be most of an eager dense step.
    not_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with {"eager": not_cudnn, "graph": cuda_graphs(model)}.get(mode, contextlib.nullcontext()):
        # With one token to choose from, both models take the same path.
        only_one = {
            "prefix_allowed_tokens_fn": lambda *_: [1],
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        logits = generate(FEW_TOKENS, **only_one).logits[-1]
        # The difference leaves out the prompt and the capture.
        few, many = (timing.wall_us(partial(generate, count)) for count in (FEW_TOKENS, MANY_TOKENS))
    return batch * (MANY_TOKENS - FEW_TOKENS) * 1e6 / (many - few), logits


@torch.no_grad()
def prompt(model: Any, length: int) -> tuple[float, torch.Tensor]:
    """Milliseconds to the first token's logits, and those."""
    tokens = some_tokens(model, 1, length)

    def run() -> Any:
        return model(tokens, use_cache=True, logits_to_keep=1).logits

    logits = run()
    return timing.wall_us(run, 9) / 1e3, logits
