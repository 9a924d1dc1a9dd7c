"""Experts whose formats are alike, so that they share their grouped GEMMs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._formats.interleave import every_other_column
from kernels_py._formats.stackable import Fit
from kernels_py._formats.stacks import as_a_stack, blank_stack, interleave_halves, overwrite, part_of
from kernels_py._formats.weights import Weights, join_columns
from kernels_py._hf.modules.stack import Stack
from kernels_py._nn.experts import through_experts

Projections = Sequence[tuple[Weights, Fit]]  # one expert's, with down last
Activate = Callable[[Sequence[Tensor]], Tensor]


def likeness(projections: Projections) -> Hashable:
    """Equal for experts that one team can hold."""
    return tuple(fit.kind for _, fit in projections), _can_join(projections)


def _can_join(projections: Projections) -> bool:
    return len(projections) == 3 and projections[0][1].joins(projections[1][1])


def _by_stack(projections: Projections, is_joined: bool) -> list[Projections]:
    return [projections[:2], projections[2:]] if is_joined else [[each] for each in projections]


def _fitted(parts: Projections, depth: int, gathers: bool, device: torch.device) -> Weights:
    """A stack of one expert, with those projections side by side."""
    return as_a_stack(join_columns([fit.apply(w.copied_to(device), depth, gathers) for w, fit in parts]))


def _stack_of(experts: Sequence[Projections], device: torch.device) -> Stack:
    fits = [fit for parts in experts for _, fit in parts]
    depth, gathers = max(fit.depth for fit in fits), any(fit.sources is not None for fit in fits)
    for place, parts in enumerate(experts):  # one at a time, so that the weights are never held twice
        own = _fitted(parts, depth, gathers, device)
        if place == 0:
            stack = blank_stack(len(experts), own)
        overwrite(part_of(stack, slice(place, place + 1)), own)
    if len(experts[0]) == 2:
        interleave_halves(stack)
    return Stack._holding(stack)


class Team(nn.Module):
    """It has a stack for each projection, but one for gate and up, in turn, where those can join."""

    def __init__(self, stacks: Sequence[Stack], members: Sequence[int], total: int) -> None:
        """`members` are its experts' numbers, among `total`."""
        super().__init__()
        self.stacks: Any = nn.ModuleList(stacks)
        self.members, self._total = tuple(members), total
        self._fits: tuple[tuple[Fit, ...], ...] = ()
        self.register_buffer("places", self._places(stacks[0].get_buffer("qweight").device), False)

    @classmethod
    def of(cls, experts: dict[int, Projections], total: int, device: torch.device) -> "Team":
        is_joined = all(map(_can_join, experts.values()))
        by_stack = zip(*(_by_stack(each, is_joined) for each in experts.values()), strict=True)
        team = cls([_stack_of(parts, device) for parts in by_stack], list(experts), total)
        team._fits = tuple(tuple(fit for _, fit in each) for each in experts.values())
        return team

    def _places(self, device: torch.device) -> Tensor | None:
        """Each expert's in the stacks, or -1. A last entry serves the slots that name no expert."""
        if len(self.members) == self._total:
            return None
        places = {expert: place for place, expert in enumerate(self.members)}
        return torch.tensor([places.get(expert, -1) for expert in range(self._total + 1)], device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Team":
        before = self._buffers["places"]
        super()._apply(fn, recurse)
        if (after := self._buffers["places"]) is not before and after is not None:
            self._buffers["places"] = self._places(after.device)  # no state dict could restore it
        return self

    @property
    def _is_joined(self) -> bool:
        return len(self.stacks) < len(self._fits[0])

    def weights_of(self, expert: int, projection: int) -> Weights:
        """In the layout that they came in."""
        place = self.members.index(expert)
        if self._is_joined and projection < 2:
            held = every_other_column(self.stacks[0].matrix(place), projection)
        else:
            held = self.stacks[projection - self._is_joined].matrix(place)
        return self._fits[place][projection].undo(held)

    def has_room_for(self, expert: int, projections: Projections) -> bool:
        """Whether `replace` can take them."""
        kinds = [fit.kind for fit in self._fits[self.members.index(expert)]]
        if kinds != [fit.kind for _, fit in projections] or (self._is_joined and not _can_join(projections)):
            return False
        return all(
            fit.depth <= stack.in_features and (fit.sources is None or "sources" in stack._buffers)
            for stack, parts in zip(self.stacks, _by_stack(projections, self._is_joined), strict=True)
            for _, fit in parts
        )

    def replace(self, expert: int, projections: Projections) -> None:
        """At the present addresses."""
        place = self.members.index(expert)
        for stack, parts in zip(self.stacks, _by_stack(projections, self._is_joined), strict=True):
            held = stack._weights()
            new = _fitted(parts, held.k, "sources" in held.tensors, held.tensors["qweight"].device)
            if len(parts) == 2:
                interleave_halves(new)
            with torch.inference_mode():  # which may write to either kind of tensor
                overwrite(part_of(held, slice(place, place + 1)), new)
        self._fits = (*self._fits[:place], tuple(fit for _, fit in projections), *self._fits[place + 1 :])

    def of_slots(self, x: Tensor, chosen: Tensor, shares: Tensor, gate: int, activate: Activate) -> Tensor:
        """[T, k, N], with zeros in the slots of other teams' experts."""
        if (places := self._buffers["places"]) is not None:
            chosen = places[chosen.clamp(-1, self._total)]
        stacks = [stack.read_for(x) for stack in self.stacks]
        return through_experts(stacks, x, chosen, shares, gate, activate)

    def of_rows(self, expert: int, x: Tensor, activate: Activate) -> Tensor:
        """One expert's result, with a gradient for x."""
        place, (*first, down) = self.members.index(expert), self.stacks
        y: Tensor = down.multiply_by(place, activate([stack.multiply_by(place, x) for stack in first]))
        return y
