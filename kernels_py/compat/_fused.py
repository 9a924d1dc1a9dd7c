"""ExLlama's three fused steps of a decoder layer. None needs `lora_temp`, which is scratch in ExLlama."""

import torch
from torch import Tensor

from kernels_py._base.arguments import reject
from kernels_py._ops.activation import silu_and_mul
from kernels_py._ops.copy_kv import copy_kv
from kernels_py._ops.norm import rms_norm
from kernels_py._ops.rotary import rotary_neox
from kernels_py.compat._dense import expect_activations, expect_head_dim, expect_like_x, expect_tables
from kernels_py.compat._in_place import writes
from kernels_py.compat._projection import Projection


def _width_of(x: Tensor) -> int:
    expect_activations(x)
    if x.dim() == 0:
        reject("x", "shape [..., C]", [])
    return x.shape[-1]


def _normalized(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    expect_like_x("rms_norm_weight", weight, x, x.shape[-1:])
    if not epsilon >= 0:
        reject("epsilon", "0 or more", epsilon)
    normed = x.new_empty(x.shape)
    rms_norm(x, weight, epsilon, normed)
    return normed


def _rotary_table(sin: Tensor, cos: Tensor, rows: slice) -> Tensor:
    """Those rows as the op takes them. ExLlama's hold each angle twice."""
    halves = [table[0, 0, rows, : table.shape[3] // 2] for table in (cos, sin)]
    return torch.cat(halves, -1, out=torch.empty_like(sin[0, 0, rows]))  # autocast skips an op with `out`


@writes("query_states", "key_states", "value_states", "key_cache", "value_cache")
def q4_attn(
    x: Tensor,
    rms_norm_weight: Tensor,
    epsilon: float,
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    q_proj: int,
    k_proj: int,
    v_proj: int,
    sin: Tensor,
    cos: Tensor,
    q_len: int,
    past_len: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    key_cache: Tensor,
    value_cache: Tensor,
    max_seq_len: int,
    q_a: Tensor | None,
    q_b: Tensor | None,
    k_a: Tensor | None,
    k_b: Tensor | None,
    v_a: Tensor | None,
    v_b: Tensor | None,
    lora_temp: Tensor | None,
    /,
) -> None:
    """Projects the RMS norm of x [B, q_len, C] into the three states, and fills the caches. x is unchanged.

    The queries are [B, q_len, num_heads * head_dim], and the keys and values have `num_kv_heads` heads.
    Queries and keys are rotated. `sin` and `cos` have the shape that `rope_` takes, but only the first half
    of each row is read, since ExLlama repeats it in the second.

    Each cache is [B or more, num_kv_heads, max_seq_len, head_dim], and its first B sequences get the keys or
    values from position `past_len`. The caller computes the attention.
    """
    width = _width_of(x)
    if x.dim() != 3 or x.shape[1] != q_len:
        reject("x", f"shape [B, {q_len}, C]", list(x.shape))
    batch = x.shape[0]
    expect_head_dim(head_dim)
    steps = (
        ("query_states", query_states, Projection("q_proj", q_proj, q_a, q_b, x), num_heads),
        ("key_states", key_states, Projection("k_proj", k_proj, k_a, k_b, x), num_kv_heads),
        ("value_states", value_states, Projection("v_proj", v_proj, v_a, v_b, x), num_kv_heads),
    )
    for name, states, projection, heads in steps:
        projection.expect_features(width, heads * head_dim)
        expect_like_x(name, states, x, (batch, q_len, projection.n))
    expect_tables(sin, cos, x, [x.dtype], past_len, q_len, head_dim)
    for name, cache in ("key_cache", key_cache), ("value_cache", value_cache):
        sequences = cache.shape[0] if isinstance(cache, Tensor) and cache.dim() == 4 else batch
        expect_like_x(name, cache, x, (max(sequences, batch), num_kv_heads, max_seq_len, head_dim))
    if past_len + q_len > max_seq_len:
        reject("past_len", f"room for {q_len} tokens in a cache of {max_seq_len}", past_len)

    rows = slice(past_len, past_len + q_len)
    table, normed = _rotary_table(sin, cos, rows), _normalized(x, rms_norm_weight, epsilon)
    keys, values = (
        states.unflatten(2, (num_kv_heads, head_dim)).transpose(1, 2) for states in (key_states, value_states)
    )
    for _, states, projection, _ in steps:
        projection.apply(normed, states)
    positions = torch.arange(q_len, device=x.device).expand(batch, q_len)
    rotary_neox(positions, query_states, key_states, head_dim, table)
    copy_kv(keys, values, key_cache[:batch, :, rows], value_cache[:batch, :, rows])


@writes("x")
def q4_attn_2(
    x: Tensor,
    attn_output: Tensor,
    o_proj: int,
    o_a: Tensor | None,
    o_b: Tensor | None,
    lora_temp: Tensor | None,
    /,
) -> None:
    """Adds the projection of attn_output [..., K] to x [..., C]."""
    width = _width_of(x)
    projection = Projection("o_proj", o_proj, o_a, o_b, x)
    projection.expect_features(projection.k, width)
    expect_like_x("attn_output", attn_output, x, (*x.shape[:-1], projection.k))
    projection.apply(attn_output, x, adds=True)


@writes("x")
def q4_mlp(
    x: Tensor,
    rms_norm_weight: Tensor,
    epsilon: float,
    gate: int,
    up: int,
    down: int,
    gate_a: Tensor | None,
    gate_b: Tensor | None,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    lora_temp: Tensor | None,
    /,
) -> None:
    """Adds down(silu(gate(h)) * up(h)) to x [..., C], where h is its norm."""
    width = _width_of(x)
    gate_proj = Projection("gate", gate, gate_a, gate_b, x)
    up_proj = Projection("up", up, up_a, up_b, x)
    down_proj = Projection("down", down, down_a, down_b, x)
    inner = gate_proj.n
    gate_proj.expect_features(width, inner)
    up_proj.expect_features(width, inner)
    down_proj.expect_features(inner, width)

    normed = _normalized(x, rms_norm_weight, epsilon).view(-1, width)
    # The epilogue's gate needs the two matrices interleaved, which would be a second copy of them.
    gate_up, gated = x.new_empty(len(normed), 2 * inner), x.new_empty(len(normed), inner)
    gate_proj.apply(normed, gate_up[:, :inner])
    up_proj.apply(normed, gate_up[:, inner:])
    silu_and_mul(gate_up, gated)
    down_proj.apply(gated, x, adds=True)
