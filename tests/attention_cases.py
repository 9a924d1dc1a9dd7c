"""Attention calls on random data, and their float64 oracle."""

import contextlib
import itertools
import math

import pytest
import torch

import awq_ft_ext
import kernels_py
from kernels_py._ops.attention import decode_attention
from support import BF16, FP16, UNIT_ROUNDOFF

FP32 = torch.float32
FLOATS = {"fp16": FP16, "bf16": BF16, "fp32": FP32}
ROUNDOFF = UNIT_ROUNDOFF | {FP32: 2.0**-24}
FP16_UNDERFLOW = 2.0**-25  # half the step between subnormals
each_float = pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)

# What the bytes 0x00 to 0x7F mean. Those from 0x80 are their negatives.
FP8_FINITE = [m * 2.0**-16 if e == 0 else (4 + m) * 2.0 ** (e - 17) for e in range(31) for m in range(4)]
FP8_MAGNITUDES = [*FP8_FINITE, math.inf, math.nan, math.nan, math.nan]


def fp8_values(codes):
    table = torch.tensor(FP8_MAGNITUDES, dtype=torch.float64, device=codes.device)
    return torch.cat([table, -table])[codes.long()]


def fp8_codes(x):
    """The nearest finite value by search, and on a tie the even code."""
    finite = torch.tensor(FP8_FINITE, dtype=torch.float64, device=x.device)
    midpoints, magnitude = (finite[:-1] + finite[1:]) / 2, x.double().abs().contiguous()
    down, up = (torch.bucketize(magnitude, midpoints, right=right) for right in (False, True))
    codes = torch.where(down % 2 == 0, down, up) + 128 * x.signbit()
    return codes.masked_fill(x.isnan(), 0x7F).to(torch.uint8)


def bits(tensor):
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def whole_storage(tensor):
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0)


