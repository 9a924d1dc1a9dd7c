"""An MoE layer's packed experts, in place of transformers' two 3-D parameters."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._base.gradients import needs_gradient
from kernels_py._checkpoints.layer import StoredLayer, blaming
from kernels_py._formats.fusion import GATES
from kernels_py._formats.stackable import fit_of
from kernels_py._formats.weights import Weights
from kernels_py._hf.forms.moe import gate_of
from kernels_py._hf.modules.edits import is_patched, is_unedited
from kernels_py._hf.modules.packed import InnerLinear, LayerCodec, PackedModule, Split
from kernels_py._hf.modules.team import Projections, Team, likeness
from kernels_py._hf.survey.stacking import DOWN, roles_of
from kernels_py._hf.survey.survey import DenseProjection, name_among_experts
from kernels_py._nn.collectives import ProcessGroup
from kernels_py._nn.experts import gate_and_factor
from kernels_py._ops.routing import MAX_EXPERTS, sum_slots


class _DenseProjections(nn.Module):
    """Of one expert. The keys of its packed ones pass through here too."""

    def __init__(self, packed: Iterable[str]) -> None:
        super().__init__()
        self._packed = frozenset(packed)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own = {
            key: tensor
            for key, tensor in state_dict.items()
            if f"{name_among_experts(key.rpartition('.')[0])}." not in self._packed
        }
        super()._load_from_state_dict(own, prefix, *args, **kwargs)


class OwnGate(nn.Module):
    """gpt-oss's activation, of gates and factors in turn."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.alpha, self.limit, self._apply_gate = original.alpha, original.limit, type(original)._apply_gate

    def forward(self, both: Tensor) -> Tensor:
        inner: Tensor = self._apply_gate(self, both)
        return inner


class _ProbedGate:
    """An activation as it was when a probe showed which of the matmul's gates it is."""

    def __init__(self, activation: nn.Module) -> None:
        self._activation, self._kind = activation, type(activation)
        self._number = 0 if is_patched(self._kind) else GATES.index(gate_of(activation))
        self._settings = {
            name: value for name, value in vars(activation).items() if name not in vars(nn.Module())
        }

    def number_for(self, activation: nn.Module | None, x: Tensor) -> int:
        """0 once a user has changed what calling it does."""
        if not self._number or activation is not self._activation:
            return 0
        is_same = all(getattr(activation, name, None) == value for name, value in self._settings.items())
        return self._number if is_same and is_unedited(self._activation, self._kind, x) else 0


