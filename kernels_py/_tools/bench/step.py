"""A whole decoding step of Llama-3-8B's shape, built from our kernels and replayed as one graph."""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import kernels_py
from kernels_py import QuantLinear
from kernels_py._base.arguments import resolve_group_size
from kernels_py._formats.registry import INT4_LAYOUTS
from kernels_py._ops.dense_gemv import dense_gemv
from kernels_py._ops.ring_attention import ring_attention
from kernels_py._ops.sample import sample
from kernels_py._tools.bench import measure
from kernels_py._tools.bench.model import MOST_ERROR, SHAPE
from kernels_py._tools.bench.tables import print_table
from kernels_py._tools.harness import formulas, options, timing
from kernels_py._tools.harness.samples import Weights

LAYOUTS, BATCHES = ("gemm", "gptq"), (1, 16, 64)
PROMPT, STEPS, CAPACITY = 128, 256, 512
EPS = 1e-5
GAIN = 0.5  # of the norms; it keeps the scores small, so that rounding errors do not grow from block to block


def _layer(weights: Weights, layout: str) -> QuantLinear:
    record, size = INT4_LAYOUTS[layout], weights.group_size
    layer = QuantLinear(weights.k, weights.n, False, layout=layout, group_size=size, device=weights.device)
    layer.load_state_dict(
        record.named(record.pack(weights.codes, weights.scales, weights.zeros), weights.k, size)
    )
    return layer


class Decoder:
    """Every block has its own copy of the same random weights."""

    def __init__(self, layout: str, group_size: int, dtype: torch.dtype, device: torch.device) -> None:
        hidden, inner = SHAPE["hidden_size"], SHAPE["intermediate_size"]
        self.heads = [SHAPE["num_attention_heads"], *[SHAPE["num_key_value_heads"]] * 2]  # of q, k and v
        self.head_size = hidden // self.heads[0]
        shapes = (
            (hidden, sum(self.heads) * self.head_size),
            (hidden, hidden),
            (hidden, 2 * inner),
            (inner, hidden),
        )
        weights = [Weights(k, n, resolve_group_size(group_size, k), device) for k, n in shapes]
        self.dense = [each.dense for each in weights]
        block = [_layer(each, layout) for each in weights]
        self.blocks = [copy.deepcopy(block) for _ in range(SHAPE["num_hidden_layers"])]
        self.draw = functools.partial(torch.randn, dtype=dtype, device=device)
        self.embedding, self.head = (self.draw(SHAPE["vocab_size"], hidden) for _ in range(2))
        self.gain = self.draw(hidden).fill_(GAIN)
        self.turns = formulas.cos_sin(torch.arange(CAPACITY, device=device), self.head_size).float()
        self.greedy = self.turns.new_zeros(4)

    def start(self, batch: int) -> None:
        """After a random prompt."""
        self.tokens = torch.arange(batch, device=self.gain.device)
        self.starts, self.statuses = torch.zeros_like(self.tokens), torch.zeros_like(self.tokens)
        self.lengths = torch.full_like(self.tokens, PROMPT)
        self.caches = [
            self.draw(2, batch, self.heads[1], CAPACITY, self.head_size).unbind() for _ in self.blocks
        ]

    def step(self) -> None:
        norm = functools.partial(kernels_py.rms_norm, weight=self.gain, eps=EPS)
        rotation = *self.turns[self.lengths, None].chunk(2, -1), False
        options = (
            self.starts,
            self.lengths,
            CAPACITY,
            self.head_size**-0.5,
            0,
            None,
            *rotation,
            None,
            None,
            0,
            False,
        )
        x = self.embedding[self.tokens]
        for (qkv, o, gate_up, down), cache in zip(self.blocks, self.caches, strict=True):
            heads = (each[:, None] for each in self._split(qkv(norm(x))))
            x = o(ring_attention(*heads, *cache, *options).flatten(1), residual=x)
            x = down(gate_up(norm(x), gate="silu"), residual=x)
        x = norm(x)
        self.logits = dense_gemv(x[0], self.head, False)[None] if len(x) == 1 else x @ self.head.T
        sample(self.logits, self.greedy, self.starts, self.starts[:0], self.tokens, self.statuses)
        self.lengths.add_(1)

    def expected_logits(self) -> Tensor:
        """Of the next step."""
        qkv, o, gate_up, down = (each.double() for each in self.dense)
        x, length = self.embedding[self.tokens].double(), int(self.lengths[0])
        turns = formulas.cos_sin(self.lengths, self.head_size)
        for cache in self.caches:
            q, k, v = self._split(formulas.rms_norm(x, self.gain, EPS) @ qkv)
            pairs = zip(cache, (formulas.rotate(k, turns), v), strict=True)
            context = (torch.cat([old[:, :, :length], new[:, :, None]], 2) for old, new in pairs)
            x = x + formulas.attention(formulas.rotate(q, turns), *context).flatten(1) @ o
            both = formulas.rms_norm(x, self.gain, EPS) @ gate_up
            x = x + formulas.silu_and_mul(torch.cat([both[:, 0::2], both[:, 1::2]], 1)) @ down
        return formulas.rms_norm(x, self.gain, EPS).float() @ self.head.float().T

    def _split(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.view(len(joined), -1, self.head_size).split_with_sizes(self.heads, 1)


def prepare(arguments: argparse.Namespace) -> Callable[[torch.device], None]:
    for name in "hidden_size", "intermediate_size":
        resolve_group_size(arguments.group_size, SHAPE[name])
    return functools.partial(_report, arguments.group_size, options.DTYPES[arguments.dtype])


def _report(group_size: int, dtype: torch.dtype, device: torch.device) -> None:
    def rates(layout: str) -> list[float]:
        decoder = Decoder(layout, group_size, dtype, device)
        return [_tokens_a_second(decoder, batch) for batch in BATCHES]

    columns = [(f"batch {batch}", 0) for batch in BATCHES]
    print_table("Tokens a second", columns, {layout: rates(layout) for layout in LAYOUTS})


def _tokens_a_second(decoder: Decoder, batch: int) -> float:
    decoder.start(batch)
    replay = timing.captured(decoder.step)
    expected = decoder.expected_logits()
    replay()
    measure.require_close(
        decoder.logits, expected, f"from a step at batch {batch}", MOST_ERROR[decoder.gain.dtype]
    )
    if not decoder.tokens.equal(decoder.logits.argmax(-1)):
        raise RuntimeError(f"wrong result: a step at batch {batch} chose other tokens than the best")

    def decode() -> None:
        decoder.lengths.fill_(PROMPT)
        for _ in range(STEPS):
            replay()

    return batch * STEPS / timing.wall_us(decode) * 1e6
