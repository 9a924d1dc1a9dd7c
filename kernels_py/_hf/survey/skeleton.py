"""A checkpoint's model without weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.scheme import CONFIG_KEYS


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