def with_copied_storage(tensor):
    return whole_storage(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def poison(shape, like):
    """All ones: NaN in every float format, and -1 as an integer."""
    tensor = like.new_empty(shape)
    bits(tensor).fill_(255 if like.dtype == torch.uint8 else -1)
    return tensor


def shifted(tensor, by=1):
    return poison(tensor.numel() + 2 * by, tensor)[by:-by].view(tensor.shape).copy_(tensor)


def padded(tensor, axis, by):
    shape = list(tensor.shape)
    shape[axis] += by
    return poison(shape, tensor).narrow(axis, 0, tensor.shape[axis]).copy_(tensor)


def swapped(tensor, first, second):
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def spaced(tensor):
    return poison((*tensor.shape, 2), tensor)[..., 0].copy_(tensor)


# The same values elsewhere in memory, amid poison. These keep the last axis contiguous.
ROW_LAYOUTS = {
    "amid-poison": lambda t: shifted(t, 64),
    "shifted-1": shifted,
    "shifted-4": lambda t: shifted(t, 4),
    "rows-padded-1": lambda t: padded(t, -1, 1),
    "rows-padded-8": lambda t: padded(t, -1, 8),
    "rows-padded-16": lambda t: padded(t, -1, 16),
    "spare-positions": lambda t: padded(t, -2, 5),
    "spare-heads": lambda t: padded(t, 1, 1),
    "positions-outside-heads": lambda t: swapped(t, 1, -2),
    "heads-outside-batch": lambda t: swapped(t, 0, 1),
}
LAYOUTS = ROW_LAYOUTS | {"spaced": spaced, "transposed": lambda t: swapped(t, -1, -2)}


@contextlib.contextmanager
def poisoning_new_memory():
    """In this mode torch fills what it allocates with NaN: outputs, and the kernels' workspace."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_within(got, expected, bound, context=""):
    is_wrong = ~((got.double() - expected).abs() <= bound)
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        pytest.fail(
            f"{context}: {int(is_wrong.sum())} of {is_wrong.numel()} are wrong, first {at}: "
            f"{float(got[at])} for {float(expected[at])} within {float(bound[at]):.3g}"
        )


def assert_attention(
    got,
    q,
    keys,
    values,
    ages,
    counts,
    slopes=None,
    scale=None,
    q_error=0.0,
    context="",
    softcap=None,
    sinks=None,
):
    """Against float64. Position j of sample b counts if `ages[b, j]` is in 0..counts[b] - 1.

    The bound is the output's rounding plus the effect of every other rounding step on each term w_j * v_j.
    Those are independent, with a standard deviation under 0.6 of their limit, so five times the root of the
    sum of the limits' squares is over eight deviations. A plain sum would hide errors on long contexts.
    """
    batch, heads, size = q.shape
    kv_heads, dtype = keys.shape[1], got.dtype
    assert got.shape == q.shape
    assert got.is_contiguous()
    scale = size**-0.5 if scale is None else scale
    q = q.detach().double().reshape(batch, kv_heads, heads // kv_heads, size)
    is_unused = ((ages < 0) | (ages >= counts[:, None]))[:, None, None]
    keys, values = (t.detach().double().masked_fill(is_unused.mT, 0) for t in (keys, values))
    bias = 0 * q[..., :1]
    if slopes is not None:
        bias = -slopes.detach().double().reshape(kv_heads, -1, 1) * ages[:, None, None]
    scores = scale * q @ keys.mT
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    weights = scores.masked_fill(is_unused, -math.inf).softmax(-1).masked_fill(is_unused, 0)
    if sinks is not None:
        total = scores.masked_fill(is_unused, -math.inf).logsumexp(-1, keepdim=True)
        weights = weights * (total - sinks.detach().double().reshape(kv_heads, -1, 1)).sigmoid()
    expected = weights @ values

    # Tensor cores take q and the weights in 16 bits. Everything else is fp32, which they may truncate.
    narrow, wide = ROUNDOFF[dtype] if got.is_cuda else 0.0, 2 * ROUNDOFF[FP32]
    count = counts.clamp(min=0).double()[:, None, None, None]
    from_q = (narrow + q_error) * abs(scale) * (q.square() @ keys.square().mT).sqrt()
    from_dot = wide * size**0.5 * abs(scale) * (q.abs() @ keys.abs().mT)
    from_exp = wide * (4 + 2 * scores.abs() + 2 * bias.abs())
    squares = weights.square() * (narrow**2 + from_q**2 + from_dot**2 + from_exp**2 + count * wide**2)
    if got.is_cuda and dtype == FP16:
        squares = squares + FP16_UNDERFLOW**2 * weights.square().sum(-1, keepdim=True) * ~is_unused
    spread = (squares @ values.square() + squares.sum(-1, keepdim=True) * expected.square()).sqrt()
    bound = (ROUNDOFF[dtype] + wide * count.sqrt()) * expected.abs() + 5 * spread
    bound = bound + (count > 0) * (FP16_UNDERFLOW if dtype == FP16 else 2.0**-100)
    assert_within(got.view(expected.shape), expected, bound, context)


def rotated(x, steps, rotary_dim, base, neox):
    """x [B, heads, D] in float64, and the modulus of each element's pair."""
    pairs = torch.arange(rotary_dim // 2, device=x.device)
    first, second = (pairs, pairs + rotary_dim // 2) if neox else (2 * pairs, 2 * pairs + 1)
    frequencies = [base ** (-2 * i / rotary_dim) for i in range(rotary_dim // 2)]
    angles = steps[:, None, None] * torch.tensor(frequencies, dtype=torch.float64, device=x.device)
    result = x.detach().double().clone()
    a, b, moduli = result[..., first], result[..., second], torch.zeros_like(result)
    result[..., first] = a * angles.cos() - b * angles.sin()
    result[..., second] = b * angles.cos() + a * angles.sin()
    moduli[..., first] = moduli[..., second] = torch.hypot(a, b)
    return result, moduli


class Case:
    """One call. `room` is the caches' length, and every position that must not be read is poisoned.

    Without `lengths`, a sample's context fills the room. `heads` is (H, Hkv).
    """

    caches = ()

    def __init__(self, device, dtype, *, batch=2, heads=(4, 2), size=64, room=40, lengths=None, alibi=False):
        self.device, self.dtype, self.room = device, dtype, room
        self.batch, self.size = batch if lengths is None else len(lengths), size
        self.heads, self.kv_heads = heads
        self.lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int32, device=device)
        # From steep, to so gentle that the oldest of 32,768 tokens still counts.
        self.slopes = torch.logspace(-15, -1, self.heads, base=2, device=device) if alibi else None
        self.q = self.normal(self.batch, self.heads, size)

    @classmethod
    def holds(cls, size, dtype):
        return True

    def normal(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def tensors(self):
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}

    def change(self, how, *names):
        for name in names:
            setattr(self, name, how(getattr(self, name)))

    def snapshot(self):
        return {name: with_copied_storage(tensor) for name, tensor in self.tensors().items()}

    def check(self, context=""):
        before = self.snapshot()
        with poisoning_new_memory():
            out = self.run()
        self.verify(out, before, context)
        return out

    def verify(self, out, before, context=""):
        """The result, and every byte of every argument's storage."""
        context = f"{context} (H={self.heads}, Hkv={self.kv_heads}, D={self.size}, room={self.room})"
        assert (out.dtype, out.device) == (self.dtype, self.q.device)
        self.verify_values(out, before, context)
        for name, tensor in self.tensors().items():
            assert same_bits(whole_storage(tensor), whole_storage(before[name])), f"{context}: {name} changed"


class Plain(Case):
    """kernels_py.decode_attention."""

    caches = ("keys", "values")

    def __init__(self, device, dtype=FP16, *, scale=None, poisoned=True, **shape):
        super().__init__(device, dtype, **shape)
        self.scale, self.poisoned = scale, poisoned
        self.store(*(self.normal(self.batch, self.kv_heads, self.room, self.size) for _ in range(2)))

    def counts(self):
        if self.lengths is None:
            return torch.full((self.batch,), self.room, device=self.device)
        return self.lengths.long().clamp(0, self.room)

    def ages(self):
        return self.counts()[:, None] - 1 - torch.arange(self.room, device=self.device)

    def store(self, keys, values):
        is_poisoned = (self.ages() < 0)[:, None, :, None] & self.poisoned
        self.keys = self.encoded(keys.to(self.dtype).masked_fill(is_poisoned, math.nan))
        self.values = self.encoded(values.to(self.dtype).masked_fill(is_poisoned, math.nan))

    encoded = decoded = staticmethod(lambda tensor: tensor)

    def run(self):
        return kernels_py.decode_attention(
            self.q, self.keys, self.values, lengths=self.lengths, alibi_slopes=self.slopes, scale=self.scale
        )

    def verify_values(self, out, before, context):
        stored = self.decoded(self.keys), self.decoded(self.values)
        assert_attention(
            out, self.q, *stored, self.ages(), self.counts(), self.slopes, self.scale, 0, context
        )


class Fp8(Plain):
    encoded = staticmethod(lambda tensor: tensor.to(torch.float8_e5m2).view(torch.uint8))
    decoded = staticmethod(fp8_values)


class Masked(Plain):
    """The private op that transformers' attention calls. The values in the mask's holes are finite."""

    mask = None

    def __init__(self, device, dtype=FP16, **options):
        super().__init__(device, dtype, **options)
        self.mask = torch.rand(self.batch, self.room, device=device) < torch.rand(
            self.batch, 1, device=device
        )

    def ages(self):
        return super().ages() if self.mask is None else super().ages().where(self.mask, -1)

    def run(self):
        return decode_attention(
            self.q, self.keys, self.values, self.lengths, self.slopes, self.scale, self.mask
        )


class Ring(Case):
    """awq_ft_ext.single_query_attention. `rotary` is (dim, base, neox), by default over the whole head."""

    caches = ("k_cache", "v_cache")

    def __init__(self, device, dtype=FP16, *, timestep=None, rotary=None, poisoned=True, **shape):
        super().__init__(device, dtype, **shape)
        self.timestep, self.poisoned = self.room - 1 if timestep is None else timestep, poisoned
        self.rotary = rotary or (self.size, 10000.0, True)
        self.k, self.v = (self.normal(self.batch, self.kv_heads, self.size) for _ in range(2))
        self.store(*(self.normal(self.batch, self.kv_heads, self.room, self.size) for _ in range(2)))

    @classmethod
    def holds(cls, size, dtype):
        return size * dtype.itemsize % 16 == 0

    def steps(self):
        if self.lengths is None:
            return torch.full((self.batch,), self.timestep, device=self.device)
        return self.lengths.long()

    def counts(self):
        return (self.steps() + 1).clamp(0, self.room)

    def ages(self):
        """Token t - age lies at (t - age) % L."""
        ages = torch.arange(self.room, device=self.device).expand(self.batch, -1)
        return torch.zeros_like(ages).scatter_(1, (self.steps()[:, None] - ages) % self.room, ages)

    def store(self, keys, values):
        """What the new token replaces is poisoned too."""
        ages, chunk = self.ages(), 16 // self.dtype.itemsize
        is_poisoned = ((ages == 0) | (ages >= self.counts()[:, None]))[:, None, :, None] & self.poisoned
        keys, self.v_cache = (t.to(self.dtype).masked_fill(is_poisoned, math.nan) for t in (keys, values))
        self.k_cache = torch.stack(keys.split(chunk, -1), 2)

    def arguments(self):
        caches = self.k_cache, self.v_cache
        return self.q, self.k, self.v, *caches, self.lengths, self.slopes, self.timestep, *self.rotary

    def run(self):
        return awq_ft_ext.single_query_attention(*self.arguments())

    def verify_values(self, out, before, context):
        """Also brings `before` up to date in the one place a sample may write."""
        steps = self.steps()
        keys, values = torch.cat(self.k_cache.detach().unbind(2), -1), self.v_cache.detach()
        active = (steps >= 0).nonzero()[:, 0]
        ring_rows = steps[active] % self.room
        # fp32 sines and products, on a float64 angle that is off by a few units in its last place.
        turn_error = 2.0**-20 + max([0, *steps.tolist()]) * 2.0**-50
        new_keys, moduli = (t[active] for t in rotated(self.k, steps, *self.rotary))
        bound = ROUNDOFF[self.dtype] * new_keys.abs() + turn_error * moduli + FP16_UNDERFLOW
        assert_within(
            keys[active, :, ring_rows], new_keys, bound * (moduli > 0), f"{context}: the stored key"
        )
        assert same_bits(values[active, :, ring_rows], self.v[active]), f"{context}: the stored value"
        before["k_cache"][active, :, :, ring_rows] = self.k_cache.detach()[active, :, :, ring_rows]
        before["v_cache"][active, :, ring_rows] = values[active, :, ring_rows]

        q, _ = rotated(self.q, steps, *self.rotary)
        ages, counts = self.ages(), self.counts()
        assert_attention(out, q, keys, values, ages, counts, self.slopes, None, turn_error, context)


KINDS = {"ring": Ring, "plain": Plain, "fp8": Fp8}
each_cache = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
each_flat_cache = pytest.mark.parametrize("kind", [Plain, Fp8], ids=["plain", "fp8"])
# On a GPU: tensor cores in both dtypes, and the portable kernel.
KERNELS = {"fp16-128": (FP16, 128), "bf16-64": (BF16, 64), "fp32-32": (FP32, 32)}
each_kernel = pytest.mark.parametrize(("dtype", "size"), KERNELS.values(), ids=KERNELS)


def around(*edges):
    return [edge + offset for edge, offset in itertools.product(edges, (-1, 0, 1))]
