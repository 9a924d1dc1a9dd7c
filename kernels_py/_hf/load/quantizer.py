"""The hooks by which transformers' own from_pretrained builds, places and saves a packed model."""

import copy
import functools
import warnings
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernels_py._base.arguments import FLOAT_DTYPES, name_of
from kernels_py._checkpoints.checkpoint import Checkpoint
from kernels_py._checkpoints.scheme import CONFIG_KEYS, find_scheme, read_scheme
from kernels_py._checkpoints.settings import UnsupportedError
from kernels_py._checkpoints.shards import Shards
from kernels_py._hf.decode import attention, generate
from kernels_py._hf.load import assembly, dense_dtypes, merging, sharding
from kernels_py._hf.load.adapters import has_adapter
from kernels_py._hf.load.merged import MergedLayers, settle_ties
from kernels_py._hf.load.saving import save_pretrained
from kernels_py._hf.load.unloaded import UnloadedTensors
from kernels_py._hf.modules.packed import PackedModule
from kernels_py._hf.survey.survey import Survey, survey
from kernels_py._nn.collectives import ProcessGroup
from kernels_py._nn.watched import unwatched
from kernels_py._runtime.native import extension_of_layout

METHOD = "awq_kernels"
displaced: dict[str, Any] = {}  # transformers' own config classes, by method
# Within a from_pretrained that was given one of those, such as Mxfp4Config(dequantize=True): its method.
asked_for: ContextVar[object] = ContextVar("asked_for", default=None)
merging.install()


