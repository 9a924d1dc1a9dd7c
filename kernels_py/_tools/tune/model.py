"""Reads a Hugging Face model's matmuls from its configuration alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kernels_py._checkpoints.formats import FORMATS
from kernels_py._formats.registry import LAYOUTS
from kernels_py._hf.survey.siblings import SIBLINGS
from kernels_py._tools.harness.options import need_transformers
from kernels_py._tools.tune.dense import DenseShape
from kernels_py._tools.tune.workloads import Shape

if TYPE_CHECKING:  # it needs safetensors, which comes with transformers
    from kernels_py._checkpoints.scheme import Scheme


class Model(NamedTuple):
    shapes: tuple[Shape, ...] = ()
    dense: tuple[DenseShape, ...] = ()
    layout: str = "gemm"
    group_size: int = 128
    dtype: str = "float16"
    unsupported: str = ""  # the reason, if it is quantized in a way that no layout holds


def read(name: str) -> Model:
    need_transformers("--model")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise ValueError(f"--model: {name} does not exist")
    import transformers
    from huggingface_hub.errors import StrictDataclassError

    from kernels_py._checkpoints.checkpoint import folder_of_configs
    from kernels_py._checkpoints.documents import read_model_config
    from kernels_py._checkpoints.scheme import find_scheme
    from kernels_py._checkpoints.settings import UnsupportedError

    folder = folder_of_configs(name)
    if (file := Path(name) if Path(name).is_file() else folder / "config.json").exists():
        read_model_config(file)  # before transformers builds anything from it
    try:
        config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except StrictDataclassError as error:
        raise ValueError(f"the configuration of {name} is not valid: {error}") from error
    try:
        scheme, plain = find_scheme(config.to_dict(), folder), Model()
    except UnsupportedError as error:  # its shapes still serve, with --layouts
        scheme, plain = None, Model(unsupported=str(error))
    text_config = config.get_text_config()
    if type(text_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"--model: {config.model_type} is not a causal language model; give --shapes")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text_config, trust_remote_code=False)

    is_left_dense = scheme and scheme.dense_by_config()

    def stays_dense(name: str) -> bool:
        if model.get_submodule(name) is model.get_output_embeddings():
            return not (scheme and scheme.config.get("lm_head"))
        return bool(is_left_dense and is_left_dense(name))

    linears = dict(_linear_layers(model))
    packed = {name: Shape(k, n) for name, (k, n, _) in linears.items() if not stays_dense(name)}
    return (_quantized_as(scheme, packed) if scheme else plain)._replace(
        shapes=tuple(
            dict.fromkeys([*_in_model_order(packed), *packed.values(), *_experts(model, text_config)])
        ),
        dense=tuple(dict.fromkeys(shape for name, shape in linears.items() if name not in packed)),
        dtype="bfloat16" if config.dtype == torch.bfloat16 else "float16",
    )


def _quantized_as(scheme: "Scheme", layers: Iterable[str]) -> Model:
    """With the layout and the group size of most layers."""
    rules = Counter(rule for layer in layers if (rule := scheme.rules.find([layer])))
    usual = max(rules, key=rules.__getitem__, default=None)
    layout = FORMATS[scheme.format_of(usual) if usual else scheme.format].layout
    if len(LAYOUTS[layout].widths) > 1 or not usual:  # EXL2's config states no group size
        return Model(layout=layout)
    has_order = usual.needs_order and LAYOUTS[layout].has_g_idx
    return Model(layout="gptq_act_order" if has_order else layout, group_size=usual.group_size)


def _linear_layers(model: torch.nn.Module) -> Iterator[tuple[str, DenseShape]]:
    from transformers.pytorch_utils import Conv1D

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            yield name, DenseShape(layer.in_features, layer.out_features, layer.bias is not None)
        elif isinstance(layer, Conv1D):
            yield name, DenseShape(layer.nx, layer.nf, True)


def _in_model_order(layers: Mapping[str, Shape]) -> Iterator[Shape]:
    """As `load_model` runs them: siblings are joined, in the place of the first."""
    left = dict(layers)
    for name, shape in layers.items():
        parent = name.rpartition(".")[0]
        for children in SIBLINGS:
            names = [f"{parent}.{child}" for child in children]
            if name in names and all(each in left for each in names):
                yield Shape(shape.k, sum(left.pop(each).n for each in names))
        if name in left:
            yield shape


def _experts(model: torch.nn.Module, config: Any) -> Iterator[Shape]:
    """Each expert as layers of its own, then all of them in the grouped GEMM."""
    for name, stack in model.named_parameters():
        if name.endswith(".down_proj") and stack.dim() == 3:
            hidden = config.hidden_size
            inner = stack[0].numel() // hidden  # models differ in which axis comes first
            yield from (Shape(hidden, inner), Shape(inner, hidden))
            if isinstance(top := getattr(config, "num_experts_per_tok", None), int):
                yield from (Shape(hidden, 2 * inner, len(stack), top), Shape(inner, hidden, len(stack), top))
