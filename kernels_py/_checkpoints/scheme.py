"""Reads a quantization config, in any of the spellings that tools have written."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernels_py._checkpoints.shards import read_json

METHODS = ("awq", "gptq", "compressed-tensors", "exl2")
AWQ_FORMATS = {"gemm": "awq", "gemv": "awq_gemv", "gemv_fast": "awq_gemv_fast"}
# Older tools wrote the config into a file of its own, without the method.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
CONFIG_KEYS = ("quantization_config", "compression_config")

_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_NAMES = ("quant_method", "version", "format", "checkpoint_format", "backend", "type", "strategy", "actorder")


class UnsupportedError(ValueError):
    """A valid config that these kernels cannot run."""


class Rule(NamedTuple):
    group_size: int = -1
    stores_zeros: bool = True
    needs_order: bool = False  # the file must say which group each row is in


class Scheme(NamedTuple):
    format: str  # a key of formats.FORMATS
    config: dict[str, Any]  # in today's spelling
    rules: list[tuple[re.Pattern[str], Rule | None]]  # the first that matches a layer's name; None if dense

    def rule_for(self, layer: str) -> Rule | None:
        return next((rule for pattern, rule in self.rules if pattern.match(layer)), None)

    def leaves_dense(self, layer: str) -> bool:
        """By the config's word, for when there are no tensors to tell."""
        return (
            self.rule_for(layer) is None
            or any(f".{part}." in f".{layer}." for part in self.config.get("modules_to_not_convert") or ())
            or any(
                _target_pattern(target).match(layer)
                for target in map(str, self.config.get("ignore") or ())
                if not _is_class(target)
            )
        )


_EVERY_LAYER = re.compile("")


def find_scheme(model_config: Mapping[str, Any], folder: Path) -> Scheme | None:
    """config.json's word stands, and a side file of the same method fills its gaps."""
    places = (model_config, model_config.get("text_config") or {})
    config = _respelled(next((place[key] for place in places for key in CONFIG_KEYS if place.get(key)), {}))
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = _respelled(read_json(folder / name))
            side.setdefault("quant_method", side.get("method") or config.get("quant_method") or method)
            if config.get("quant_method", side["quant_method"]) == side["quant_method"]:
                config = side | config
    return read_scheme(config) if config else None


def read_scheme(given: Mapping[str, Any]) -> Scheme:
    config = _respelled(given)
    method = config.get("quant_method")
    if method == "compressed_tensors":
        method = config["quant_method"] = "compressed-tensors"
    if method not in METHODS:
        raise UnsupportedError(f"quant_method {method!r} is not supported; these are: {', '.join(METHODS)}")
    if method == "exl2":
        return Scheme("exl2", config, [(_EVERY_LAYER, Rule())])
    return {"awq": _read_awq, "gptq": _read_gptq}.get(method, _read_compressed_tensors)(config)


