"""Packed layers that a module calls with one input, held as one matrix where their formats allow."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import blaming
from kernels_py._formats.interleave import comes_apart_again, every_other_column, interleave_columns
from kernels_py._formats.weights import Weights, can_join, join_columns, take_columns
from kernels_py._hf.modules.edits import has_hooks, has_stock_forward, own_forward
from kernels_py._hf.modules.packed import InnerLinear, LayerCodec, give
from kernels_py._hf.survey.siblings import SIBLINGS
from kernels_py._nn.activations import FP8_LAYOUTS

if TYPE_CHECKING:
    from kernels_py._hf.modules.linear import PackedLinear


class _Arrangement(NamedTuple):
    matmuls: list[InnerLinear]  # one for all, or one for each
    are_joined: bool
    are_interleaved: bool
    widths: list[int]


def _arrange(weights: Mapping["PackedLinear", Weights]) -> _Arrangement:
    parts = [part.copied_to(member.anchor.device) for member, part in weights.items()]
    are_joined = len(parts) > 1 and can_join(parts)
    widths = [part.n for part in parts]
    is_a_pair = are_joined and widths == [widths[0]] * 2
    if are_interleaved := is_a_pair and comes_apart_again(parts[0].layout):
        parts = [interleave_columns(*parts)]
    elif are_joined:
        parts = [join_columns(parts)]
    matmuls = []
    for member, part in zip(weights, parts, strict=False):
        codec = member.codecs[""]
        activations = codec.activations if part.layout in FP8_LAYOUTS else None
        with blaming(codec.stored.name):
            matmuls.append(InnerLinear._holding(part, activations))
    return _Arrangement(matmuls, are_joined, are_interleaved, widths)


def _own_weights(member: "PackedLinear") -> Weights:
    return member.siblings.weights_of(member.codecs[""])


class Siblings:
    """Within one call of their parent, the first of them to be called computes for all."""

    def __init__(self, members: Sequence["PackedLinear"]) -> None:
        self.members, self.are_joined = list(members), False
        self.are_interleaved = False  # as a gate and its factors, which one matmul can then multiply
        self.widths: list[int] = []
        self._names: Sequence[str] = ()
        self._may_share = self._trusts_parent = False
        # One attribute, so that a call from another thread can only cause a matmul to be repeated.
        self._waiting: tuple[Tensor, object, dict[int, Tensor]] | None = None
        for index, member in enumerate(members):
            member.siblings, member.index = self, index

    def belong_to(self, parent: nn.Module, names: Sequence[str]) -> None:
        self._names = names
        parent.register_load_state_dict_pre_hook(self._load_together)

    def weights_of(self, codec: LayerCodec) -> Weights:
        index = next(member.index for member in self.members if member.codecs[""] is codec)
        matmul, columns = self.columns_of(index)
        if self.are_interleaved:
            return every_other_column(matmul._weights(), index)
        return take_columns(matmul._weights(), columns.start, self.widths[index])

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        arranged = _arrange(
            {each: changes.get(each.codecs[""]) or _own_weights(each) for each in self.members}
        )
        present = [member.matmul for member in self.members if member.matmul is not None]
        if len(present) == len(arranged.matmuls):
            for old, new in zip(present, arranged.matmuls, strict=True):
                old._become(new)
            return
        for old in present:
            old._expect_no_graph()
        self._take(self.members, arranged)

    def release(self, member: "PackedLinear") -> str | None:
        """It gets a matmul of its own, and the rest one without its columns. Returns its name, if any."""
        if not self._names:
            return None
        rest, alone = (
            dict(zip(self._names, self.members, strict=True)),
            _arrange({member: _own_weights(member)}),
        )
        del rest[name := self._names[member.index]]
        self._regroup(rest)
        Siblings([member])._take([member], alone)
        return name

    def admit(self, member: "PackedLinear", name: str) -> None:
        """Undoes `release`."""
        named = dict(zip(self._names, self.members, strict=True)) | {name: member}
        self._regroup({each: named[each] for each in itertools.chain(*SIBLINGS) if each in named})

    def _regroup(self, named: Mapping[str, "PackedLinear"]) -> None:
        self._take(list(named.values()), _arrange({each: _own_weights(each) for each in named.values()}))
        self._names = tuple(named)

    def _take(self, members: list["PackedLinear"], arranged: _Arrangement) -> None:
        self._waiting = None  # peft may unmerge in the middle of a forward pass, and the indices change
        for index, (member, matmul) in enumerate(itertools.zip_longest(members, arranged.matmuls)):
            member.siblings, member.index, member.is_filled = self, index, True
            member.matmul = matmul and matmul.train(member.training)
        self.members, (_, self.are_joined, self.are_interleaved, self.widths) = members, arranged

    def _load_together(self, parent: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """One at a time, act-order layers would part and join again, at a new address."""
        changes: dict[LayerCodec, dict[str, Tensor]] = {}
        for name, member in zip(self._names, self.members, strict=True):
            if parent._modules.get(name) is member and not member._load_state_dict_pre_hooks:
                changes |= member.changes_in(state_dict, f"{prefix}{name}.")
        if changes:
            give(self.members[0], changes)

    def columns_of(self, index: int) -> tuple[InnerLinear, slice]:
        matmul = self.members[0 if self.are_joined else index].matmul
        assert matmul is not None
        start = sum(self.widths[:index]) if self.are_joined else 0
        return matmul, slice(index, None, 2) if self.are_interleaved else slice(
            start, start + self.widths[index]
        )

    def open(self, parent: nn.Module, trusts_parent: bool) -> None:
        """Until `close`, they share. `trusts_parent` says that its own code leaves their input alone."""
        self._trusts_parent = trusts_parent
        is_hooked = any(child is not None and has_hooks(child) for child in parent._modules.values())
        self._may_share = (
            self.are_joined
            and not is_hooked
            and all(
                _leaves_input_alone(parent._modules.get(name), member)
                for name, member in zip(self._names, self.members, strict=True)
            )
        )

    def close(self) -> None:
        self._may_share, self._waiting = False, None

    def output_of(self, index: int, x: Tensor) -> Tensor:
        has_version = not torch.compiler.is_compiling() and not x.is_inference()
        state = x._version if has_version else None, torch.is_grad_enabled()
        waiting = self._waiting
        if waiting is not None and waiting[0] is x and waiting[1] == state and index in waiting[2]:
            outputs = waiting[2]
        else:
            joined = self.members[0].multiply(x)
            parts = (
                joined.unflatten(-1, (-1, 2)).unbind(-1)
                if self.are_interleaved
                else joined.split_with_sizes(self.widths, -1)
            )
            outputs = dict(enumerate(parts))
        y = outputs.pop(index)
        keeps = outputs and self._may_share and (has_version or self._trusts_parent)
        self._waiting = (x, state, outputs) if keeps else None
        # Model code may view it in any shape, and autograd forbids writing to a part of a split.
        return y.clone(memory_format=torch.contiguous_format) if y.requires_grad else y.contiguous()


def _leaves_input_alone(child: nn.Module | None, member: nn.Module) -> bool:
    """A write to an inference tensor, or through `.data`, leaves no trace to check for."""
    while child is not None and not has_hooks(child):
        if own_forward(child) is not None:
            return False
        if child is member:
            return True
        child = child._modules.get("base_layer") if type(child).__module__.startswith("peft.") else None
    return False


def groups_in(parent: nn.Module) -> list[Siblings]:
    """Of its children, whether or not peft has wrapped them."""
    found = []
    for child in parent.children():
        while "base_layer" in child._modules:
            child = child.get_submodule("base_layer")
        found.append(vars(child).get("siblings"))
    return [group for group in dict.fromkeys(found) if isinstance(group, Siblings) and len(group.members) > 1]


def call_sharing(parent: nn.Module, groups: Sequence[Siblings], *args: Any, **kwargs: Any) -> Any:
    """Runs the forward method of `parent`'s class."""
    for group in groups:
        group.open(parent, has_stock_forward(parent))
    try:
        return type(parent).forward(parent, *args, **kwargs)
    finally:
        for group in groups:
            group.close()


def share_within(parent: nn.Module, groups: Sequence[Siblings]) -> None:
    parent.forward = functools.partial(call_sharing, parent, groups)
