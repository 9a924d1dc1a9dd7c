"""A model's packed linear layers, which keep their names even where several share one matmul."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kernels_py._hf.modules.edits import is_unedited
from kernels_py._hf.modules.joined import Siblings
from kernels_py._hf.modules.packed import InnerLinear, LayerCodec, PackedModule
from kernels_py._nn.watched import watched


class PackedLinear(PackedModule, nn.Linear):
    """It is an nn.Linear so that peft, and others that look for linear layers, take it as one."""

    matmul: InnerLinear | None  # the first of joined siblings has theirs

    def __init__(self, codec: LayerCodec, dtype: torch.dtype) -> None:
        super().__init__({"": codec}, dtype)
        self.split = codec.split
        self.in_features, self.out_features, _ = codec.stored.features
        self.register_module("matmul", None)
        self.siblings = Siblings([self])
        self.index = 0  # among them
        self._absent_names = frozenset({"weight", "bias", *codec.stored.entries})

    @property
    def holder(self) -> Siblings:
        return self.siblings

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Only its shape, dtype and device can be used."""
        if self.split and self.is_filled:
            raise RuntimeError("a layer that is split over ranks has no weight, and takes no adapter")
        return self._stand_in(self.out_features, self.in_features)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        if not self.is_filled:
            return self._stand_in(self.out_features) if self.codecs[""].stored.features.has_bias else None
        matmul, columns = self.siblings.columns_of(self.index)
        if matmul.bias is None:
            return None
        part = matmul.bias[columns]  # a new view, on which `.data = ...` would be lost
        return part if self.split or torch.compiler.is_compiling() else watched(part, self, "bias")

    def _stand_in(self, *shape: int) -> Tensor:
        like = self.anchor
        return Tensor._make_wrapper_subclass(_NoDenseWeight, shape, dtype=like.dtype, device=like.device)

    def forward(self, input: Tensor) -> Tensor:
        siblings = self.siblings
        return siblings.output_of(self.index, input) if siblings.are_joined else self.multiply(input)

    def multiply(self, x: Tensor, gate: str | None = None) -> Tensor:
        """By this module's own matmul."""
        matmul = self._modules["matmul"]
        assert isinstance(matmul, InnerLinear)
        if x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
            return self.multiply(x.to(self.activation_dtype), gate).float()  # peft makes the norms float32
        if self.split is None:
            return matmul.forward(x, gate=gate)
        if self.split.axis == "columns":
            return matmul.forward(self.split.process_group.fan_out(x), gate=gate)
        return self.split.process_group.add_up(matmul.forward(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLinear":
        super()._apply(fn, recurse)
        if self.is_filled and self.matmul is None:  # the sibling that has it may have been replaced
            self.siblings.columns_of(self.index)[0].to(self.anchor.device)
        return self

    def extra_repr(self) -> str:
        codec = self.codecs[""]
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        activations = f", activations={codec.activations!r}" if codec.activations else ""
        return f"{features}, format={codec.stored.format!r}{activations}"


def can_run_as_one(layers: Sequence[Any], x: Tensor) -> bool:
    """Whether the first one's `multiply` can replace their calls, with no edit left out."""
    if type(layers[0]) is not PackedLinear:
        return False
    siblings = layers[0].siblings
    if not siblings.are_joined or len(layers) != len(siblings.members):
        return False
    for layer, member in zip(layers, siblings.members, strict=True):
        if layer is not member or not is_unedited(layer, PackedLinear, x):
            return False
    return True


class Concatenated(nn.Module):
    """Stands for a fused projection that the checkpoint holds in parts, which lie beside it."""

    def __init__(self, parent: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self._siblings, self._names = parent._modules, tuple(names)

    def forward(self, x: Tensor) -> Tensor:
        parts: list[Any] = [self._siblings[name] for name in self._names]
        return torch.cat([part(x) for part in parts], -1)

    def extra_repr(self) -> str:
        return ", ".join(self._names)


class _NoDenseWeight(Tensor):
    _is_hf_initialized = True  # so that transformers' initializers pass over it

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a packed layer has no dense weight to read or change. It cannot be resized, nor serve model "
            "code that reads weights, and adapters cannot start from it as DoRA does"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.__torch_dispatch__()
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)}>"
