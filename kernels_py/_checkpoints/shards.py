"""A checkpoint's safetensors files. Tensors are mapped, so only the parts that are used are read."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from kernels_py._checkpoints.documents import read_json

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
OTHER_WEIGHTS = ("adapter_*", "consolidated*")  # beside a model's own, in some repositories
# The same model once more, for other programs. These match a path from the checkpoint's folder.
WEIGHT_COPIES = (
    *(
        "pytorch_model.bin*",
        "pytorch_model-*-of-*.bin",
        "tf_model*.h5*",
        "flax_model*.msgpack*",
        "rust_model.ot",
    ),
    *("consolidated.safetensors*", "consolidated-*-of-*", "consolidated.*.pth", "original/consolidated*"),
    *("model.onnx*", "onnx/*", "coreml/*", "openvino/*", "*.tflite"),
)

_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Entry(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shards:
    """Making one reads and checks every header, and no tensor."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.files = list(files)
        self.entries: dict[str, Entry] = {}
        self._open: dict[Path, Any] = {}
        for file in self.files:
            handle = _open(file)
            for key in handle.keys():  # noqa: SIM118  (it is not a dict)
                header = handle.get_slice(key)
                if key in self.entries:
                    raise ValueError(f"{key} is in both {self.entries[key].file} and {file}")
                if header.get_dtype() not in _DTYPES:
                    raise ValueError(f"{key} in {file} has the unsupported dtype {header.get_dtype()}")
                self.entries[key] = Entry(file, _DTYPES[header.get_dtype()], tuple(header.get_shape()))
        # Pages that were read count as this process's memory until their file is closed.
        self._mapped, self._most_mapped = 0, max(file.stat().st_size for file in self.files) // 8

    def read(self, key: str) -> torch.Tensor:
        file = self.entries[key].file
        if self._mapped > self._most_mapped:
            self._open, self._mapped = {}, 0
        self._mapped += self.entries[key].nbytes
        if file not in self._open:
            self._open[file] = _open(file)
        tensor: torch.Tensor = self._open[file].get_tensor(key)
        return tensor


def _open(file: Path) -> Any:
    if file.suffix != ".safetensors":
        raise ValueError(f"{file} is not a safetensors file, and no other kind is read")
    if not file.is_file():
        raise FileNotFoundError(f"the shard {file} is missing")
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from error


def find_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    present = [
        file for file in sorted(folder.glob("*.safetensors")) if not any(map(file.match, OTHER_WEIGHTS))
    ]
    if (folder / INDEX_FILE).exists():
        weight_map = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{folder / INDEX_FILE} has no weight_map")
        listed = sorted({folder / str(name) for name in weight_map.values()})
        # EXL2 repositories often keep the dense model's index beside files of other names.
        if not present or any(file.exists() for file in listed):
            return listed
    if not present:
        raise FileNotFoundError(f"{folder} holds no safetensors file, and no other kind is read")
    return sorted({sibling for file in present for sibling in _series_of(file)})


def _series_of(file: Path) -> list[Path]:
    if not (match := re.fullmatch(r"(.*)-(\d{1,5})-of-(\d{1,5})", file.stem)):
        return [file]
    stem, number, count = match.groups()
    return [file.with_stem(f"{stem}-{i + 1:0{len(number)}}-of-{count}") for i in range(int(count))]
