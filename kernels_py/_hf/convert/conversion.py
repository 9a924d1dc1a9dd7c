"""All of `convert`: merging an adapter, unpacking, and then writing in the format that was asked for."""

from pathlib import Path
from typing import NamedTuple

import torch

from kernels_py._base.arguments import name_of
from kernels_py._checkpoints.checkpoint import ADAPTER_CONFIG_FILE, Checkpoint
from kernels_py._checkpoints.formats import DENSE
from kernels_py._checkpoints.output import expect_outside
from kernels_py._checkpoints.scheme import without_quantization
from kernels_py._hf.convert import adapting, densify, lora
from kernels_py._hf.convert.draft import Draft
from kernels_py._hf.convert.rewrite import Report, rewrite
from kernels_py._hf.convert.writing import write_checkpoint
from kernels_py._hf.survey import unpacking
from kernels_py._hf.survey.skeleton import build_skeleton
from kernels_py._hf.survey.survey import Survey, survey


class DenseReport(NamedTuple):
    dequantized: int  # layers
    dtype: str
    dropped: list[str]  # tensors that the model does not use, and that mean nothing beside dense weights
    left_out: list[str]  # files
    nbytes: int


class Outcome(NamedTuple):
    report: Report | DenseReport
    merged: int  # modules that the adapter has changed
    unpacked: int  # of those


def convert(
    checkpoint: Checkpoint,
    folder: Path,
    format_name: str,
    group_size: int | None,
    device: torch.device,
    trust_remote_code: bool,
    adapter: lora.Adapter | None,
) -> Outcome:
    """Packed layers that the adapter changes stay dense. If that is all of them, the checkpoint is dense."""
    if adapter is None and format_name != DENSE:
        return Outcome(rewrite(checkpoint, folder, format_name, group_size, device, trust_remote_code), 0, 0)
    expect_outside(folder, checkpoint.folder)
    model = build_skeleton(checkpoint, trust_remote_code)
    found, draft = survey(model, checkpoint), Draft(checkpoint, device)
    _expect_no_other_adapter(checkpoint, found, adapter)
    changes, spent = (adapting.place_changes(adapter, found), lora.FILES) if adapter else ({}, ())
    packed = found.linears | found.dequantized
    touched = [path for path, change in changes.items() if path in packed and change.changes_weight()]
    keeps_packed = found.experts or found.stacks or found.linears.keys() - touched

    report: Report | DenseReport
    if format_name == DENSE or (checkpoint.scheme and not keeps_packed):
        densify.unpack_all(draft, model, found)
        adapting.merge(draft, model, found, changes)
        densify.finish(draft, found)
        report = _write_dense(draft, found, folder, spent)
    else:
        unpacked = dict.fromkeys([*touched, *found.dequantized])
        for path in unpacked:
            densify.unpack_layer(draft, found, packed[path], path)
        names = {packed[path].name for path in unpacked}
        draft.remove(key for key in found.activation_ranges if key.rpartition(".")[0] in names)
        densify.untie_packed(draft, model, found)
        adapting.merge(draft, model, found, changes)
        merged = checkpoint._replace(config=draft.config, shards=draft)
        report = rewrite(merged, folder, format_name, group_size, device, trust_remote_code, spent)
    return Outcome(report, len(changes), len(touched))


def _expect_no_other_adapter(checkpoint: Checkpoint, found: Survey, adapter: lora.Adapter | None) -> None:
    """One in the model's folder is part of the model. It is copied, unless it is the one to merge."""
    if not (checkpoint.folder / ADAPTER_CONFIG_FILE).exists():
        return
    if adapter and not adapter.folder.samefile(checkpoint.folder):
        raise ValueError(
            f"{checkpoint.folder} holds an adapter of its own; merge that first, with the input as --adapter"
        )
    if not adapter and (found.activation_scales or found.concatenated):
        raise ValueError(
            f"the adapter in {checkpoint.folder} fits only packed layers; give the input as --adapter too"
        )


def _write_dense(draft: Draft, found: Survey, folder: Path, spent: tuple[str, ...]) -> DenseReport:
    original = draft.original
    dtype = name_of(original.natural_dtype())
    if original.scheme:  # transformers goes by the config, which may state the unquantized model's
        draft.set_in_config(
            **{key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in draft.config}
        )
    source, config = original._replace(shards=draft), without_quantization(draft.config)
    left_out, nbytes = write_checkpoint(
        source, found, folder, config, spent, lambda key: [(key, draft.read(key))]
    )
    dropped = sorted(unpacking.keys_only_for_packed(found) - set(found.activation_ranges))
    count = len([*found.layers(), *found.dequantized])
    return DenseReport(count, dtype, dropped, left_out, nbytes)
