"""A loaded model's save_pretrained. transformers' own deletes the old shards before it writes the new."""

import os
from pathlib import Path
from typing import Any

from kernels_py._checkpoints.checkpoint import ADAPTER_CONFIG_FILE
from kernels_py._checkpoints.replacing import replacing

HAS_MERGED = "_has_merged_an_adapter"  # an attribute of the model


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    quantizer, saves_adapter = (
        getattr(model, "hf_quantizer", None),
        getattr(model, "_hf_peft_config_loaded", False),
    )
    has_merged = getattr(model, HAS_MERGED, False) or (quantizer and quantizer.has_merged_layers(model))
    if has_merged and not saves_adapter and Path(save_directory, ADAPTER_CONFIG_FILE).exists():
        raise FileExistsError(
            f"{save_directory} holds an adapter, which loading would apply to the merged model once more"
        )
    if quantizer:
        quantizer.given_state = state_dict  # transformers asks the quantizer, and drops its argument
    try:
        with replacing(Path(save_directory)) as staged:
            type(model).save_pretrained(model, staged, is_main_process, state_dict, *args, **kwargs)
    finally:
        if quantizer:
            quantizer.given_state = None
