"""Writes a checkpoint of random weights."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from kernels_py._checkpoints.repacked import FORMATS
from kernels_py._checkpoints.scheme import read_scheme
from kernels_py._formats import numbers
from kernels_py._formats.convert import pack
from kernels_py._formats.layout import Tensors
from kernels_py._formats.registry import TILED_LAYOUTS

_DIFFERENT_LAYERS = 7  # of one shape. Timings need no more, and an MoE has thousands.


def _compressed(stored_as: str, kind: str, bits: int, strategy: str, size: int | None) -> dict[str, Any]:
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": size, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


CONFIGS = {
    "awq": lambda size: {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True},
    "int8": lambda size: _compressed("pack-quantized", "int", 8, "group", size),
    "fp8": lambda _: _compressed("float-quantized", "float", 8, "channel", None),
    "mxfp4": lambda _: _compressed("mxfp4-pack-quantized", "float", 4, "group", 32),
    "nvfp4": lambda _: _compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", 16),
}


def write_checkpoint(
    folder: Path,
    shape: Mapping[str, Any],
    group_size: int,
    dtype: torch.dtype,
    device: torch.device,
    number: str = "awq",
) -> int:
    """Of a Llama, unless `shape` has a model_type. Returns its size in bytes."""
    settings = {"model_type": "llama", **shape, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config, quantization = transformers.AutoConfig.for_model(**settings), CONFIGS[number](group_size)
    empty, tensors = empty_model(config, dtype), dict[str, torch.Tensor]()
    config.architectures, config.dtype = [type(empty).__name__], dtype

    @functools.cache
    def layer(n: int, k: int, _turn: int) -> Tensors:
        size = k if group_size == -1 or number == "fp8" else group_size
        if number == "awq":
            made = _random_awq_layer(k, n, size, device)
        else:
            values = _rounded(number, torch.randn(k, n, device=device) / k**0.5, size, dtype)
            made = FORMATS[read_scheme(quantization).format].pack(values)
        return {name: t.contiguous().cpu() for name, t in made.items() if name != "weight_zero_point"}

    for index, (key, weight) in enumerate(_with_experts_apart(empty.state_dict())):
        if key.endswith("_proj.weight"):
            own = layer(*weight.shape, index % _DIFFERENT_LAYERS)
            tensors |= {key.removesuffix("weight") + name: t.clone() for name, t in own.items()}
        else:
            values = torch.randn(weight.shape, device=device, dtype=dtype)
            tensors[key] = (values / 8 + 1 if "norm" in key else values).cpu()
    (folder / "config.json").write_text(
        json.dumps(config.to_diff_dict() | {"quantization_config": quantization})
    )
    save_file(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


def _random_awq_layer(k: int, n: int, group_size: int, device: torch.device) -> Tensors:
    codes, zeros = (
        torch.randint(*span, (rows, n), device=device, dtype=torch.uint8)
        for span, rows in (((0, 16), k), ((7, 9), k // group_size))
    )
    scales = ((torch.rand(zeros.shape, device=device) + 0.5) / (5 * k**0.5)).half()  # codes deviate by 5
    return pack(codes, scales, zeros)._asdict()


def _rounded(number: str, weight: torch.Tensor, group_size: int, dtype: torch.dtype) -> numbers.Unpacked:
    if number == "int8":
        return numbers.round_to_integers(weight, 8, group_size, dtype, is_symmetric=True)
    return TILED_LAYOUTS[number].quantize(weight, group_size)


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


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
