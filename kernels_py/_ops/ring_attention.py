"""A decoder's attention in one call: it norms, rotates and stores the new tokens, and attends for each.

q is [B, Tq, H, D], and k and v are [B, Tq, Hkv, D]. Position p of a sample lies at p % T in `keys` and
`values` [B, Hkv, T, D]. The new tokens' positions begin at `lengths`, which the caller advances. A token sees
itself and earlier positions: at most `window` in all, none before `starts`, and none that is overwritten.
"""

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES, expect_dtype, expect_on_device_of, expect_tensor, reject
from kernels_py._formats import fp8
from kernels_py._ops.attention import attend, check_caches, check_optional, check_query
from kernels_py._ops.define import define
from kernels_py._runtime import cpu
from kernels_py._runtime.native import extensions

_LONGEST = 2**30
_MOST_CPU_TOKENS = 8  # the kernel sweeps the cache for each, so torch's matmuls win beyond


def _expect_both_or_neither(name: str, tensor: Tensor | None, other_name: str, other: Tensor | None) -> None:
    if (tensor is None) != (other is None):
        expected, got = ("None", "a tensor") if other is None else ("a tensor", "None")
        reject(name, f"{expected}, like {other_name}", got)


def _output(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    is_interleaved: bool,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    eps: float,
    adds_one: bool,
) -> Tensor:
    expect_on_device_of("q", q, k=k, v=v, keys=keys, values=values, starts=starts, lengths=lengths)
    expect_dtype("q", q, FLOAT_DTYPES)
    if q.dim() != 4:
        reject("q", "shape [B, Tq, H, D]", list(q.shape))
    check_query(q, None, None, softcap, sinks)
    check_caches(q, keys, values)
    batch, tokens, _, size = q.shape
    if keys.shape[2] < max(1, tokens):
        reject("keys", "room for the new tokens", keys.shape[2])
    expect_tensor("k", k, q.dtype, [batch, tokens, keys.shape[1], size])
    expect_tensor("v", v, q.dtype, k.shape)
    expect_tensor("starts", starts, torch.int64, [batch])
    expect_tensor("lengths", lengths, torch.int64, [batch])
    if window < 1:
        reject("window", "1 or more", window)
    _expect_both_or_neither("sin", sin, "cos", cos)
    if cos is not None and sin is not None:
        expect_on_device_of("q", q, cos=cos, sin=sin)
        expect_dtype("cos", cos, [q.dtype, torch.float32])
        if (
            cos.dim() != 3
            or cos.shape[0] not in (1, batch)
            or cos.shape[1] != tokens
            or 2 * cos.shape[2] > size
        ):
            reject("cos", "shape [B or 1, Tq, at most D / 2]", list(cos.shape))
        expect_tensor("sin", sin, cos.dtype, cos.shape)
    _expect_both_or_neither("k_gain", k_gain, "q_gain", q_gain)
    check_optional("q_gain", q_gain, q.dtype, size, q)
    check_optional("k_gain", k_gain, q.dtype, size, q)
    return q.new_empty(q.shape)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """A float32 copy of [B, Tq, H, D]. Pairs are neighbours, or lie in the two halves of what is rotated."""
    wide, cos, sin = heads.to(torch.float32, copy=True), cos[:, :, None], sin[:, :, None]
    part = wide[..., : 2 * cos.shape[-1]]
    a, b = (part[..., 0::2], part[..., 1::2]) if is_interleaved else part.tensor_split(2, -1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return wide


def _suits_the_cpus_kernel(q: Tensor, keys: Tensor, values: Tensor) -> bool:
    return (
        cpu.serves(q)
        and q.shape[1] <= _MOST_CPU_TOKENS
        and q.shape[3] % 16 == 0
        and keys.dtype == q.dtype
        and keys.stride(3) == values.stride(3) == 1
    )


@torch.no_grad()
def _fill(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    is_interleaved: bool,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    eps: float,
    adds_one: bool,
) -> Tensor:
    def prepared(heads: Tensor, gain: Tensor | None) -> Tensor:
        wide = heads.float().contiguous()
        if gain is not None:
            wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (gain.float() + adds_one)
        return wide if cos is None or sin is None else rotated(wide, cos, sin, is_interleaved)

    if out.numel() == 0:
        return out
    capacity = keys.shape[2]
    if _suits_the_cpus_kernel(q, keys, values):
        angles = (None if each is None else each.expand(len(q), -1, -1) for each in (cos, sin))
        inputs = (cpu.apart(each, keys, values) for each in (q, k, v, sinks, *angles, q_gain, k_gain))
        starts, lengths = (cpu.apart(each.contiguous(), keys, values) for each in (starts, lengths))
        places = cpu.widest(), starts.data_ptr(), lengths.data_ptr()
        sizes = *q.shape, keys.shape[1], capacity, window, 0 if cos is None else cos.shape[2]
        options = scale, softcap, eps, is_interleaved, adds_one
        cpu.call("attend", (out, keys, values, *inputs), (starts, lengths), *places, *sizes, *options)
        return out
    own = lengths.clamp(0, _LONGEST)[:, None] + torch.arange(q.shape[1], device=q.device)
    q, k, v = prepared(q, q_gain), prepared(k, k_gain).to(k.dtype), v.clone()
    for ring, new in (keys, k), (values, v):
        place = torch.arange(len(q), device=q.device)[:, None], own % capacity
        ring.transpose(1, 2)[place] = fp8.encode(new) if ring.dtype == torch.uint8 else new
    used = min(capacity, int(own.max()) + 1) if q.is_cpu else capacity  # elsewhere that would be a sync
    newest = own[:, -1:]
    positions = (newest - (newest - torch.arange(used, device=q.device)) % capacity)[:, None]
    ages = own[:, :, None] - positions
    is_padding = (positions < starts.clamp(0, _LONGEST)[:, None, None]) & (ages != 0)
    is_ignored = (ages < 0) | (ages >= window) | is_padding
    held = keys[:, :, :used], values[:, :, :used]
    return out.copy_(attend(q, *held, ages, is_ignored, None, scale, softcap, sinks))


ring_attention = define(
    "ring_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor starts, "
    "Tensor lengths, int window, float scale, float softcap, Tensor? sinks, Tensor? cos, Tensor? sin, "
    "bool is_interleaved, Tensor? q_gain, Tensor? k_gain, float eps, bool adds_one) -> Tensor",
    extensions["_awq_ft_ext"],
    _output,
    _fill,
)
