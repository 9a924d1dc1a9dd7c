"""Humming's grouped GEMM, on the benchmark's experts."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernels_py._formats.common import pack_nibbles
from kernels_py._tools.harness import formulas
from kernels_py._tools.harness.moe import rolled_products
from kernels_py._tools.harness.samples import Weights

_MIDDLE_CODE = 8


class HummingExperts:
    """As `Experts`, but without the zero points, which spares it some work."""

    def __init__(self, count: int, weights: Weights, dtype: torch.dtype, slot_counts: Sequence[int]) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        config, scales = {"dtype": "int4", "group_size": weights.group_size}, weights.scales.to(dtype)
        blank = HummingLayer(weights.n, weights.k, config, num_experts=count, torch_dtype=dtype)
        self._layer = blank.to(weights.device)
        stored = {"weight": pack_nibbles(weights.codes.T), "weight_scale": scales.T}
        self._layer.load_from_tensors(
            {
                name: torch.stack([t.roll(8 * expert, 0) for expert in range(count)])
                for name, t in stored.items()
            }
        )
        self._layer.transform()
        self.bytes_of_an_expert = sum(each.nbytes for each in self._layer.parameters()) // count
        self._dense = weights.expand(weights.codes, torch.full_like(weights.zeros, _MIDDLE_CODE), scales)
        # Its own default choices, less the ranges that are not timed: it would compile them all.
        self._choices = [
            [low, high, choice]
            for low, high, choice in get_heuristics_config(self._layer.humming_config, gemm_type="indexed")
            if any(low < slots <= high for slots in slot_counts)
        ]

    def copy(self) -> Any:
        twin = copy.copy(self._layer)
        held = self._layer._parameters
        twin._parameters = {name: each if each is None else each.data.clone() for name, each in held.items()}
        return twin

    def bind(self, layer: Any, x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        """A call on a copy, for `x` [T, 1, K] or [T, k, K]. It gives a row for each slot."""
        block = next(each["block_shape"][0] for low, high, each in self._choices if low < ids.numel() <= high)
        places, owners = formulas.align(ids, block)
        as_tensor = functools.partial(torch.tensor, dtype=torch.int32, device=ids.device)
        return functools.partial(
            layer,
            x.flatten(0, 1),
            sorted_ids=as_tensor(places),
            expert_ids=as_tensor(owners),
            num_tokens_padded=as_tensor(len(places)),
            top_k=ids.shape[1] // x.shape[1],
            compute_config=json.dumps({"gemm_type": "indexed"}),
            tuning_config=json.dumps(self._choices),
        )

    def expected(self, x: Tensor, ids: Tensor) -> Tensor:
        return rolled_products(x, self._dense, ids)
