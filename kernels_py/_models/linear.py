"""A model's packed linear layers. Those that read the same input share one product, and keep their names."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import blaming
from kernels_py._layers.weights import Weights, can_join, join_columns, take_columns
from kernels_py._models.packed import Held, Origin, PackedModule


class PackedLinear(PackedModule, nn.Linear):
    """It is an nn.Linear so that peft, and others that look for linear layers, take it as one."""

    product: Held | None  # the first of joined siblings has theirs

    def __init__(self, origin: Origin, dtype: torch.dtype) -> None:
        super().__init__({"": origin}, dtype)
        self.split = origin.split
        self.in_features, self.out_features, _ = origin.stored.features
        self.register_module("product", None)
        self.siblings = Siblings([self])
        self.index = 0  # among them

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Only its shape, dtype and device can be used."""
        if self.split and self.is_filled:
            raise RuntimeError("a layer that is split over ranks has no weight, and takes no adapter")
        return self._stand_in(self.out_features, self.in_features)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        if not self.is_filled:
            return self._stand_in(self.out_features) if self.origins[""].stored.features.has_bias else None
        product, start, count = self.siblings.columns_of(self.index)
        return None if product.bias is None else product.bias[start : start + count]

    def _stand_in(self, *shape: int) -> Tensor:
        like = self.anchor
        return Tensor._make_wrapper_subclass(_NoDenseWeight, shape, dtype=like.dtype, device=like.device)

    def forward(self, input: Tensor) -> Tensor:
        siblings = self.siblings
        return siblings.output_of(self.index, input) if siblings.are_joined else self.multiply(input)

    def multiply(self, x: Tensor) -> Tensor:
        """By this module's own product."""
        product = self.product
        assert product is not None
        if x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
            return self.multiply(x.to(self.activation_dtype)).float()  # peft makes the norms float32
        if self.split is None:
            return product.forward(x)
        if self.split.axis == "columns":
            return product.forward(self.split.team.fan_out(x))
        return self.split.team.add_up(product.forward(x))

    def weights(self) -> list[Weights]:
        product, start, count = self.siblings.columns_of(self.index)
        return [take_columns(product._weights(), start, count)]

    def hold(self, weights: Sequence[Weights]) -> None:
        members = self.siblings.members
        self.siblings.hold([weights[0] if each is self else each.weights()[0] for each in members])

    def extra_repr(self) -> str:
        stored = self.origins[""].stored
        return f"in_features={self.in_features}, out_features={self.out_features}, format={stored.format!r}"


def can_run_as_one(*layers: nn.Module) -> bool:
    """Whether the first one's `multiply` can replace their calls, with no adapter or hook left out."""
    return all(
        isinstance(layer, PackedLinear)
        and layer.siblings.are_joined
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        for layer in layers
    )


class _NoDenseWeight(Tensor):
    _is_hf_initialized = True  # so that transformers' initializers pass over it

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a packed layer has no dense weight to read or change. It cannot be resized, nor serve model "
            "code that reads weights; adapters cannot be merged into it, nor start from it as DoRA does"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)}>"


class Siblings:
    """Layers that a module calls with one input. The first call computes for all, if they could be joined."""

    def __init__(self, members: Sequence[PackedLinear]) -> None:
        self.members, self.are_joined = list(members), False
        self.widths: list[int] = []
        # One attribute, so that a call from another thread can only cause a product to be repeated.
        self._waiting: tuple[Tensor, object, dict[int, Tensor]] | None = None
        for index, member in enumerate(members):
            member.siblings, member.index = self, index

    def hold(self, parts: Sequence[Weights]) -> None:
        parts = [part.copied_to(each.anchor.device) for each, part in zip(self.members, parts, strict=True)]
        are_joined = len(parts) > 1 and can_join(parts)
        widths = [part.n for part in parts]
        if are_joined:
            parts = [join_columns(parts)]
        products = []
        for member, part in zip(self.members, parts, strict=False):
            with blaming(member.origins[""].stored.name):
                products.append(Held._holding(part))
        for member, product in itertools.zip_longest(self.members, products):
            member.product, member.is_filled = product, True
        self.are_joined, self.widths, self._waiting = are_joined, widths, None

    def columns_of(self, index: int) -> tuple[Held, int, int]:
        product = self.members[0 if self.are_joined else index].product
        assert product is not None
        return product, sum(self.widths[:index]) if self.are_joined else 0, self.widths[index]

    def output_of(self, index: int, x: Tensor) -> Tensor:
        has_version = not torch.compiler.is_compiling() and not x.is_inference()
        state = x._version if has_version else None, torch.is_grad_enabled()
        waiting = self._waiting
        if waiting is not None and waiting[0] is x and waiting[1] == state and index in waiting[2]:
            outputs = waiting[2]
        else:
            outputs = dict(enumerate(self.members[0].multiply(x).split(self.widths, -1)))
        y = outputs.pop(index)
        self._waiting = (x, state, outputs) if outputs else None
        # Model code may view it in any shape, and autograd forbids writing to a part of a split.
        return y.clone(memory_format=torch.contiguous_format) if y.requires_grad else y.contiguous()
