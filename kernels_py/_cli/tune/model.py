"""Reads a Hugging Face model's products from its configuration alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernels_py._cli.options import need_transformers
from kernels_py._cli.tune.dense import DenseShape
from kernels_py._cli.tune.workloads import Shape
from kernels_py._models.siblings import SIBLINGS

AWQ_LAYOUTS = ("gemm", "gemv", "gemv_fast")


class Model(NamedTuple):
    shapes: tuple[Shape, ...] = ()
    dense: tuple[DenseShape, ...] = ()
    layout: str | None = "gemm"  # None if it is quantized in a way that no layout holds
    group_size: int = 128
    dtype: str = "float16"


def read(name: str) -> Model:
    need_transformers("--model")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise ValueError(f"--model: {name} does not exist")
    import transformers
    from huggingface_hub.errors import StrictDataclassError

    try:
        config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except StrictDataclassError as error:
        raise ValueError(f"the configuration of {name} is not valid: {error}") from error
    quantization = getattr(config, "quantization_config", None) or {}
    text_config = config.get_text_config()
    if type(text_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"--model: {config.model_type} is not a causal language model; give --shapes")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text_config, trust_remote_code=False)

    def stays_dense(name: str) -> bool:
        if model.get_submodule(name) is model.get_output_embeddings():
            return not quantization.get("lm_head")
        return any(f".{part}." in f".{name}." for part in quantization.get("modules_to_not_convert") or ())

    linears = dict(_linear_layers(model))
    packed = {name: Shape(k, n) for name, (k, n, _) in linears.items() if not stays_dense(name)}
    return Model(
        tuple(dict.fromkeys([*packed.values(), *_fused(packed), *_experts(model, text_config)])),
        tuple(dict.fromkeys(shape for name, shape in linears.items() if name not in packed)),
        _layout(quantization),
        int(quantization.get("group_size") or Model().group_size),
        "bfloat16" if config.dtype == torch.bfloat16 else "float16",
    )


def _linear_layers(model: torch.nn.Module) -> Iterator[tuple[str, DenseShape]]:
    from transformers.pytorch_utils import Conv1D

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            yield name, DenseShape(layer.in_features, layer.out_features, layer.bias is not None)
        elif isinstance(layer, Conv1D):
            yield name, DenseShape(layer.nx, layer.nf, True)


def _fused(layers: Mapping[str, Shape]) -> Iterator[Shape]:
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in layers):
        for children in SIBLINGS:
            names = [f"{parent}.{child}" for child in children]
            if all(name in layers for name in names):
                yield Shape(layers[names[0]].k, sum(layers[name].n for name in names))


def _experts(model: torch.nn.Module, config: Any) -> Iterator[Shape]:
    """Each expert as layers of its own, then all of them in the grouped product."""
    for name, stack in model.named_parameters():
        if name.endswith(".down_proj") and stack.dim() == 3:
            hidden = config.hidden_size
            inner = stack[0].numel() // hidden  # models differ in which axis comes first
            yield from (Shape(hidden, inner), Shape(inner, hidden))
            if isinstance(top := getattr(config, "num_experts_per_tok", None), int):
                yield from (Shape(hidden, 2 * inner, len(stack), top), Shape(inner, hidden, len(stack), top))


def _layout(quantization: Mapping[str, Any]) -> str | None:
    method = quantization.get("quant_method")
    if not quantization:
        return Model().layout
    if method == "exl2":
        return "exl2"
    if quantization.get("bits", 4) != 4:
        return None
    if method == "gptq":
        return "gptq_act_order" if quantization.get("desc_act") else "gptq"
    version = str(quantization.get("version") or quantization.get("format") or "gemm").lower()
    return version if method == "awq" and version in AWQ_LAYOUTS else None
