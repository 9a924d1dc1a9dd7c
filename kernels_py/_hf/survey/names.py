"""Where a checkpoint's names lead in its model."""

import enum
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from kernels_py._checkpoints.layer import Features
from kernels_py._hf.survey.stacking import DOWN, GATE, UP, roles_of, stacking_of

_ROLES = {"gate_proj": GATE, "w1": GATE, "up_proj": UP, "w3": UP, "down_proj": DOWN, "w2": DOWN}
_EXPERT = re.compile(rf"(.*)\.(\d+)\.({'|'.join(_ROLES)})")
_PLAIN_SUBCLASSES = ("FalconLinear",)  # others may compute more than a matmul
# ExLlamaV2 stores these families' fused projections in parts. Other families interleave theirs.
_CONCATENATING = ("phi3", "glm", "glm4")
PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Kind(enum.Enum):
    LINEAR = enum.auto()
    PART = enum.auto()  # of a fused projection, which lies beside `path`
    EXPERT = enum.auto()
    DEQUANTIZED = enum.auto()  # a router or an embedding, which keeps its own code


class Place(NamedTuple):
    """Of a layer in the model."""

    kind: Kind
    path: str  # of its module, or of the one that holds all the experts
    features: Features
    expert: tuple[int, int] | None = None  # its number, and its role


class Names:
    """Applies the renamings that transformers applies as it loads."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._config = model.config
        self._prefix: str = model.base_model_prefix
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.state: dict[str, torch.Tensor] = model.state_dict()

    def key_of(self, stored: str) -> tuple[str, bool]:
        """The state dict's key, and whether transformers changes the tensor on its way there."""
        key, pattern = rename_source_key(stored, self.renamings, self._converters, self._prefix, self.state)
        return (
            (stored, False) if key not in self.state and stored in self.state else (key, pattern is not None)
        )

    def is_turned(self, stored: str, shape: tuple[int, ...]) -> bool | None:
        """Whether transformers swaps a stack's last two axes as it loads. None if it does something else."""
        key, pattern = rename_source_key(stored, self.renamings, self._converters, self._prefix, self.state)
        if pattern is None:
            return False
        step, *others = next(each.operations for each in self._converters if pattern in each.source_patterns)
        if others or type(step) is not Transpose or {step.dim0 % 3, step.dim1 % 3} != {1, 2}:
            return None
        wanted = tuple(self.state[key].shape)
        if step.check_dims and shape == wanted:
            return False
        return True if shape == (wanted[0], wanted[2], wanted[1]) else None

    def module_of(self, stored: str) -> str | None:
        """The path of a module that the checkpoint names, whether or not it has weights."""
        renamed = rename_source_key(f"{stored}.weight", self.renamings, [])[0].removesuffix(".weight")
        for path in renamed, stored, f"{self._prefix}.{renamed}", renamed.removeprefix(f"{self._prefix}."):
            if path in self.modules:
                return path
        return None

    def in_full(self, stored: str) -> str:
        """A module's name with the base model's prefix, which old files leave out and some readers need."""
        full = f"{self._prefix}.{stored}"
        return full if stored not in self.modules and full in self.modules else stored

    def key_in_full(self, stored: str) -> str:
        module, dot, name = stored.rpartition(".")
        return self.in_full(module) + dot + name

    def place_of(self, layer: str) -> Place | None:
        """None if the model has no such weight. Raises if it has, but a packed layer cannot stand in."""
        if place := self.place_of_expert(layer):
            return place
        key, is_converted = self.key_of(f"{layer}.weight")
        if key not in self.state:
            return self._place_of_part(layer)
        path = key.rpartition(".")[0]
        if is_converted and roles_of(self.modules[path]) and _EXPERT.fullmatch(layer):
            return None  # it has fewer experts
        if is_converted:
            raise ValueError(f"transformers rearranges it into {key}, which packed weights do not allow")
        module = self.modules[path]
        name, shape = type(module).__name__, self.state[key].shape
        if type(module) is Conv1D:
            return Place(Kind.LINEAR, path, Features(module.nx, module.nf, True))
        if isinstance(module, nn.Linear) and name in ("Linear", *_PLAIN_SUBCLASSES):
            has_bias = module.bias is not None
            return Place(Kind.LINEAR, path, Features(module.in_features, module.out_features, has_bias))
        if len(shape) == 2 and (isinstance(module, nn.Embedding) or name.endswith(("Router", "Gate"))):
            return Place(Kind.DEQUANTIZED, path, Features(shape[1], shape[0], False))
        raise ValueError(f"it is a {name}, and only linear layers, routers and embeddings can be packed")

    def place_of_expert(self, layer: str) -> Place | None:
        """None unless it is one projection of an expert in a stack."""
        if not (match := _EXPERT.fullmatch(layer)):
            return None
        key, number, role = self.key_of(f"{layer}.weight")[0], int(match[2]), _ROLES[match[3]]
        path = key.rpartition(".")[0] if key in self.state else self.module_of(match[1])
        if path is None or role not in roles_of(self.modules[path]):
            return None
        if number >= self.count_experts(path):
            return None
        return Place(Kind.EXPERT, path, self.features_of_expert(path, role), (number, role))

    def count_experts(self, path: str) -> int:
        return len(self.state[f"{path}.down_proj"])

    def features_of_expert(self, path: str, role: int) -> Features:
        stacking, (_, hidden, inner) = stacking_of(self.modules[path]), self.state[f"{path}.down_proj"].shape
        assert stacking is not None
        k, n = (inner, hidden) if (role == DOWN) != stacking.is_transposed else (hidden, inner)
        return Features(k, n, stacking.has_bias)

    def _place_of_part(self, layer: str) -> Place | None:
        parent, _, part = layer.rpartition(".")
        whole = next((name for name, parts in PARTS.items() if part in parts), None)
        path = whole and self.module_of(f"{parent}.{whole}")
        if self._config.model_type not in _CONCATENATING or not path:
            return None
        fused = self.modules[path]
        assert isinstance(fused, nn.Linear)
        heads, shared = self._config.num_attention_heads, self._config.num_key_value_heads
        share, shares = (
            (heads if part == "q_proj" else shared, heads + 2 * shared) if whole == "qkv_proj" else (1, 2)
        )
        features = Features(fused.in_features, fused.out_features * share // shares, fused.bias is not None)
        return Place(Kind.PART, f"{path.rpartition('.')[0]}.{part}", features)