class PackedExperts(PackedModule):
    """Experts that stacks can hold run in teams, as grouped GEMMs. The rest are loners."""

    _absent_names = frozenset({"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"})

    def __init__(
        self,
        layers: Sequence[StoredLayer | DenseProjection],
        original: nn.Module,
        dtype: torch.dtype,
        process_group: ProcessGroup | None,
    ) -> None:
        """`layers` are each expert's projections in turn."""
        roles = roles_of(original)
        codecs = {
            f"{name_among_experts(layer.name)}.": LayerCodec(
                layer, process_group and Split("rows" if role == DOWN else "columns", process_group)
            )
            for layer, role in zip(layers, itertools.cycle(roles))
            if isinstance(layer, StoredLayer)
        }
        super().__init__(codecs, dtype)
        self._names = [name_among_experts(layer.name) for layer in layers]
        self._index_of = {codecs[f"{name}."]: i for i, name in enumerate(self._names) if f"{name}." in codecs}
        self._start(original, len(layers) // len(roles), len(roles), process_group)

    def _start(self, original: Any, count: int, per_expert: int, process_group: ProcessGroup | None) -> None:
        self.num_experts, self._per_expert, self._process_group = count, per_expert, process_group
        self.act_fn: nn.Module = original._modules.get("act_fn") or OwnGate(original)
        self._gate = _ProbedGate(self.act_fn) if per_expert == 3 else None
        self.teams: Any = nn.ModuleList()
        self.apart = nn.ModuleDict()  # the loners' packed projections, by index among all projections
        self._loners: tuple[int, ...] = ()

    @property
    def holder(self) -> "PackedExperts":
        return self

    def add_dense(self, name: str, weight: Tensor) -> None:
        """A projection that is not packed, under its name in the checkpoint."""
        number, projection = name.split(".")
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(weight.to(self.anchor, copy=True))
        if number not in self._modules:
            self.add_module(number, _DenseProjections(self.codecs.keys()))
        self.get_submodule(number).add_module(projection, linear)

    def weights_of(self, codec: LayerCodec) -> Weights:
        return self._weights_at(self._index_of[codec])

    def _weights_at(self, index: int) -> Weights:
        expert, projection = divmod(index, self._per_expert)
        if (team := self._team_of(expert)) is None:
            return self._held_apart(index)._weights()
        return team.weights_of(expert, projection)

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        given = {self._index_of[codec]: weights for codec, weights in changes.items()}
        if not (self.is_filled and self._replace(given)):
            for layer in self.modules():
                if isinstance(layer, InnerLinear):
                    layer._expect_no_graph()
            self._arrange({i: given.get(i) or self._weights_at(i) for i in self._index_of.values()})

    def _replace(self, given: Mapping[int, Weights]) -> bool:
        """At the present addresses. Changes nothing, and says so, if an expert must leave its team."""
        moves = []
        for expert in {index // self._per_expert for index in given}:
            if (team := self._team_of(expert)) is not None:
                whole = {i: given.get(i) or self._weights_at(i) for i in self._indices_of(expert)}
                projections = self._projections(expert, whole)
                if projections is None or not team.has_room_for(expert, projections):
                    return False
                moves.append((team, expert, projections))
        for index, weights in given.items():
            if str(index) in self.apart:
                self._held_apart(index)._become(self._alone(index, weights))
        for team, expert, projections in moves:
            team.replace(expert, projections)
        return True

    def _arrange(self, weights: Mapping[int, Weights]) -> None:
        alike: dict[Hashable, list[tuple[int, Projections]]] = {}
        loners, apart = [], nn.ModuleDict()
        for expert in range(self.num_experts):
            if (projections := self._projections(expert, weights)) is not None:
                alike.setdefault(likeness(projections), []).append((expert, projections))
                continue
            loners.append(expert)
            apart.update(
                {str(i): self._alone(i, weights[i]) for i in self._indices_of(expert) if i in weights}
            )
        self.teams = nn.ModuleList(
            Team.of(dict(experts[start : start + MAX_EXPERTS]), self.num_experts, self.anchor.device)
            for experts in alike.values()
            for start in range(0, len(experts), MAX_EXPERTS)
        )
        self.apart, self._loners, self.is_filled = apart, tuple(loners), True

    def _indices_of(self, expert: int) -> range:
        return range(self._per_expert * expert, self._per_expert * (expert + 1))

    def _projections(self, expert: int, weights: Mapping[int, Weights]) -> Projections | None:
        """None if one is dense, or in a form that no stack holds."""
        projections = []
        for index in self._indices_of(expert):
            with blaming(self._stored_name(index)):
                if index not in weights or (fit := fit_of(weights[index])) is None:
                    return None
            projections.append((weights[index], fit))
        return projections

    def _stored_name(self, index: int) -> str:
        codec = self.codecs.get(f"{self._names[index]}.")
        return codec.stored.name if codec else self._names[index]

    def _team_of(self, expert: int) -> Team | None:
        return next((team for team in self.teams if expert in team.members), None)

    def _alone(self, index: int, weights: Weights) -> InnerLinear:
        with blaming(self._stored_name(index)):
            return InnerLinear._holding(weights.copied_to(self.anchor.device))

    def _held_apart(self, index: int) -> InnerLinear:
        held = self.apart[str(index)]
        assert isinstance(held, InnerLinear)
        return held

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, chosen, shares = hidden_states.to(self.activation_dtype), top_k_index, top_k_weights.float()
        if self._process_group:
            x, shares = self._process_group.fan_out(x), self._process_group.fan_out(shares)
        dense = self.parameters() if self._loners else ()
        if len(self._loners) == self.num_experts or needs_gradient(x, shares, *dense):
            y = self._in_turns(range(self.num_experts), x, chosen, shares)
        elif len(self._loners) > chosen.shape[1]:  # to give each every token would more than double the work
            slots = self._of_teams(x, chosen, shares)
            y = sum_slots(slots, shares, False, self._in_turns(self._loners, x, chosen, shares))
        else:
            y = sum_slots(self.of_slots(x, chosen, shares), shares, False, None)
        return (self._process_group.add_up(y) if self._process_group else y).to(hidden_states.dtype)

    def of_slots(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """[T, k, N], not yet weighted. A loner takes every token, so that the host need not know its own."""
        slots = self._of_teams(x, chosen, shares)
        for expert in self._loners:
            slots = self._one(expert, x).unsqueeze(1).where((chosen == expert).unsqueeze(2), slots)
        return slots

    def _of_teams(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        gate = self._gate.number_for(self._modules.get("act_fn"), x) if self._gate else 0
        parts: Iterable[Tensor] = (
            team.of_slots(x, chosen, shares, gate, self._activated) for team in self.teams
        )
        return functools.reduce(torch.add, parts)  # exactly, since all but one are zero in each slot

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_turns(self, experts: Sequence[int], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """The weighted sum over those experts, with gradients. It waits for the GPU."""
        ids = chosen.flatten().where(chosen.flatten() >= 0, self.num_experts)
        slots_of = ids.argsort(stable=True).split(ids.bincount(minlength=self.num_experts).tolist())
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts:
            if len(taken := slots_of[expert]):
                tokens = taken // chosen.shape[1]
                total.index_add_(0, tokens, self._one(expert, x[tokens]) * shares.flatten()[taken, None])
        return total.to(x.dtype)

    def _one(self, expert: int, x: Tensor) -> Tensor:
        if (team := self._team_of(expert)) is not None:
            return team.of_rows(expert, x, self._activated)
        *first, down = (
            self.apart[str(index)] if str(index) in self.apart else self.get_submodule(self._names[index])
            for index in self._indices_of(expert)
        )
        y: Tensor = down(self._activated([projection(x) for projection in first]))
        return y

    def _activated(self, outputs: Sequence[Tensor]) -> Tensor:
        act: Callable[[Tensor], Tensor] = self.act_fn
        if self._per_expert == 2:
            return act(outputs[0])
        if isinstance(self.act_fn, OwnGate):
            return act(outputs[0] if len(outputs) == 1 else torch.stack([*outputs], -1).flatten(-2))
        gate, factor = gate_and_factor(outputs)
        return act(gate.contiguous()) * factor

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        strays = (key[len(prefix) :] for key in state_dict if key.startswith(prefix) and ".lora_" in key)
        if any(
            f"{name_among_experts(key.partition('.lora_')[0])}." in self.codecs or not key[0].isdigit()
            for key in strays
        ):
            # peft would only warn.
            raise RuntimeError(f"the adapter changes {prefix[:-1]}, but packed experts take no adapter")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}"


class UnroutedExperts(PackedExperts):
    """Llama 4's, which each get a row for every token. Rows of zeros give zeros, so those are left out."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.view(self.num_experts, -1, hidden_states.shape[-1])
        experts = torch.arange(self.num_experts, device=rows.device).unsqueeze(1)
        chosen = experts.where(rows.any(2), self.num_experts).view(-1, 1)
        return super().forward(rows.flatten(0, 1), chosen, torch.ones_like(chosen, dtype=torch.float32))