class Request(NamedTuple):
    """What load_model knows beyond from_pretrained's arguments."""

    checkpoint: Checkpoint
    found: Survey
    device: torch.device | None
    process_group: ProcessGroup | None
    fp8_paths: frozenset[str] = frozenset()  # of the layers that get FP8 activations

    def __deepcopy__(self, memo: Any) -> "Request":  # transformers copies the config that carries it
        return self


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """Answers to this package's method, and is saved as the checkpoint's own."""

    def __init__(self, stated: dict[str, Any], request: Request | None = None) -> None:
        self.quant_method: Any = METHOD
        self.stated, self.request = stated, request

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (method := config_dict.get("quant_method")) in ("fp8", "mxfp4") and method == asked_for.get():
            return displaced[method].from_dict(config_dict, *args, **kwargs)
        try:
            return cls(read_scheme(config_dict).config)
        except UnsupportedError:
            if (stock := displaced.get(config_dict["quant_method"])) is None:
                raise
            return stock.from_dict(config_dict, *args, **kwargs)

    def get(self, key: str, default: Any = None) -> Any:
        """from_pretrained takes a model config's quantization config for a dict."""
        return METHOD if key == "quant_method" else self.stated.get(key, default)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stated)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    quantization_config: PackedConfig
    requires_calibration = True  # so that it only ever meets checkpoints that are packed already
    _merged: MergedLayers | None = None  # split models have none

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._is_split = False
        self.given_state: dict[str, torch.Tensor] | None = None  # save_pretrained's argument
        self._unloaded: UnloadedTensors | None = None
        self._pending: Request | None = None  # between the two halves of loading

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOAT_DTYPES:
            if dtype is not None:
                warnings.warn(
                    f"packed layers run in 16 bits: using float16, not {name_of(dtype)}", stacklevel=2
                )
            dtype = torch.float16
        self._dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request = self.quantization_config.request
        if request is None:
            checkpoint = self._checkpoint_of(kwargs["checkpoint_files"])
            request = Request(checkpoint, survey(model, checkpoint, allows_other_head=True), None, None)
            for layer in request.found.dequantized.values():
                if "weight" in layer.entries and layer.entries["weight"].shape[1] != layer.features.k:
                    raise ValueError(
                        f"transformers would take {layer.name}'s codes for its weight; use load_model"
                    )
        self._pending, self._is_split = request, request.process_group is not None
        self.validate_environment(device_map={"": request.device} if request.device else kwargs["device_map"])
        assembly.prepare(model, request.found, self._dtype, request.process_group, request.fp8_paths)
        self._dense_dtypes = dense_dtypes.record(model)

    def _checkpoint_of(self, files: list[str] | None) -> Checkpoint:
        if not files:
            raise ValueError("packed layers load from safetensors files, not from a state dict")
        folder, config = Path(files[0]).parent, {"quantization_config": self.quantization_config.stated}
        has_adapter(folder)  # without peft, transformers would pass over it
        scheme = find_scheme(config, folder)
        assert scheme is not None
        self.quantization_config.stated = scheme.config
        return Checkpoint(folder, config, scheme, Shards(map(Path, files)))

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self._pending is None or not isinstance(device_map, dict):
            return
        found = self._pending.found
        kinds = {
            key: "cuda" if isinstance(to, int) else str(to).partition(":")[0]
            for key, to in device_map.items()
        }
        for path in (
            *found.linears,
            *found.experts,
            *found.stacks,
            *found.dequantized,
            *found.tied_to_dequantized,
        ):
            parts = path.split(".")
            parents = (".".join(parts[:count]) for count in range(len(parts), -1, -1))
            kind = next((kinds[parent] for parent in parents if parent in kinds), None)
            if kind == "disk" or (kind == "cpu" and set(kinds.values()) - {"cpu", "disk"}):
                raise ValueError(
                    f"the device map offloads {path} to the {kind}, but packed layers cannot be offloaded"
                )
        for layout in {layer.layout for layer in found.layers()} if "cuda" in kinds.values() else ():
            extension_of_layout[layout].require()

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """An empty packed module weighs what it will hold, so that a device map can be worked out."""
        path, _, name = param_name.rpartition(".")
        if name == "anchor" and isinstance(module := model.get_submodule(path), PackedModule):
            return 0 if module.is_filled else sum(each.stored.nbytes for each in module.codecs.values())
        return param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        assert self._pending is not None
        checkpoint, found, device, process_group, _ = self._pending
        self._pending = self.quantization_config.request = None
        dense_dtypes.restore(model, self._dense_dtypes, self._dtype)
        if device:
            model.to(device)
        assembly.fill(model, found, checkpoint.shards, self._dtype)
        if process_group:
            sharding.sample_alike(model, process_group)
        else:
            self._unloaded = UnloadedTensors(model, found, checkpoint.shards, self._dtype)
            self._merged = MergedLayers(model, found)
            generate.install(model)
        model.save_pretrained = functools.partial(save_pretrained, model)
        attention.install(model)
        # Saving undoes the renamings that loading used, and transformers saw only the dense tensors' names.
        known = [each.source_patterns for each in model._weight_conversions]
        model._weight_conversions += [
            each for each in found.names.renamings if each.was_used() and each.source_patterns not in known
        ]
        model.eval()

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        state = model.state_dict() if self.given_state is None else self.given_state
        state = {key: unwatched(tensor) for key, tensor in state.items()}
        dense = self._merged.dense_in(model) if self._merged else None
        if self._unloaded:
            state = self._unloaded.restore(state, may_pack=not (dense and dense.is_all))
        if self._merged and dense:
            self.restate(model, state)
            state = self._merged.as_stored(model, dense, state)
        return state, {}

    def has_merged_layers(self, model: Any) -> bool:
        return bool(self._merged and self._merged.dense_in(model))

    def restate(self, model: Any, state: dict[str, torch.Tensor] | None = None) -> None:
        """Makes the model's config tell of the layers that have become dense."""
        if not self._merged or not (dense := self._merged.dense_in(model)):
            return
        settle_ties(model)
        for config in model.config, model.config.get_text_config():
            for key in CONFIG_KEYS:
                vars(config).pop(key, None)
        if not dense.is_all:
            stated = self._merged.config_for(dense.paths, self.quantization_config.stated, state)
            model.config.quantization_config = PackedConfig(stated)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return not self._is_split

    @property
    def is_compileable(self) -> bool:
        return True
