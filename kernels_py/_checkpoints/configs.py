"""Writes the quantization config that other tools expect of each format."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernels_py._checkpoints.formats import FORMATS, Gptq, PackQuantized
from kernels_py._checkpoints.repacked import ByOutput
from kernels_py._checkpoints.settings import members, texts
from kernels_py._formats.registry import LAYOUTS


class Contents(NamedTuple):
    group_sizes: Mapping[str, int]  # of each packed layer, as a config states them
    left_dense: Sequence[str]  # the modules in blocks that have a matrix and are not packed
    dense_paths: Sequence[str]  # every linear layer that is not packed, by transformers' name for it
    is_symmetric: bool = False
    has_act_order: bool = False
    has_packed_head: bool = False
    kv_cache_scheme: object = None  # which gives the scales of the cache their meaning


def write_config(format_name: str, contents: Contents) -> dict[str, Any]:
    layers_of_size = collections.defaultdict(list)
    for layer, size in contents.group_sizes.items():
        layers_of_size[size].append(layer)
    usual = max(layers_of_size, key=lambda size: len(layers_of_size[size]))
    if isinstance(format_ := FORMATS[format_name], PackQuantized | ByOutput):
        return _compressed_tensors(format_.layout, contents, usual, layers_of_size)
    if isinstance(format_, Gptq):
        return _gptq(format_name, contents, usual)
    if len(layers_of_size) > 1:
        raise ValueError(f"an AWQ config has one group size, but the layers have {sorted(layers_of_size)}")
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": usual,
        "zero_point": True,
        "version": format_.layout,
        "modules_to_not_convert": _awq_exclusions(contents.left_dense, contents.group_sizes) or None,
    }


def leaving_dense(
    config: Mapping[str, Any], dense: Mapping[str, str], packed: Iterable[str], has_dense_head: bool
) -> dict[str, Any]:
    """A config of any dialect, with more layers left out. `dense` has their names by transformers' paths."""
    names = list(dense.values())
    both = sorted({*names, *dense})

    def extended(key: str, more: Iterable[str]) -> dict[str, Any]:
        return {key: list(dict.fromkeys([*texts(config, key), *more]))}

    changes: dict[str, Any] = {}
    match config["quant_method"]:
        case "awq":
            changes = extended("modules_to_not_convert", _awq_exclusions(names, packed))
        case "gptq":
            changes = {"dynamic": {**_gptq_exclusions(names), **members(config, "dynamic")}}
        case "auto-round":
            wide = {name: {"bits": 16, "data_type": "float"} for name in names}
            changes = {"extra_config": {**members(config, "extra_config"), **wide}}
        case "compressed-tensors":
            changes = extended("ignore", both)
        case "fp8":  # transformers reads the first, and vLLM the second
            listed = [*texts(config, "ignored_layers"), *texts(config, "modules_to_not_convert"), "lm_head"]
            changes = extended("modules_to_not_convert", listed + both) | extended(
                "ignored_layers", listed + both
            )
        case "modelopt":
            inner = members(config, "quantization")
            excluded = [*texts(inner or config, "exclude_modules"), *names]
            changes = extended("ignore", excluded)
            if inner:
                changes["quantization"] = {**inner, "exclude_modules": excluded}
            elif "exclude_modules" in config:
                changes["exclude_modules"] = excluded
    return {**config, **changes, **({"lm_head": False} if has_dense_head and "lm_head" in config else {})}


def _gptq_exclusions(dense: Iterable[str]) -> dict[str, dict[str, int]]:
    return {f"-:^{re.escape(name)}$": {} for name in dense}


def _awq_exclusions(dense: Iterable[str], packed: Iterable[str]) -> list[str]:
    """AutoAWQ looks for these in the names within a block, so those serve unless the blocks differ."""

    def within_block(name: str) -> str:
        return re.split(r"\.\d+\.", name, maxsplit=1)[-1]

    taken = set(map(within_block, packed))
    return sorted({name if within_block(name) in taken else within_block(name) for name in dense})


def _gptq(format_name: str, contents: Contents, usual: int) -> dict[str, Any]:
    dynamic = _gptq_exclusions(contents.left_dense)
    for name, size in contents.group_sizes.items():
        if size != usual:
            dynamic[f"+:^{re.escape(name)}$"] = {"group_size": size}
    config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": usual,
        "desc_act": contents.has_act_order,
        "sym": contents.is_symmetric,
        "lm_head": contents.has_packed_head,
        "checkpoint_format": format_name,
    }
    return config | ({"dynamic": dynamic} if dynamic else {})


def _compressed_tensors(
    layout: str, contents: Contents, usual: int, layers_of_size: Mapping[int, list[str]]
) -> dict[str, Any]:
    kind, stored_as = ("float", "float-quantized") if layout == "fp8" else ("int", "pack-quantized")

    def group(size: int) -> dict[str, Any]:
        weights = {
            "num_bits": LAYOUTS[layout].widths[0],
            "type": kind,
            "symmetric": contents.is_symmetric,
            "strategy": "channel" if size == -1 else "group",
            "group_size": None if size == -1 else size,
        }
        return {"targets": ["Linear"] if size == usual else layers_of_size[size], "weights": weights}

    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group(size) for index, size in enumerate(layers_of_size)},
        "ignore": sorted({*contents.dense_paths, *contents.left_dense}),
    } | ({"kv_cache_scheme": contents.kv_cache_scheme} if contents.kv_cache_scheme else {})
