"""The values of a quantization config, in any of the spellings that tools have written."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

Settings = Mapping[str, Any]
Value = TypeVar("Value")

_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_NAMES = (
    *("quant_method", "version", "format", "checkpoint_format", "packing_format", "pack_method"),
    *("backend", "type", "data_type", "strategy", "actorder"),
)


class UnsupportedError(ValueError):
    """A valid config that these kernels cannot run."""


def respelled(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise ValueError(f"expected a JSON object in the quantization config, got {config!r}")
    lowered = {str(key).lower(): value for key, value in config.items()}
    older = {new: lowered.pop(old) for old, new in _OLDER_KEYS.items() if old in lowered}
    return {
        key: value.lower() if key in _NAMES and isinstance(value, str) else value
        for key, value in (older | lowered).items()
    }


def one_of(what: str, name: object, known: Mapping[str, Value]) -> Value:
    if str(name) not in known:
        raise UnsupportedError(f"{what} {name!r} is not supported; these are: {', '.join(known)}")
    return known[str(name)]


def integer(config: Settings, key: str) -> int:
    value = config.get(key)
    if not re.fullmatch(r"-?\d{1,9}(\.0)?", str(value)):
        raise ValueError(f"expected a whole number for {key} in the quantization config, got {value!r}")
    return int(float(str(value)))


def flag(config: Settings, key: str, default: bool = False) -> bool:
    """To Python, the text "false" would be true."""
    value = config.get(key)
    if (text := str(default if value is None else value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError(f"expected true or false for {key} in the quantization config, got {value!r}")
    return text in ("true", "1")


def members(config: Settings, key: str) -> Settings:
    found = config.get(key) or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"expected a JSON object for {key} in the quantization config, got {found!r}")
    return found


def texts(config: Settings, key: str) -> list[str]:
    """A list, or its only member."""
    found = config.get(key) or []
    return [str(each) for each in (found if isinstance(found, list | tuple) else [found])]


def group_size(config: Settings) -> int:
    size = integer(config, "group_size")
    if size <= 0 and size != -1:
        raise ValueError(f"expected -1 or a positive group_size in the quantization config, got {size}")
    return size


def writers(config: Settings) -> set[str]:
    """The tools that a config says it comes from."""
    meta = config.get("meta")
    named = texts(meta, "quantizer") if isinstance(meta, Mapping) else []
    named += ["auto-round"] if config.get("autoround_version") else texts(config, "provider")
    return {name.partition(":")[0].lower() for name in named}
