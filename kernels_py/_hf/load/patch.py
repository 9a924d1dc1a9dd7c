"""Makes transformers' own from_pretrained find this package's quantizer."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.hub import cached_file

from kernels_py._checkpoints.checkpoint import names_of_codes
from kernels_py._checkpoints.documents import expect_within_limits, too_deep
from kernels_py._checkpoints.formats import CODE_NAMES
from kernels_py._checkpoints.scheme import METHODS, SIDE_FILES, find_scheme
from kernels_py._checkpoints.shards import Shards, find_files
from kernels_py._hf.decode import attention
from kernels_py._hf.load.adapters import expect_whole_adapter
from kernels_py._hf.load.quantizer import PackedConfig, PackedQuantizer, asked_for, displaced

_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "proxies",
    "token",
    "revision",
    "local_files_only",
    "subfolder",
)


def patch_transformers() -> None:
    """Makes from_pretrained load the checkpoints that load_model does.

    Variants that these kernels cannot run still go to transformers' own quantizers.
    """
    register_methods()
    for (owner, name), wrapper in WRAPPERS.items():
        _wrap(owner, name, wrapper)


def register_methods() -> None:
    for method in *METHODS, *map(str.upper, METHODS):
        displaced.setdefault(method, AUTO_QUANTIZATION_CONFIG_MAPPING.get(method))
        AUTO_QUANTIZATION_CONFIG_MAPPING[method] = PackedConfig


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the class method, bound, and then its arguments."""
    original = vars(owner)[name].__func__
    if getattr(original, "wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(cls: type, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(original, cls), *args, **kwargs)

    vars(wrapped)["wrapper"] = wrapper
    setattr(owner, name, classmethod(wrapped))


def _get_config_dict(original: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """Adds what the files beside config.json say of its quantization."""
    name, options = (
        pretrained_model_name_or_path,
        {key: kwargs[key] for key in _DOWNLOAD_OPTIONS if key in kwargs},
    )
    try:
        config, unused = original(name, **kwargs)
    except RecursionError:
        raise too_deep(f"the config of {name}") from None
    if not config or kwargs.get("gguf_file"):
        return config, unused
    scheme = None
    # A config that is not ours is transformers' business. If the weights are packed, they are refused later.
    with contextlib.suppress(ValueError):
        folder = _folder_of_side_files(name, options)
        if folder is None or config.get("quantization_config") or not _is_dense(folder):
            scheme = find_scheme(config, folder)
    if scheme:
        expect_within_limits(config, f"the config of {name}")
        config["quantization_config"] = scheme.config
    return config, unused


def _is_dense(folder: Path) -> bool:
    """A side file may be left from an earlier checkpoint. The hub's weights may not have come yet."""
    try:
        return not names_of_codes(Shards(find_files(folder)))
    except FileNotFoundError:
        return False


def _folder_of_side_files(name: Any, options: dict[str, Any]) -> Path | None:
    if os.path.isfile(name):
        return Path(name).parent
    lenient = dict.fromkeys(
        ["_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"], False
    )
    files = [cached_file(name, side_file, **options, **lenient) for side_file in SIDE_FILES]
    return next((Path(file).parent for file in files if file), None)


def _from_pretrained(original: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
    """Raises where transformers would only log that it left out weights."""
    named_attention = _attention_named_in(kwargs)
    previous = asked_for.set(getattr(kwargs.get("quantization_config"), "quant_method", None))
    try:
        model, report = original(*args, output_loading_info=True, **kwargs)
    finally:
        asked_for.reset(previous)
    attention.yield_to(model, named_attention)
    quantizer, unexpected = getattr(model, "hf_quantizer", None), report["unexpected_keys"]
    if quantizer is None and (packed := [key for key in unexpected if key.rpartition(".")[2] in CODE_NAMES]):
        raise ValueError(
            f"{model.name_or_path} holds packed tensors, such as {min(packed)}, but transformers found no "
            "quantization config that it can use. kernels_py.load_model reads the checkpoint, or says why not"
        )
    if isinstance(quantizer, PackedQuantizer) and getattr(model, "_hf_peft_config_loaded", False):
        expect_whole_adapter(report["missing_keys"], unexpected, model.name_or_path)
    return (model, report) if output_loading_info else model


def _attention_named_in(kwargs: dict[str, Any]) -> Any:
    """The Auto classes move it into the config. In load_model's config, it is only transformers' default."""
    config = kwargs.get("config")
    is_ours = isinstance(getattr(config, "quantization_config", None), PackedConfig)
    return kwargs.get(
        "attn_implementation", None if is_ours else getattr(config, "_attn_implementation", None)
    )


# `awq-kernels run` puts these in place by itself, before this module is imported.
WRAPPERS: dict[tuple[type, str], Callable[..., Any]] = {
    (PreTrainedConfig, "get_config_dict"): _get_config_dict,
    (PreTrainedModel, "from_pretrained"): _from_pretrained,
}
