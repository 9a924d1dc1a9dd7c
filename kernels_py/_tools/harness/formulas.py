"""Float64 formulas that `check` and `bench` compare with. They share no code with the ops."""

import math

import torch

ROTARY_BASE = 10000.0


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.double().chunk(2, -1)
    return gate * gate.sigmoid() * up


def cos_sin(positions: torch.Tensor, rotary_dim: int) -> torch.Tensor:
    """For each position, the cosines and then the sines."""
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=positions.device) / rotary_dim
    angles = positions[..., None] / ROTARY_BASE**exponents
    return torch.cat([angles.cos(), angles.sin()], -1)


def rotate(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """`heads` [..., H, D] in the NeoX style, by `turns` [..., R] from `cos_sin`."""
    cos, sin = turns.double().unsqueeze(-2).chunk(2, -1)
    half = cos.shape[-1]
    a, b, rest = heads.double().tensor_split([half, 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def attention(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`q` [B, H, D] over all of `keys` and `values` [B, Hkv, T, D]."""
    scores: torch.Tensor = (
        q.double().unflatten(1, (keys.shape[1], -1)) @ keys.double().mT / math.sqrt(q.shape[-1])
    )
    return (scores.softmax(-1) @ values.double()).flatten(1, 2)


def top_k(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and the ids."""
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    return logits.double().softmax(-1).gather(1, ids), ids


def align(ids: torch.Tensor, block_size: int) -> tuple[list[int], list[int]]:
    """The slots by expert, padded to whole blocks with the number of slots, and each block's expert."""
    slots_of: dict[int, list[int]] = {}
    for slot, expert in enumerate(ids.flatten().tolist()):
        slots_of.setdefault(expert, []).append(slot)
    places: list[int] = []
    experts: list[int] = []
    for expert, slots in sorted(slots_of.items()):
        places += slots + [ids.numel()] * (-len(slots) % block_size)
        experts += [expert] * (len(places) // block_size - len(experts))
    return places, experts
