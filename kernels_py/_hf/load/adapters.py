"""An adapter that lies in a model's folder is part of the model, as it is to transformers."""

import importlib.util
from pathlib import Path
from typing import Any

from kernels_py._checkpoints.checkpoint import ADAPTER_CONFIG_FILE


def has_adapter(folder: Path) -> bool:
    """Raises if it has one that cannot be applied."""
    if not (folder / ADAPTER_CONFIG_FILE).exists():
        for file in folder.glob("adapter_model.*"):
            raise ValueError(
                f"{file} is an adapter's, but there is no {ADAPTER_CONFIG_FILE} to say how it applies"
            )
        return False
    if importlib.util.find_spec("peft") is None:
        raise ImportError(f"{folder} holds an adapter, which needs peft: pip install peft")
    return True


def apply_adapter(model: Any, folder: Path) -> None:
    report = model.load_adapter(str(folder))
    expect_whole_adapter(report.missing_keys, report.unexpected_keys, folder)


def expect_whole_adapter(missing: Any, unexpected: Any, source: object) -> None:
    """transformers would only log these."""
    if unexpected:
        raise ValueError(f"the adapter in {source} has {min(unexpected)}, for which the model has no place")
    if missing:
        raise ValueError(f"the adapter in {source} lacks {min(missing)}, which its config calls for")
