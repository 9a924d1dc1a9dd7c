"""A mixture's packed experts, in place of transformers' two 3-D parameters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import StoredLayer, blaming
from kernels_py._gradients import needs_gradient
from kernels_py._layers.collectives import Team
from kernels_py._layers.weights import Weights, has_equal_runs, in_layout, join_columns, take_columns
from kernels_py._models.blocks import gated, is_silu
from kernels_py._models.packed import Held, Origin, PackedModule, Split
from kernels_py._models.skeleton import DOWN, GATE, UP
from kernels_py._ops.grouped import BLOCK_SIZE, awq_grouped_gemm
from kernels_py._ops.routing import MAX_EXPERTS, moe_align, most_blocks


class _Stack(Held):
    """A matrix of each expert, in the GEMM layout with a leading axis."""

    @classmethod
    def of(cls, count: int, matrix: Callable[[int], Weights]) -> "_Stack":
        first = matrix(0)
        stacks = {name: tensor.new_empty(count, *tensor.shape) for name, tensor in first.tensors.items()}
        for expert in range(count):
            for name, tensor in (matrix(expert) if expert else first).tensors.items():
                stacks[name][expert] = tensor
        return cls._holding(first._replace(tensors=stacks))

    def matrix(self, expert: int) -> Weights:
        weights = self._weights()
        return weights._replace(tensors={name: tensor[expert] for name, tensor in weights.tensors.items()})

    def multiply_by(self, expert: int, x: Tensor) -> Tensor:
        return self._multiply(x, [self.get_buffer(name)[expert] for name in self._weight_names])

    def multiply_slots(self, x: Tensor, shares: Tensor, routing: Sequence[Tensor], weighs: bool) -> Tensor:
        return awq_grouped_gemm(x, self.qweight, self.scales, self.qzeros, shares, *routing, weighs)


class PackedExperts(PackedModule):
    """Experts that the GEMM layout can hold run as one grouped product. Others, and training, take turns."""

    gate_up: _Stack | None
    down: _Stack | None

    def __init__(
        self, layers: Sequence[StoredLayer], act_fn: nn.Module, dtype: torch.dtype, team: Team | None
    ) -> None:
        """`layers` are the gate, up and down of each expert in turn."""
        origins = {
            ".".join(layer.name.split(".")[-2:]) + ".": Origin(
                layer, team and Split("rows" if index % 3 == DOWN else "columns", team)
            )
            for index, layer in enumerate(layers)
        }
        super().__init__(origins, dtype)
        self.num_experts, self.act_fn, self._team = len(layers) // 3, act_fn, team
        self.register_module("gate_up", None)
        self.register_module("down", None)
        self.apart = nn.ModuleList()

    def hold(self, weights: Sequence[Weights]) -> None:
        device = self.anchor.device

        def in_gemm(*indices: int) -> Weights:
            return join_columns([in_layout(weights[index].copied_to(device), "gemm") for index in indices])

        apart, gate_up, down = nn.ModuleList(), None, None
        if self.num_experts <= MAX_EXPERTS and _can_stack(weights):
            gate_up = _Stack.of(self.num_experts, lambda expert: in_gemm(3 * expert + GATE, 3 * expert + UP))
            down = _Stack.of(self.num_experts, lambda expert: in_gemm(3 * expert + DOWN))
        else:
            for origin, each in zip(self.origins.values(), weights, strict=True):
                with blaming(origin.stored.name):
                    apart.append(Held._holding(each.copied_to(device)))
        self.apart, self.gate_up, self.down, self.is_filled = apart, gate_up, down, True

    def weights(self) -> list[Weights]:
        if self.gate_up is None or self.down is None:
            return [layer._weights() for layer in self.apart if isinstance(layer, Held)]
        layout, inner = next(iter(self.origins.values())).stored.layout, self.down.in_features
        return [
            in_layout(matrix, layout)
            for expert in range(self.num_experts)
            for matrix in (
                *(take_columns(self.gate_up.matrix(expert), start, inner) for start in (0, inner)),
                self.down.matrix(expert),
            )
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, shares = hidden_states.to(self.activation_dtype), top_k_weights.float()
        if self._team:
            x, shares = self._team.fan_out(x), self._team.fan_out(shares)
        if self.gate_up is None or needs_gradient(x, shares):
            y = self._in_turns(x, top_k_index, shares)
        else:
            y = self._at_once(x, top_k_index, shares)
        return (self._team.add_up(y) if self._team else y).to(hidden_states.dtype)

    def _at_once(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        assert self.gate_up is not None
        assert self.down is not None
        slots = chosen.numel()
        blocks = most_blocks(slots, self.num_experts, BLOCK_SIZE)
        routing = [x.new_full([BLOCK_SIZE * blocks], slots, dtype=torch.int32)]
        routing += [routing[0].new_empty(blocks), routing[0].new_empty(1)]
        moe_align(chosen, self.num_experts, BLOCK_SIZE, *routing)
        inner = self._gated(self.gate_up.multiply_slots(x.unsqueeze(1), shares, routing, False))
        return self.down.multiply_slots(inner, shares, routing, True).sum(1)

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
        gate, up, down = (self.apart[3 * expert + role] for role in (GATE, UP, DOWN))
        y: Tensor = down(self.act_fn(gate(x)) * up(x))
        return y

    def _gated(self, both: Tensor) -> Tensor:
        if is_silu(self.act_fn) and not needs_gradient(both):
            return gated(both)
        gate, up = both.chunk(2, -1)
        inner: Tensor = self.act_fn(gate) * up
        return inner

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if any(key.startswith(prefix) and ".lora_" in key for key in state_dict):  # peft would only warn
            raise RuntimeError(f"the adapter changes {prefix[:-1]}, but packed experts take no adapter")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}"


def _can_stack(weights: Sequence[Weights]) -> bool:
    """The GEMV layouts' padding and offsets might not come back from GEMM's bit for bit."""
    kinds = {
        (index % 3 == DOWN, each.group_size, each.tensors.get("scales", torch.empty(0)).dtype)
        for index, each in enumerate(weights)
    }
    return len(kinds) == 2 and all(
        each.layout in ("gemm", "gptq") and has_equal_runs(each) for each in weights
    )
