"""A random MoE layer, and the routing tensors as clients make them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

import awq_ext
from kernels_py._tools.harness import formulas
from kernels_py._tools.harness.samples import Gemm, Weights

BLOCK_SIZE = 16

Copy = TypeVar("Copy")


class Choice(NamedTuple):
    """The outputs of topk_softmax."""

    weights: torch.Tensor
    ids: torch.Tensor
    indices: torch.Tensor

    @classmethod
    def blank(cls, logits: torch.Tensor, k: int) -> "Choice":
        ids = logits.new_empty(len(logits), k, dtype=torch.int32)
        return cls(logits.new_empty(len(logits), k), ids, torch.empty_like(ids))


class Routing(NamedTuple):
    """The outputs of moe_alig_block_size."""

    places: torch.Tensor
    experts: torch.Tensor
    padded: torch.Tensor

    @classmethod
    def blank(cls, ids: torch.Tensor, experts: int) -> "Routing":
        slots = ids.numel()
        places = ids.new_full((slots + experts * (BLOCK_SIZE - 1),), slots, dtype=torch.int32)
        return cls(places, places.new_zeros(slots + experts), places.new_zeros(1))

    @classmethod
    def expected(cls, ids: torch.Tensor, experts: int) -> "Routing":
        routing = cls.blank(ids, experts)
        places, owners = formulas.align(ids, BLOCK_SIZE)
        for tensor, values in zip(routing, (places, owners, [len(places)]), strict=True):
            tensor[: len(values)] = torch.tensor(values)
        return routing


class Experts:
    """Expert e is `weights` with its columns rolled by 8 e, so that one dense matrix checks them all."""

    def __init__(self, count: int, weights: Weights, scale_dtype: torch.dtype = torch.float16) -> None:
        self.count, self.dense = count, weights.dense
        self.tensors = [
            torch.stack([tensor.roll(step * expert, 1) for expert in range(count)])
            for tensor, step in zip(Gemm(weights, scale_dtype).tensors, (1, 8, 1), strict=True)
        ]

    def expected(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """[T, k, N] in float32, for `x` [T, 1, K] or [T, k, K]."""
        return rolled_products(x, self.dense, ids)


def rolled_products(x: torch.Tensor, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    n = dense.shape[1]
    columns = (torch.arange(n, device=ids.device) - 8 * ids[..., None]) % n
    return (x.float() @ dense).expand(columns.shape).gather(2, columns)


def grouped_gemm(
    x: torch.Tensor, tensors: Sequence[torch.Tensor], weights: torch.Tensor, routing: Routing, weighted: bool
) -> torch.Tensor:
    qweight, scales, qzeros = tensors
    return awq_ext.grouped_gemm_forward(x, qweight, scales, qzeros, weights, *routing, weighted, 8)


def rotation(experts: Experts, ids: torch.Tensor) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
    return rotation_of(lambda: [tensor.clone() for tensor in experts.tensors], experts.count, ids)


def rotation_of(
    copy: Callable[[], Copy], count: int, ids: torch.Tensor
) -> Iterator[tuple[Copy, torch.Tensor]]:
    """Endless pairs of weights and renamed `ids`. Each reads as many experts, and none read before."""
    active, ranks = ids.unique(return_inverse=True)
    generator = torch.Generator(ids.device).manual_seed(0)
    while True:
        weights = copy()
        names = torch.randperm(count, generator=generator, device=ids.device)
        for first in range(0, count - len(active) + 1, len(active)):
            yield weights, names[first + ranks]
