"""A packed model's save_pretrained. transformers' own deletes the old shards before it writes the new."""

import os
from pathlib import Path
from typing import Any

from kernels_py._checkpoints.replacing import replacing


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    model.hf_quantizer.given_state = state_dict  # transformers asks the quantizer, and drops its argument
    try:
        with replacing(Path(save_directory)) as staged:
            type(model).save_pretrained(model, staged, is_main_process, state_dict, *args, **kwargs)
    finally:
        model.hf_quantizer.given_state = None
