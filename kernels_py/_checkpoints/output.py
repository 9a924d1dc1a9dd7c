"""Writes a checkpoint's folder, which appears whole or not at all."""

import contextlib
import fnmatch
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kernels_py._checkpoints.scheme import SIDE_FILES
from kernels_py._checkpoints.shards import INDEX_FILE, SINGLE_FILE, WEIGHT_COPIES, Shards
from kernels_py._formats.common import ceil_div

# A shard's tensors lie in large blocks. Left among the temporaries, they would hold twice their size of heap.
_BLOCK_BYTES, _ALIGNMENT = 64 << 20, 8
SHARD_BYTES = 2 << 30  # the most that one grows to, since it is held in memory
SCRATCH_PREFIX = ".awq-kernels-partial-"
_OWN_NAME = re.compile(r"model(-\d+-of-\d+.*)?\.safetensors")  # stale, if it is none of the shards
_BOOKKEEPING = (".git", ".cache", "__pycache__", "lost+found")


def expect_free(folder: Path) -> None:
    """A new volume has a lost+found, and a run that was killed leaves its scratch folder."""
    if folder.exists() and (
        not folder.is_dir()
        or any(not each.name.startswith((SCRATCH_PREFIX, "lost+found")) for each in folder.iterdir())
    ):
        raise FileExistsError(f"{folder} exists and is not an empty folder")


def expect_outside(folder: Path, source: Path) -> None:
    if folder.is_relative_to(source.resolve()):
        raise ValueError(f"{folder} lies within the input, which is never written to")


def plan_shards(shards: Shards) -> list[list[str]]:
    """The keys of each file, in several parts if unpacking has made its tensors outgrow it."""
    keys_of_file: dict[Path, list[str]] = {file: [] for file in shards.files}
    for key, entry in shards.entries.items():
        keys_of_file[entry.file].append(key)
    plan: list[list[str]] = []
    for file, keys in keys_of_file.items():
        room, limit = -1, max(file.stat().st_size, SHARD_BYTES)
        for key in keys:
            if (size := shards.entries[key].nbytes) > room:
                plan.append([])
                room = limit
            plan[-1].append(key)
            room -= size
    return plan


class Output:
    def __init__(self, folder: Path, shard_count: int) -> None:
        self._folder, self._count, self._written = folder, shard_count, 0
        self._weight_map: dict[str, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._room = torch.empty(0, dtype=torch.uint8)
        self.nbytes = 0

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n")

    def add(self, key: str, tensor: Tensor) -> None:
        """Copies it for the next shard."""
        size = ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
        if size > len(self._room):
            self._room = torch.empty(max(size, _BLOCK_BYTES), dtype=torch.uint8)
        self._tensors[key] = self._room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self._room = self._room[size:]

    def write_shard(self) -> None:
        tensors, self._tensors, self._room = self._tensors, {}, torch.empty(0, dtype=torch.uint8)
        self._written += 1
        name = (
            SINGLE_FILE if self._count == 1 else f"model-{self._written:05}-of-{self._count:05}.safetensors"
        )
        try:
            save_file(tensors, self._folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"could not write {name}: {error}") from error
        shutil.copymode(self._folder / "config.json", self._folder / name)  # safetensors ignores the umask
        self._weight_map.update(dict.fromkeys(tensors, name))
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._written == self._count > 1:
            self.write_json(
                INDEX_FILE, {"metadata": {"total_size": self.nbytes}, "weight_map": self._weight_map}
            )

    def copy_companions(self, source: Path, spent: Collection[Path]) -> list[str]:
        """The tokenizer and all else but `spent`. Returns what it leaves: old weights in other formats."""
        rewritten = {source / name for name in ("config.json", INDEX_FILE, *SIDE_FILES)} | set(spent)
        left = []
        for file in _files_in(source):
            name = file.relative_to(source).as_posix()
            if file in rewritten:
                continue
            if _OWN_NAME.fullmatch(name) or any(fnmatch.fnmatchcase(name, each) for each in WEIGHT_COPIES):
                left.append(name)
            else:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self._folder / name)
        return left


def _files_in(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    ancestors = (*ancestors, folder.resolve())
    for each in sorted(folder.iterdir()):
        if each.name in _BOOKKEEPING or each.name.startswith(SCRATCH_PREFIX):
            continue
        if each.is_file():
            yield each
        elif each.is_dir() and each.resolve() not in ancestors:  # a link may lead in a circle
            yield from _files_in(each, ancestors)


@contextlib.contextmanager
def writing(folder: Path, config: Mapping[str, Any], shard_count: int) -> Iterator[Output]:
    """A folder that exists is filled, not replaced: it has its permissions, and may be a mount point."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=folder if folder.exists() else folder.parent
    ) as scratch:
        staged = Path(scratch, "checkpoint")  # a folder of its own gets the user's usual permissions
        staged.mkdir()
        output = Output(staged, shard_count)
        output.write_json("config.json", config)
        yield output
        expect_free(folder)
        if not folder.exists():
            staged.rename(folder)
            return
        for each in sorted(
            staged.iterdir(), key=lambda each: each.name == "config.json"
        ):  # no load without it
            each.rename(folder / each.name)