def _respelled(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise ValueError(f"expected a JSON object in the quantization config, got {config!r}")
    lowered = {str(key).lower(): value for key, value in config.items()}
    older = {new: lowered.pop(old) for old, new in _OLDER_KEYS.items() if old in lowered}
    return {
        key: value.lower() if key in _NAMES and isinstance(value, str) else value
        for key, value in (older | lowered).items()
    }


def _integer(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    if not re.fullmatch(r"-?\d+(\.0)?", str(value)):
        raise ValueError(f"expected a whole number for {key} in the quantization config, got {value!r}")
    return int(float(str(value)))


def _expect_four_bits(config: Mapping[str, Any], key: str, where: str = "") -> None:
    if (bits := _integer(config, key)) != 4:
        raise UnsupportedError(
            f"{bits}-bit weights{where} are not supported; only EXL2 may have other than 4"
        )


def _group_size(config: Mapping[str, Any]) -> int:
    size = _integer(config, "group_size")
    if size <= 0 and size != -1:
        raise ValueError(f"expected -1 or a positive group_size in the quantization config, got {size}")
    return size


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"the quantization config has the invalid pattern {text!r}: {error}") from error


def _read_awq(config: dict[str, Any]) -> Scheme:
    _expect_four_bits(config, "bits")
    default = "gemv" if config.get("backend") == "llm-awq" else "gemm"
    version = config.get("version") or config.get("format") or config.get("checkpoint_format") or default
    if str(version) not in AWQ_FORMATS:
        raise UnsupportedError(
            f"AWQ version {version!r} is not supported; these are: {', '.join(AWQ_FORMATS)}"
        )
    return Scheme(AWQ_FORMATS[version], config, [(_EVERY_LAYER, Rule(_group_size(config)))])


def _read_gptq(config: dict[str, Any]) -> Scheme:
    stated = {str(config[key]) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(stated) > 1:  # the two differ only in the meaning of their zero points
        raise ValueError(f"the quantization config states two formats: {' and '.join(sorted(stated))}")
    name = "marlin" if config.get("is_marlin_format") else stated.pop() if stated else "gptq"
    if name not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"GPTQ format {name!r} is not supported; these are: gptq, gptq_v2")
    if config.get("rotation") or config.get("adapter"):
        raise UnsupportedError("GPTQ with a rotation or a built-in adapter is not supported")

    def rule(settings: Mapping[str, Any], where: str = "") -> Rule:
        _expect_four_bits(settings, "bits", where)
        size = _group_size(settings)
        return Rule(size, needs_order=settings.get("desc_act") is True and size != -1)

    rules: list[tuple[re.Pattern[str], Rule | None]] = []
    for text, changes in _members(config, "dynamic").items():
        changed = (
            None if text.startswith("-:") else rule(config | _respelled(changes), f", set for {text!r},")
        )
        rules.append((_pattern(re.sub(r"^[+-]:", "", text)), changed))
    return Scheme(name, config, [*rules, (_EVERY_LAYER, rule(config))])


def _members(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    members = config.get(key) or {}
    if not isinstance(members, Mapping):
        raise ValueError(f"expected a JSON object for {key} in the quantization config, got {members!r}")
    return members


def _read_compressed_tensors(config: dict[str, Any]) -> Scheme:
    for key in "transform_config", "kv_cache_scheme":
        if config.get(key):
            raise UnsupportedError(f"compressed-tensors with a {key} is not supported")
    if _members(config, "sparsity_config").get("format", "dense") != "dense":
        raise UnsupportedError("compressed-tensors with sparse weights is not supported")
    targets: list[tuple[str, Rule | None]] = []
    for name, given in _members(config, "config_groups").items():
        group = _respelled(given)
        rule = _read_config_group(name, group, group.get("format") or config.get("format"))
        targets += [(str(target), rule) for target in group.get("targets") or ()]
    if not targets:
        raise ValueError("the quantization config has no config_groups with targets")
    # The library's precedence: names, then patterns, then classes.
    targets.sort(key=lambda target: (_is_class(target[0]), target[0].startswith("re:")))
    return Scheme("compressed-tensors", config, [(_target_pattern(text), rule) for text, rule in targets])


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _target_pattern(target: str) -> re.Pattern[str]:
    if target.startswith("re:"):
        return _pattern(target.removeprefix("re:"))
    return _EVERY_LAYER if _is_class(target) else _pattern(re.escape(target) + "$")


def _read_config_group(name: str, group: Mapping[str, Any], stored_as: object) -> Rule:
    if stored_as != "pack-quantized":
        raise UnsupportedError(f"compressed-tensors format {stored_as!r} is not supported; pack-quantized is")
    if group.get("input_activations") or group.get("output_activations"):
        raise UnsupportedError(f"quantized activations, set in {name}, are not supported")
    weights = _respelled(group.get("weights"))
    _expect_four_bits(weights, "num_bits", f", set in {name},")
    is_grouped = weights.get("group_size") not in (None, -1)
    strategy = weights.get("strategy") or ("group" if is_grouped else "channel")
    if weights.get("type", "int") != "int" or strategy not in ("group", "channel"):
        raise UnsupportedError(f"{name} is not supported: only integer weights by group or by channel are")
    size = _group_size(weights) if strategy == "group" else -1
    return Rule(size, not weights.get("symmetric", True), weights.get("actorder") in ("group", "dynamic"))
