"""A checkpoint with some tensors replaced by others, which are computed as they are read."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.shards import Entry, Shards
from kernels_py._hf.survey.unpacking import narrowed

Reader = Callable[[], Tensor]


class Draft(Shards):
    """A new tensor passes through all its steps in float32, and is rounded once."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.original, self.device, self.config = checkpoint, device, checkpoint.config
        self.files, self.entries = checkpoint.shards.files, dict(checkpoint.shards.entries)
        self._readers: dict[str, Reader] = {}
        self._dtype = checkpoint.natural_dtype()

    def read(self, key: str) -> Tensor:
        if key not in self._readers:
            return self.original.shards.read(key)
        return narrowed(key, self._readers[key](), self.entries[key].dtype)

    def reader_of(self, key: str) -> Reader:
        """Of that tensor as it is now, in float32."""
        return self._readers.get(key) or (lambda: self.original.shards.read(key).to(self.device).float())

    def put(self, key: str, entry: Entry, read: Reader) -> None:
        self.entries[key], self._readers[key] = entry, read

    def change(self, key: str, step: Callable[[Tensor], Tensor]) -> None:
        read = self.reader_of(key)
        self._readers[key] = lambda: step(read())

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.entries.pop(key, None)
            self._readers.pop(key, None)

    def new_entry(self, file: Path, shape: Iterable[int]) -> Entry:
        return Entry(file, self._dtype, tuple(shape))

    def set_in_config(self, **settings: Any) -> None:
        """And in its text_config, which would overrule them."""
        inner = self.config.get("text_config")
        self.config = self.config | settings | ({"text_config": inner | settings} if inner else {})
