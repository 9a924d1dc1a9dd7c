"""An MoE layer's packed experts, in place of transformers' two 3-D parameters."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._base.gradients import needs_gradient
from kernels_py._checkpoints.layer import StoredLayer, blaming
from kernels_py._formats.weights import Weights, in_layout, join_columns, take_columns
from kernels_py._hf.modules.blocks import gated, is_silu
from kernels_py._hf.modules.packed import InnerLinear, LayerCodec, PackedModule, Split
from kernels_py._hf.modules.stack import Stack, layout_in_a_stack
from kernels_py._hf.survey.stacking import DOWN, roles_of
from kernels_py._hf.survey.survey import DenseProjection, name_among_experts
from kernels_py._nn.collectives import ProcessGroup
from kernels_py._ops.grouped import BLOCK_SIZE
from kernels_py._ops.routing import MAX_EXPERTS, blank_routing, moe_align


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


class PackedExperts(PackedModule):
    """Experts that a stack can hold run as one grouped GEMM. Others, and training, take turns."""

    gate_up: Stack | None  # only up, where the experts have no gate
    down: Stack | None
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
        self._per_expert, self.num_experts = len(roles), len(layers) // len(roles)
        self.act_fn, self._process_group = original._modules.get("act_fn") or OwnGate(original), process_group
        self.register_module("gate_up", None)
        self.register_module("down", None)
        self.apart = nn.ModuleDict()  # by index among the projections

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
        if self.gate_up is None:
            return self._held_apart(codec)._weights()
        return in_layout(self._in_stack(codec), codec.stored.layout)

    def hold(self, changes: Mapping[LayerCodec, Weights]) -> None:
        if self.apart:
            for codec, weights in changes.items():
                self._held_apart(codec)._become(self._alone(codec, weights))
        elif self.gate_up is not None and all(
            _kind(w) == _kind(self._in_stack(codec)) for codec, w in changes.items()
        ):
            for codec, weights in changes.items():
                with torch.inference_mode():  # which may write to either kind of tensor
                    for name, tensor in self._for_a_stack(weights).tensors.items():
                        self._in_stack(codec).tensors[name].copy_(tensor)
        else:
            if self.gate_up is not None:
                self.gate_up._expect_no_graph()
            self._arrange([changes.get(codec) or self.weights_of(codec) for codec in self._index_of])

    def _arrange(self, weights: Sequence[Weights]) -> None:
        step, apart, gate_up, down = self._per_expert, nn.ModuleDict(), None, None

        def joined(start: int, stop: int) -> Weights:
            return join_columns([self._for_a_stack(each) for each in weights[start:stop]])

        if self.num_experts <= MAX_EXPERTS and len(weights) == len(self._names) and _can_stack(weights, step):
            gate_up = Stack.of(
                self.num_experts, lambda expert: joined(step * expert, step * (expert + 1) - 1)
            )
            down = Stack.of(
                self.num_experts, lambda expert: joined(step * (expert + 1) - 1, step * (expert + 1))
            )
        else:
            for (codec, index), each in zip(self._index_of.items(), weights, strict=True):
                apart[str(index)] = self._alone(codec, each)
        self.apart, self.gate_up, self.down, self.is_filled = apart, gate_up, down, True

    def _for_a_stack(self, weights: Weights) -> Weights:
        return in_layout(weights.copied_to(self.anchor.device), str(layout_in_a_stack(weights)))

    def _alone(self, codec: LayerCodec, weights: Weights) -> InnerLinear:
        with blaming(codec.stored.name):
            return InnerLinear._holding(weights.copied_to(self.anchor.device))

    def _held_apart(self, codec: LayerCodec) -> InnerLinear:
        held = self.apart[str(self._index_of[codec])]
        assert isinstance(held, InnerLinear)
        return held

    def _in_stack(self, codec: LayerCodec) -> Weights:
        """Views."""
        assert self.gate_up is not None
        assert self.down is not None
        expert, place = divmod(self._index_of[codec], self._per_expert)
        if place == self._per_expert - 1:
            return self.down.matrix(expert)
        inner = self.down.in_features
        return take_columns(self.gate_up.matrix(expert), place * inner, inner)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, shares = hidden_states.to(self.activation_dtype), top_k_weights.float()
        if self._process_group:
            x, shares = self._process_group.fan_out(x), self._process_group.fan_out(shares)
        if self._modules["gate_up"] is None or needs_gradient(x, shares):
            y = self._in_turns(x, top_k_index, shares)
        else:
            routing = blank_routing(top_k_index, self.num_experts, BLOCK_SIZE)
            y = self.of_slots(x, top_k_index, shares, routing, True).sum(1)
        return (self._process_group.add_up(y) if self._process_group else y).to(hidden_states.dtype)

    def of_slots(
        self, x: Tensor, chosen: Tensor, shares: Tensor, routing: list[Tensor], weighs: bool
    ) -> Tensor:
        """[T, k, N], by two grouped GEMMs."""
        stacks: dict[str, Any] = self._modules
        moe_align(chosen, self.num_experts, BLOCK_SIZE, *routing)
        inner = self._gated(stacks["gate_up"].multiply_slots(x.unsqueeze(1), chosen, shares, routing, False))
        y: Tensor = stacks["down"].multiply_slots(inner, chosen, shares, routing, weighs)
        return y

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_turns(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        slots = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.num_experts).tolist()
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert, taken in itertools.islice(enumerate(slots.split(counts)), self.num_experts):
            if len(taken):
                tokens = taken // chosen.shape[1]
                total.index_add_(0, tokens, self._one(expert, x[tokens]) * shares.flatten()[taken, None])
        return total.to(x.dtype)

    def _one(self, expert: int, x: Tensor) -> Tensor:
        if self.gate_up is not None and self.down is not None:
            return self.down.multiply_by(expert, self._gated(self.gate_up.multiply_by(expert, x)))
        *first, down = (
            self.apart[str(index)] if str(index) in self.apart else self.get_submodule(self._names[index])
            for index in range(self._per_expert * expert, self._per_expert * (expert + 1))
        )
        y: Tensor = down(self._gated(torch.cat([projection(x) for projection in first], -1)))
        return y

    def _gated(self, both: Tensor) -> Tensor:
        inner: Tensor
        if self._per_expert == 2:
            inner = self.act_fn(both)
        elif isinstance(self.act_fn, OwnGate):
            inner = self.act_fn(torch.stack(both.chunk(2, -1), -1).flatten(-2))
        elif is_silu(self.act_fn, both) and not needs_gradient(both):
            inner = gated(both)
        else:
            gate, up = both.chunk(2, -1)
            inner = self.act_fn(gate) * up
        return inner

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


def _kind(weights: Weights) -> tuple[str | None, int, torch.dtype | None]:
    layout = layout_in_a_stack(weights)
    return layout, weights.group_size, weights.tensors["scales"].dtype if layout else None


def _can_stack(weights: Sequence[Weights], per_expert: int) -> bool:
    kinds = {(*_kind(each), index % per_expert == per_expert - 1) for index, each in enumerate(weights)}
    return len(kinds) == 2 and all(layout for layout, *_ in kinds)
