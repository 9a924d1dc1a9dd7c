"""Loads a checkpoint as a transformers model, with its packed layers on this package's kernels."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig

from kernels_py._base.arguments import FLOAT_DTYPES, FLOAT_DTYPES_AND_FP32, reject
from kernels_py._checkpoints.checkpoint import open_checkpoint
from kernels_py._checkpoints.documents import read_json
from kernels_py._hf.decode import attention, generate
from kernels_py._hf.load import fp8_layers
from kernels_py._hf.load.adapters import apply_adapter, has_adapter
from kernels_py._hf.load.quantizer import PackedConfig, Request
from kernels_py._hf.load.saving import save_pretrained
from kernels_py._hf.load.sharding import dense_share
from kernels_py._hf.survey.skeleton import build_skeleton
from kernels_py._hf.survey.survey import survey
from kernels_py._nn.activations import Activations, mode_for
from kernels_py._nn.collectives import ProcessGroup

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "auto": None}


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    device_map: str | dict[str, Any] | None = None,
    tensor_parallel: "bool | dist.ProcessGroup" = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    activations: Activations = None,
    attn_implementation: str | dict[str, str] | None = None,
) -> Any:
    """Loads a quantized or dense checkpoint from a folder or the Hugging Face hub.

    `device` defaults to the GPU if there is one, and `dtype` to that of the checkpoint's dense weights; only
    a dense checkpoint runs in float32. `device_map` and `attn_implementation` are transformers'.

    Two options need a quantized checkpoint. With `tensor_parallel`, each rank of the default process group,
    or of the one given, loads its share of the model. `activations="fp8"` trades accuracy for faster prompts
    on Hopper.
    """
    wants_fp8 = bool(mode_for(activations))
    chosen = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen is not None and chosen not in FLOAT_DTYPES_AND_FP32:
        reject("dtype", "torch.float16 or torch.bfloat16, or for a dense model torch.float32", repr(dtype))
    if device_map is not None and (device is not None or tensor_parallel):
        reject("device_map", "None, with a device or with tensor_parallel", repr(device_map))
    process_group = (
        ProcessGroup.of(None if tensor_parallel is True else tensor_parallel) if tensor_parallel else None
    )
    target = _choose_device(device, process_group) if device_map is None else None
    process_group = process_group if process_group and process_group.size > 1 else None

    checkpoint = open_checkpoint(name_or_folder, revision)
    if checkpoint.scheme and chosen == torch.float32:
        reject("dtype", "torch.float16 or torch.bfloat16", repr(dtype))
    if not checkpoint.scheme and (wants_fp8 or process_group):
        option = 'activations="fp8"' if wants_fp8 else "tensor_parallel"
        raise ValueError(
            f"{option} needs packed layers, but {name_or_folder} is not quantized; "
            "`awq-kernels convert` can round it to 4 bits"
        )
    if not checkpoint.scheme and isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError("load_model offloads nothing to the disk; transformers' from_pretrained can")
    is_adapted = has_adapter(checkpoint.folder)
    if is_adapted and process_group:
        raise ValueError(
            f"{name_or_folder} holds an adapter, which a model that is split over ranks cannot take"
        )
    skeleton = build_skeleton(checkpoint, trust_remote_code)
    found = survey(skeleton, checkpoint)
    if checkpoint.scheme:
        fp8_paths = fp8_layers.choose(skeleton, found, target or device_map) if wants_fp8 else frozenset()
        request = Request(checkpoint, found, target, process_group, fp8_paths)
        skeleton.config.quantization_config = PackedConfig(checkpoint.scheme.config, request)
    settings = checkpoint.folder / "generation_config.json"
    model = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=dense_share(skeleton, found, checkpoint.shards, process_group),
        dtype=chosen or checkpoint.natural_dtype(),
        device_map=device_map,
        **({"attn_implementation": attn_implementation} if attn_implementation else {}),
        generation_config=GenerationConfig.from_dict(read_json(settings)) if settings.exists() else None,
    )
    if not checkpoint.scheme:
        _finish_dense(model, target)
    attention.yield_to(model, attn_implementation)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    if is_adapted:
        apply_adapter(model, checkpoint.folder)
    return model


def _finish_dense(model: Any, device: torch.device | None) -> None:
    """What the quantizer does for a packed model."""
    if device:
        model.to(device)
    model.save_pretrained = functools.partial(save_pretrained, model)
    if model.dtype in FLOAT_DTYPES:  # as the decode loop's kernels are
        generate.install(model)
        attention.install(model)


def _choose_device(
    given: torch.device | str | int | None, process_group: ProcessGroup | None
) -> torch.device:
    if given is None and not torch.cuda.is_available():
        return torch.device("cpu")
    if given is None:
        given = (
            int(os.environ["LOCAL_RANK"])
            if process_group and "LOCAL_RANK" in os.environ
            else torch.cuda.current_device()
        )
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        reject("device", f"one of the {torch.cuda.device_count()} GPUs that torch sees, or the CPU", device)
    return device
