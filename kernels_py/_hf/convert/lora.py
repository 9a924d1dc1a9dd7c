"""Reads a LoRA adapter as peft saves it, and merges it into weights. What it cannot merge, it refuses."""

import collections
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_py._checkpoints.checkpoint import ADAPTER_CONFIG_FILE, find_folder
from kernels_py._checkpoints.documents import read_json
from kernels_py._checkpoints.layer import blaming
from kernels_py._checkpoints.patterns import Pattern, Patterns
from kernels_py._checkpoints.shards import Shards

_SAFE_FILE, _PICKLE_FILE = "adapter_model.safetensors", "adapter_model.bin"
FILES = ADAPTER_CONFIG_FILE, _SAFE_FILE, _PICKLE_FILE
_HONOURED = {
    "peft_type",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "init_lora_weights",
}
# The tensors and the model show what these have chosen, or they matter only to training.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "use_dora", "fan_in_fan_out", "lora_dropout", "eva_config", "qalora_group_size"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("megatron_core", "runtime_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector(?:\.weight)?|(?:base_layer\.)?(?:weight|bias))"
)


class Change(NamedTuple):
    """To one module."""

    tensors: dict[str, Tensor]  # by the rest of their keys
    scale: float

    def replacement(self, name: str) -> Tensor | None:
        return self.tensors.get(name, self.tensors.get(f"base_layer.{name}"))

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """B [N, r] and A [r, K]."""
        for pair in ("lora_B.weight", "lora_A.weight"), ("lora_embedding_B", "lora_embedding_A"):
            if all(name in self.tensors for name in pair):
                return self.tensors[pair[0]], self.tensors[pair[1]]
        return None

    def changes_weight(self) -> bool:
        return self.factors() is not None or self.replacement("weight") is not None

    def changes_bias(self) -> bool:
        return "lora_B.bias" in self.tensors or self.replacement("bias") is not None

    def weight_from(self, base: Tensor, is_transposed: bool) -> Tensor:
        """`base` is float32, and [K, N] if it `is_transposed`."""
        if (given := self.replacement("weight")) is not None:
            base = given.to(base)
        if (factors := self.factors()) is None:
            return base
        b, a = (factor.to(base) for factor in factors)
        merged = torch.addmm(base.T if is_transposed else base, b, a, alpha=self.scale)
        if (magnitude := self.tensors.get("lora_magnitude_vector")) is not None:  # DoRA's
            merged *= (magnitude.to(base).flatten() / merged.norm(dim=1))[:, None]
        return merged.T if is_transposed else merged

    def bias_from(self, base: Tensor) -> Tensor:
        if (given := self.replacement("bias")) is not None:
            base = given.to(base)
        return (
            base + self.scale * self.tensors["lora_B.bias"].to(base)
            if "lora_B.bias" in self.tensors
            else base
        )


class Adapter(NamedTuple):
    folder: Path
    changes: dict[str, Change]  # by the path of each module in the model that it was trained on


def open_adapter(name_or_folder: str) -> Adapter:
    folder = find_folder(name_or_folder, None, list(FILES))
    if not (folder / ADAPTER_CONFIG_FILE).exists():
        raise FileNotFoundError(f"{name_or_folder} has no {ADAPTER_CONFIG_FILE}")
    config = read_json(folder / ADAPTER_CONFIG_FILE)
    with blaming(f"cannot merge the adapter in {name_or_folder}"):
        _expect_plain_lora(config)
        modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for key, tensor in _read_tensors(folder).items():
            if not (match := _KEY.fullmatch(key)) or not tensor.is_floating_point():
                raise ValueError(f"it has a tensor {key}, which is not part of LoRA")
            modules[match[1]][match[2].replace("vector.weight", "vector")] = tensor
        if not modules:
            raise ValueError("it has no tensors")
        ranks, alphas = (
            _ByModule(config, "r", "rank_pattern"),
            _ByModule(config, "lora_alpha", "alpha_pattern"),
        )
        changes = {}
        for path, tensors in modules.items():
            rank = ranks.find(path)
            _expect_whole(path, Change(tensors, 0), rank, config)
            changes[path] = Change(
                tensors, alphas.find(path) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            )
    return Adapter(folder, changes)


def _expect_plain_lora(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {config.get('peft_type')!r}, not 'LORA'")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ValueError(f"its init_lora_weights, {start!r}, changes the base model's weights")
    for key in sorted(config.keys() - _HONOURED - _WITHOUT_EFFECT):
        if config[key]:
            raise ValueError(f"its setting {key} is not supported")


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    if (folder / _SAFE_FILE).exists() or not (folder / _PICKLE_FILE).exists():
        shards = Shards([folder / _SAFE_FILE])
        return {key: shards.read(key) for key in shards.entries}
    tensors: dict[str, Tensor] = torch.load(folder / _PICKLE_FILE, map_location="cpu", weights_only=True)
    return tensors


class _ByModule:
    """A number, which the first pattern that matches the end of a module's path overrules."""

    def __init__(self, config: Mapping[str, Any], key: str, patterns_key: str) -> None:
        given, patterns = config.get(patterns_key) or {}, Patterns("its config")
        if not isinstance(given, dict):
            raise ValueError(f"expected a JSON object for {patterns_key}, got {given!r}")
        for number in config.get(key), *given.values():
            if not isinstance(number, int | float) or (key == "r" and number <= 0):
                raise ValueError(f"expected a {'positive ' * (key == 'r')}number for {key}, got {number!r}")
        self._usual: float = config[key]
        self._others: list[tuple[Pattern, float]] = [
            (patterns.compile(rf"(.*\.)?({text})$"), number) for text, number in given.items()
        ]

    def find(self, path: str) -> float:
        return next((number for matches, number in self._others if matches(path)), self._usual)


def _expect_whole(path: str, change: Change, rank: float, config: Mapping[str, Any]) -> None:
    names = {name for name in change.tensors if name.startswith("lora_")}
    if not names:
        return
    wanted = {"lora_A.weight", "lora_B.weight"}
    if "lora_embedding_A" in names:
        wanted = {"lora_embedding_A", "lora_embedding_B"}
        if config.get("use_dora"):
            raise ValueError(f"DoRA on an embedding, {path}, is not supported")
    wanted |= {"lora_B.bias"} if config.get("lora_bias") else set()
    wanted |= {"lora_magnitude_vector"} if config.get("use_dora") else set()
    for name in sorted(wanted ^ names):
        raise ValueError(f"it {'lacks' if name in wanted else 'has'} {path}.{name}, against its config")
    factors = change.factors()
    assert factors is not None
    b, a = factors
    if a.dim() != 2 or b.dim() != 2 or not len(a) == b.shape[1] == rank:
        raise ValueError(
            f"{path} has the factors {list(b.shape)} and {list(a.shape)}, but its config's rank is {rank}"
        )
    for name in sorted(wanted & {"lora_B.bias", "lora_magnitude_vector"}):
        if change.tensors[name].numel() != len(b):
            raise ValueError(f"{path}.{name} has {change.tensors[name].numel()} elements, not {len(b)}")
