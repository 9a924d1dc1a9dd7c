"""The pass over a checkpoint's shards that every conversion ends with."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.output import plan_shards, writing
from kernels_py._hf.survey.survey import Survey


def write_checkpoint(
    source: Checkpoint,
    found: Survey,
    folder: Path,
    config: Mapping[str, Any],
    spent: Collection[str],
    tensors_for: Callable[[str], Iterable[tuple[str, Tensor]]],
) -> tuple[list[str], int]:
    """`tensors_for` gives what takes a key's place. Returns the files left out, and the bytes written."""
    shards, plan = source.shards, plan_shards(source.shards)
    total = sum(entry.nbytes for entry in shards.entries.values())
    with (
        writing(folder, config, len(plan)) as output,
        tqdm(total=total, unit="B", unit_scale=True, desc="Converting") as progress,
    ):
        for keys in plan:
            for key in keys:
                for name, tensor in tensors_for(key):
                    output.add(found.names.key_in_full(name), tensor)
                    del tensor  # it may be all of a block's experts, and the next as large
                progress.update(shards.entries[key].nbytes)
            output.write_shard()
        left_out = output.copy_companions(
            source.folder, [*shards.files, *(source.folder / name for name in spent)]
        )
    return left_out, output.nbytes
