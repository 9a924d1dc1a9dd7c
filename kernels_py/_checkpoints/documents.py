"""A checkpoint's JSON files, within limits that keep a damaged one from hanging a load."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_JSON_DEPTH = 64  # transformers copies a config recursively
# A model is built from these counts before its checkpoint can contradict them.
MAX_COUNTS = {
    re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth"): 1024,
    re.compile(r"(moe_)?(n|num)_(\w+_)?experts"): 1 << 16,
    re.compile("num_labels"): 1 << 18,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep(path) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object")
    for _ in _objects_in(content, path):
        pass
    return content


def read_model_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    expect_within_limits(config, path)
    return config


def expect_within_limits(config: dict[str, Any], source: object) -> None:
    for settings in _objects_in(config, source):
        for key, value in settings.items():
            for pattern, limit in MAX_COUNTS.items() if isinstance(value, int) else ():
                if value > limit and pattern.fullmatch(str(key)[:64]):
                    raise ValueError(f"{source} sets {key} to {value}, beyond the limit of {limit}")


def too_deep(source: object) -> ValueError:
    return ValueError(f"{source} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def _objects_in(content: dict[str, Any], source: object) -> Iterator[dict[str, Any]]:
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        yield from (each for each in level if isinstance(each, dict))
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise too_deep(source)
