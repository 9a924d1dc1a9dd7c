"""Finds a checkpoint on disk or on the hub, and reads its config and headers."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernels_py._base.arguments import FLOAT_DTYPES, FLOAT_DTYPES_AND_FP32
from kernels_py._checkpoints.documents import read_model_config
from kernels_py._checkpoints.formats import FORMATS, holds_codes
from kernels_py._checkpoints.scheme import SIDE_FILES, Scheme, find_scheme, read_scheme
from kernels_py._checkpoints.shards import WEIGHT_COPIES, Entry, Shards, find_files

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*"]
ADAPTER_CONFIG_FILE = "adapter_config.json"


class Checkpoint(NamedTuple):
    folder: Path
    config: dict[str, Any]
    scheme: Scheme | None  # None if it is dense
    shards: Shards

    def modules(self) -> dict[str, dict[str, Entry]]:
        """The entries by their keys' module, then by the rest."""
        modules: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
        for key, entry in self.shards.entries.items():
            module, _, name = key.rpartition(".")
            modules[module][name] = entry
        return modules

    def natural_dtype(self) -> torch.dtype:
        """That of most dense weights, in 16 bits beside packed ones. Configs often state another."""
        sizes = dict.fromkeys(FLOAT_DTYPES if self.scheme else FLOAT_DTYPES_AND_FP32, 0)
        for key, entry in self.shards.entries.items():
            if key.endswith(".weight") and entry.dtype in sizes:
                sizes[entry.dtype] += entry.nbytes
        return max(sizes, key=sizes.__getitem__)


def open_checkpoint(
    name_or_folder: str | os.PathLike[str], revision: str | None = None, *, is_whole: bool = False
) -> Checkpoint:
    """From the hub it fetches what a model needs or, with `is_whole`, all but other copies of the weights."""
    name = os.fspath(name_or_folder)
    is_local, folder = Path(name).expanduser().is_dir(), find_folder(name_or_folder, revision, _SMALL_FILES)
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{name} has no config.json")
    config = read_model_config(folder / "config.json")
    scheme = find_scheme(config, folder)  # before the weights are fetched
    if not is_local:
        folder = _download(name, revision, [*_SMALL_FILES, "*.safetensors", "adapter_model.bin"])
        if is_whole:
            folder = _download(name, revision, ["*"], WEIGHT_COPIES)
    shards = Shards(find_files(folder))
    if scheme is None and (found := names_of_codes(shards)):
        if found != {FORMATS["exl2"].codes}:
            raise ValueError(f"{name} holds packed tensors ({min(found)}), but no quantization config")
        scheme = read_scheme({"quant_method": "exl2"})  # older ones do not say so
    return Checkpoint(folder, config, scheme, shards)


def find_folder(name_or_folder: str | os.PathLike[str], revision: str | None, patterns: list[str]) -> Path:
    """From the hub it fetches the files that match."""
    name = os.fspath(name_or_folder)
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if isinstance(name_or_folder, os.PathLike) or name.startswith(("/", ".", "~")) or folder.exists():
        raise FileNotFoundError(f"{name} is not a folder")
    return _download(name, revision, patterns)


def names_of_codes(shards: Shards) -> set[str]:
    """Empty if the checkpoint is dense."""
    return {key.rpartition(".")[2] for key, entry in shards.entries.items() if holds_codes(key, entry.dtype)}


def folder_of_configs(name: str) -> Path:
    """For a folder, a config.json or a hub name. Nothing else is fetched."""
    path = Path(name).expanduser()
    if not path.exists():
        return _download(name, None, ["config.json", *SIDE_FILES])
    return path if path.is_dir() else path.parent


def _download(
    name: str, revision: str | None, patterns: list[str], ignored: Sequence[str] = ("*/*", "consolidated*")
) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=list(ignored))
    )
