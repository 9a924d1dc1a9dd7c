"""A checkpoint's model without weights, and where the checkpoint's names lead in it."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.layer import Features
from kernels_py._checkpoints.scheme import CONFIG_KEYS

GATE, UP, DOWN = range(3)
_ROLES = {"gate_proj": GATE, "w1": GATE, "up_proj": UP, "w3": UP, "down_proj": DOWN, "w2": DOWN}
_EXPERT = re.compile(rf"(.*)\.(\d+)\.({'|'.join(_ROLES)})")
_PLAIN_SUBCLASSES = ("FalconLinear",)  # others may compute more than a matmul
_PLAIN_EXPERTS = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}


def build_skeleton(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """The dense model, on the meta device."""
    try:
        config = _read_config(checkpoint, trust_remote_code)
    except StrictDataclassError as error:
        raise ValueError(f"{checkpoint.folder / 'config.json'} is not valid: {error}") from error
    for place in config, config.get_text_config():
        for key in CONFIG_KEYS:
            vars(place).pop(key, None)
    config.name_or_path = str(checkpoint.folder)
    is_remote = trust_remote_code and "AutoModelForCausalLM" in checkpoint.config.get("auto_map", ())
    named = None if is_remote else getattr(transformers, (config.architectures or ["_"])[0], None)
    try:
        with torch.device("meta"):
            if isinstance(named, type) and getattr(named, "config_class", None) is type(config):
                return named(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except KeyError as error:  # from its tables of activations and rotary types
        raise ValueError(f"config.json names {error}, which transformers does not know") from error


def _read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    if trust_remote_code:
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
    model_type = checkpoint.config.get("model_type")
    if "auto_map" in checkpoint.config and model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{model_type} models run their checkpoint's own code, which needs trust_remote_code"
        )
    with tempfile.TemporaryDirectory() as folder:  # transformers refuses a file with a byte order mark
        Path(folder, "config.json").write_text(json.dumps(checkpoint.config))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


class Place(NamedTuple):
    """Of a layer in the model."""

    path: str  # of a linear module, or of the module that holds all the experts
    features: Features
    expert: tuple[int, int] | None = None  # its number, and its role


class Names:
    """Applies the renamings that transformers applies as it loads."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._prefix: str = model.base_model_prefix
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.state: dict[str, torch.Tensor] = model.state_dict()

    def key_of(self, stored: str) -> tuple[str, bool]:
        """The state dict's key, and whether transformers changes the tensor on its way there."""
        key, pattern = rename_source_key(stored, self.renamings, self._converters, self._prefix, self.state)
        return (
            (stored, False) if key not in self.state and stored in self.state else (key, pattern is not None)
        )

    def module_of(self, stored: str) -> str | None:
        """The path of a module that the checkpoint names, whether or not it has weights."""
        renamed = rename_source_key(f"{stored}.weight", self.renamings, [])[0].removesuffix(".weight")
        for path in renamed, stored, f"{self._prefix}.{renamed}", renamed.removeprefix(f"{self._prefix}."):
            if path in self.modules:
                return path
        return None

    def place_of(self, layer: str) -> Place | None:
        """None if the model has no such weight. Raises if it has, but a packed layer cannot stand in."""
        key, is_converted = self.key_of(f"{layer}.weight")
        if key not in self.state:
            return None
        path = key.rpartition(".")[0]
        module = self.modules[path]
        if is_converted and (match := _EXPERT.fullmatch(layer)) and _are_plain_experts(module):
            count, hidden, inner = module.get_parameter("down_proj").shape
            number, role = int(match[2]), _ROLES[match[3]]
            k, n = (inner, hidden) if role == DOWN else (hidden, inner)
            return Place(path, Features(k, n, False), (number, role)) if number < count else None
        if is_converted:
            raise ValueError(f"transformers rearranges it into {key}, which packed weights do not allow")
        if type(module) is Conv1D:
            return Place(path, Features(module.nx, module.nf, True))
        if isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", *_PLAIN_SUBCLASSES):
            return Place(path, Features(module.in_features, module.out_features, module.bias is not None))
        raise ValueError(f"it is a {type(module).__name__}, and only plain linear layers can be packed")


def _are_plain_experts(module: nn.Module) -> bool:
    return (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and all(getattr(module, name, None) is value for name, value in _PLAIN_EXPERTS.items())
        and getattr(type(module), "_apply_gate", None) is _default_apply_gate
    )
