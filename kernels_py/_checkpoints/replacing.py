"""Saves into a folder that may hold a checkpoint. Wherever it stops, no weight is lost or misread."""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernels_py._checkpoints.documents import read_json
from kernels_py._checkpoints.output import SCRATCH_PREFIX
from kernels_py._checkpoints.scheme import CONFIG_KEYS, SIDE_FILES, find_scheme

# What follows the stem, such as "model" or "model.fp16", in the name of a weights file.
_ENDING = r"(-\d{5}-of-\d{5}(-[0-9a-f]{8})?)?\.safetensors"
_WITHOUT_MEANING = {
    "transformers_version",
    "dtype",
    "torch_dtype",
    "use_cache",
    "_name_or_path",
    *CONFIG_KEYS,
}


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder of the same name, whose files then replace those of `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
        staged = Path(scratch, folder.resolve().name)  # push_to_hub names the repository after it
        staged.mkdir()
        yield staged
        obsolete = _overrule_side_files(staged, folder)
        files = [file for file in staged.rglob("*") if file.is_file()]
        for file in files:
            _settle(file, folder / file.relative_to(staged))
        weights = list(staged.glob("*.safetensors"))
        index = next(staged.glob("*.safetensors.index*.json"), None)
        config, pending = folder / "config.json", folder / "config.json.new"
        others = {file: folder / file.relative_to(staged) for file in set(files) - {*weights, index}}
        # Two renames are not one. While weights and config would not belong together, nothing loads.
        if (
            is_another_model := config in others.values()
            and config.exists()
            and not _is_alike(staged, folder)
        ):
            (staged / config.name).replace(pending)
            del others[staged / config.name]
            config.replace(folder / "config.json.old")
        stale = _replace_weights(weights, index, folder) if weights else []
        for file, target in others.items():
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
        for file in obsolete:
            file.unlink()
        if is_another_model:
            pending.replace(config)
            stale.append(folder / "config.json.old")
        for file in stale:
            file.unlink()


def _is_alike(staged: Path, folder: Path) -> bool:
    """Whether the old config gives the new weights the meaning that the new one does."""
    new = read_json(staged / "config.json")
    try:
        old = read_json(folder / "config.json")
        scheme = find_scheme(old, folder)
    except ValueError:
        return False
    return (scheme and scheme.config) == new.get("quantization_config") and _agree(old, new)


def _agree(old: object, new: object) -> bool:
    """transformers adds its defaults as it saves."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(old[key], new[key]) for key in (old.keys() & new.keys()) - _WITHOUT_MEANING)
    return old == new or old is None


def _settle(file: Path, old: Path) -> None:
    """A full disk may only show once the file is flushed."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    if old.exists():
        shutil.copymode(old, file)


def _overrule_side_files(staged: Path, folder: Path) -> list[Path]:
    """Those of an earlier checkpoint would change what the new config means. Returns those that must go."""
    if not (staged / "config.json").exists():
        return []
    config, present = (
        read_json(staged / "config.json"),
        [name for name in SIDE_FILES if (folder / name).exists()],
    )
    if "quantization_config" not in config:
        return [folder / name for name in present]
    with contextlib.suppress(ValueError):
        if (scheme := find_scheme(config, folder)) and scheme.config == config["quantization_config"]:
            return []
    for name in present:
        (staged / name).write_text(json.dumps(config["quantization_config"], indent=2) + "\n")
    return []


def _replace_weights(weights: list[Path], index: Path | None, folder: Path) -> list[Path]:
    """Returns the old files. Readers take a single file before an index, and one rename switches either."""
    stem = re.sub(f"{_ENDING}$", "", weights[0].name)
    model, dot, variant = stem.partition(".")
    single, index_name = folder / f"{stem}.safetensors", f"{model}.safetensors.index{dot}{variant}.json"
    if index is None:
        weights[0].replace(single)
        (folder / index_name).unlink(missing_ok=True)
        current = {single.name}
    else:
        current = _replace_shards(weights, index, single)
    ours = (file for file in folder.iterdir() if re.fullmatch(re.escape(stem) + _ENDING, file.name))
    return [file for file in ours if file.name not in current]


def _replace_shards(shards: list[Path], index: Path, single: Path) -> set[str]:
    """Returns their names in the end. The old shards may have the same, so the new take a detour."""
    folder, content = single.parent, read_json(index)
    usual = {shard.name: shard.name for shard in shards}

    def switch_to(names: dict[str, str]) -> None:
        weight_map = {key: names[name] for key, name in content["weight_map"].items()}
        index.write_text(json.dumps(content | {"weight_map": weight_map}, indent=2) + "\n")
        _settle(index, folder / index.name)
        index.replace(folder / index.name)

    is_taken, mark = any((folder / name).exists() for name in usual), secrets.token_hex(4)
    names = {shard.name: f"{shard.stem}-{mark}.safetensors" for shard in shards} if is_taken else usual
    for shard in shards:
        shard.replace(folder / names[shard.name])
    switch_to(names)
    single.unlink(missing_ok=True)
    if is_taken:
        with contextlib.suppress(OSError):  # without hard links, the other names serve as well
            for shard in shards:
                shard.hardlink_to(folder / names[shard.name])
                shard.replace(folder / shard.name)
            switch_to(usual)
            names = usual
    return set(names.values())
