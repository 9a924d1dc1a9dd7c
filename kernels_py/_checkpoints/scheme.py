"""Finds a checkpoint's quantization config, which may lie in several files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kernels_py._checkpoints.compressed import rules_of_targets
from kernels_py._checkpoints.dialects import DIALECTS, GPTQ_FORMAT_KEYS
from kernels_py._checkpoints.documents import read_json
from kernels_py._checkpoints.rules import Rule, Rules
from kernels_py._checkpoints.settings import (
    Settings,
    UnsupportedError,
    flag,
    members,
    respelled,
    texts,
    writers,
)

METHODS = tuple(DIALECTS)
# Older tools wrote the config into a file of its own, without the method.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    "hf_quant_config.json": "modelopt",
}
CONFIG_KEYS = ("quantization_config", "compression_config")

_OTHER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
}


class Scheme(NamedTuple):
    format: str  # a key of formats.FORMATS, for the rules that name none
    config: dict[str, Any]  # in today's spelling
    rules: Rules

    def format_of(self, rule: Rule) -> str:
        return rule.format or self.format

    def dense_by_config(self) -> Callable[[str], bool]:
        """Whether it leaves a linear layer dense, for when there are no tensors to tell."""
        ignored = rules_of_targets(dict.fromkeys(texts(self.config, "ignore"), Rule()))
        skipped = texts(self.config, "modules_to_not_convert") + texts(self.config, "ignored_layers")
        return lambda layer: (
            self.rules.find([layer]) is None
            or ignored.find([layer], classes=()) is not None
            or any(f".{part}." in f".{layer}." for part in skipped)
        )


def find_scheme(model_config: Settings, folder: Path | None) -> Scheme | None:
    """config.json's word stands, and a side file of the same method fills its gaps."""
    places = (model_config, members(model_config, "text_config"))
    config = respelled(next((place[key] for place in places for key in CONFIG_KEYS if place.get(key)), {}))
    for name, method in SIDE_FILES.items():
        if folder and (folder / name).exists():
            side = respelled(read_json(folder / name))
            side.setdefault("quant_method", side.get("method") or config.get("quant_method") or method)
            if config.get("quant_method", side["quant_method"]) == side["quant_method"]:
                config = _merged(config, side, name)
    return read_scheme(config) if config else None


def without_quantization(model_config: Settings) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in model_config.items()
        if key not in CONFIG_KEYS
    }


def _merged(config: Settings, side: Settings, side_name: str) -> dict[str, Any]:
    merged = {**config, **{key: value for key, value in side.items() if config.get(key) is None}}
    ours, theirs = (next(filter(None, map(each.get, GPTQ_FORMAT_KEYS)), None) for each in (config, side))
    if merged["quant_method"] != "gptq" or not ours or not theirs or ours == theirs:
        return merged
    # optimum writes config.json before it converts the zero points. Symmetric ones show their own convention.
    if "optimum" not in writers(config) | writers(side) and not flag(merged, "sym"):
        raise ValueError(
            f"config.json states the format {ours}, and {side_name} states {theirs}; correct the wrong one"
        )
    return merged | {key: theirs for key in GPTQ_FORMAT_KEYS if key in merged}


def read_scheme(given: Settings) -> Scheme:
    config = respelled(given)
    stated = config.get("quant_method")
    if (method := _OTHER_NAMES.get(str(stated), str(stated))) not in DIALECTS:
        raise UnsupportedError(f"quant_method {stated!r} is not supported; these are: {', '.join(METHODS)}")
    config["quant_method"] = method
    format_name, rules = DIALECTS[method](config)
    return Scheme(format_name, config, rules)
