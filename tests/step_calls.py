"""The ops of a decoding step as Calls: attention, the sum of experts, the head and sampling."""

import math

import pytest
import torch

import kernels_py
from attention_cases import (
    FP16_UNDERFLOW,
    ROUNDOFF,
    assert_attention,
    assert_within,
    fp8_codes,
    fp8_values,
    poison,
    same_bits,
)
from calls import ROUNDING, UNWRITTEN, Call, assert_rounded_once, sum_roundings
from kernels_py._ops.dense_gemv import dense_gemv
from kernels_py._ops.ring_attention import ring_attention
from kernels_py._ops.routing import sum_slots
from kernels_py._ops.sample import sample
from support import FP16, assert_same


def as_numbers(cache):
    return fp8_values(cache) if cache.dtype == torch.uint8 else cache


class Guesses(Call):
    """decode_attention for the last few tokens of each sample."""

    def __init__(self, device, dtype, batch, *, tokens=3, room=40, size=64, heads=(4, 2), is_fp8=False):
        keys, values = torch.randn(2, batch, heads[1], room, size, device=device).to(dtype)
        self.arguments = {
            "q": torch.randn(batch, heads[0], tokens, size, device=device).to(dtype),
            "keys": fp8_codes(keys) if is_fp8 else keys,
            "values": fp8_codes(values) if is_fp8 else values,
            "lengths": torch.randint(room + 5, [batch], dtype=torch.int32, device=device),
            "slopes": torch.rand(heads[0], device=device) / 8,
            "softcap": 2.0,
            "sinks": 3 * torch.randn(heads[0], device=device),
        }

    @staticmethod
    def function(q, keys, values, lengths, slopes, softcap, sinks):
        options = {"lengths": lengths, "alibi_slopes": slopes, "softcap": softcap, "sinks": sinks}
        return kernels_py.decode_attention(q, keys, values, **options)

    @staticmethod
    def check(results, q, keys, values, lengths, slopes, softcap, sinks):
        [out], room, stored = results, keys.shape[2], (as_numbers(keys), as_numbers(values))
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        for token in range(q.shape[2]):
            counts = (lengths.long().clamp(0, room) - (q.shape[2] - 1 - token)).clamp(min=0)
            ages = counts[:, None] - 1 - torch.arange(room, device=q.device)
            got, own = out[:, :, token].contiguous(), q[:, :, token]
            assert_attention(got, own, *stored, ages, counts, slopes, softcap=softcap, sinks=sinks)


class RingStep(Call):
    """With every option, unless `changes` takes it away. What no token may see is poisoned."""

    function, written, returns_too = staticmethod(ring_attention), ("keys", "values"), True
    optional = ("sinks", "cos", "sin", "q_gain", "k_gain")

    def __init__(
        self,
        device,
        dtype,
        lengths,
        *,
        tokens=1,
        room=40,
        size=64,
        heads=(4, 2),
        is_fp8=False,
        poisoned=True,
        **changes,
    ):
        def normal(*shape):
            return torch.randn(shape, device=device).to(dtype)

        batch, lengths = len(lengths), torch.tensor(lengths, dtype=torch.int64, device=device)
        q, k, v = normal(batch, tokens, heads[0] + 2 * heads[1], size).split(
            [heads[0], heads[1], heads[1]], 2
        )
        keys, values = (
            fp8_codes(each) if is_fp8 else each for each in normal(2, batch, heads[1], room, size)
        )
        angles = 7 * torch.rand(batch, tokens, size // 2 - 2, device=device)
        self.arguments = {
            "q": q,
            "k": k,
            "v": v,
            "keys": keys,
            "values": values,
            "starts": (lengths * torch.rand(batch, device=device) ** 3).long(),
            "lengths": lengths,
            "window": room - tokens - 1,
            "scale": 0.9 * size**-0.5,
            "softcap": 3.0,
            "sinks": 3 * torch.randn(heads[0], device=device),
            "cos": angles.cos().to(dtype),
            "sin": angles.sin().to(dtype),
            "is_interleaved": False,
            "q_gain": normal(size) / 4,
            "k_gain": normal(size) / 4,
            "eps": 0.01,
            "adds_one": True,
        } | changes
        if poisoned:
            ages, counts = self.seen_by(0, **self.arguments)
            is_unseen = ((ages <= 0) | (ages >= counts[:, None]))[:, None, :, None]
            for name in self.written:
                self.arguments[name] = torch.where(is_unseen, poison([1], keys), self[name])

    @staticmethod
    def seen_by(token, q, keys, starts, lengths, window, **_):
        """The age of what each place holds after the call, and how many of the youngest count."""
        room, own, later = keys.shape[2], lengths.clamp(min=0) + token, q.shape[1] - 1 - token
        steps = torch.arange(room, device=q.device).expand(len(q), -1)
        ages = torch.zeros_like(steps).scatter_(1, (own[:, None] + later - steps) % room, steps - later)
        return ages, (own + 1 - starts.clamp(min=0)).clamp(1, min(window, room - later))

    @staticmethod
    def prepared(heads, gain, cos, sin, is_interleaved, eps, adds_one, **_):
        x = heads.detach().double()
        if gain is not None:
            x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (gain.detach().double() + adds_one)
        if cos is not None:
            pairs = torch.arange(cos.shape[-1], device=x.device)
            first, second = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + len(pairs))
            turns = torch.complex(cos.detach().double(), sin.detach().double())[:, :, None]
            turned = torch.complex(x[..., first], x[..., second]) * turns
            x[..., first], x[..., second] = turned.real, turned.imag
        return x

    def check(self, results, **given):
        (out, keys, values), q, dtype = results, given["q"], given["q"].dtype
        assert (out.shape, out.dtype) == (q.shape, dtype)
        assert out.is_contiguous()
        positions = given["lengths"].clamp(min=0)[:, None] + torch.arange(q.shape[1], device=q.device)
        place = torch.arange(len(q), device=q.device)[:, None], positions % keys.shape[2]
        new_keys, new_values = (ring.transpose(1, 2)[place] for ring in (keys, values))
        is_fp8 = keys.dtype == torch.uint8
        assert same_bits(new_values, fp8_codes(given["v"]) if is_fp8 else given["v"])
        # Some twenty fp32 roundings, of numbers up to the head's largest.
        exact, wide = self.prepared(given["k"], given["k_gain"], **given), 20 * ROUNDOFF[torch.float32]
        bound = (ROUNDOFF[dtype] + is_fp8 / 8) * exact.abs() + (2.0**-16 if is_fp8 else FP16_UNDERFLOW)
        assert_within(
            as_numbers(new_keys), exact, bound + wide * exact.abs().amax(-1, keepdim=True), "the key"
        )
        for ring, name, new in (keys, "keys", new_keys), (values, "values", new_values):
            expected = given[name].detach().clone()
            expected.transpose(1, 2)[place] = new
            assert same_bits(ring, expected), f"other {name} changed"
        queries, stored = self.prepared(q, given["q_gain"], **given), (as_numbers(keys), as_numbers(values))
        options = {name: given[name] for name in ("scale", "softcap", "sinks")}
        for token in range(q.shape[1]):
            got, seen = out[:, token].contiguous(), self.seen_by(token, **given)
            assert_attention(got, queries[:, token], *stored, *seen, q_error=wide, **options)


class SlotSum(Call):
    function, optional = staticmethod(sum_slots), ("residual",)

    def __init__(self, device, dtype, tokens, top=3, width=200, normalizes=True, has_residual=True):
        self.arguments = {
            "slots": torch.randn(tokens, top, width, device=device).to(dtype),
            "shares": torch.rand(tokens, top, device=device) + 0.01,
            "normalizes": normalizes,
            "residual": torch.randn(tokens, width, device=device).to(dtype) if has_residual else None,
        }

    @staticmethod
    def check(results, slots, shares, normalizes, residual):
        shares = shares.double() / (shares.double().sum(1, keepdim=True) if normalizes else 1)
        terms = slots.double() * shares[:, :, None]
        terms = terms if residual is None else torch.cat([terms, residual[:, None]], 1)
        roundings = 2 * slots.shape[1] + 4  # both sums, a product, the division and the residual
        assert_rounded_once(results[0], terms.sum(1), roundings * ROUNDING * terms.abs().sum(1))


class DenseGemv(Call):
    function = staticmethod(dense_gemv)

    def __init__(self, device, dtype, n, k=200, is_wide=False):
        x, weight = (torch.randn(shape, device=device).to(dtype) for shape in ([k], [n, k]))
        self.arguments = {"x": x, "weight": weight, "is_wide": is_wide}

    @staticmethod
    def check(results, x, weight, is_wide):
        assert results[0].dtype == (torch.float32 if is_wide else x.dtype)
        terms = weight.double() * x.double()
        assert_rounded_once(results[0], terms.sum(1), sum_roundings(len(x)) * ROUNDING * terms.abs().sum(1))


def fraction_of(seed):
    """By SplitMix64, in Python's integers."""
    bits = (seed + 1) * 0x9E3779B97F4A7C15 % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return ((bits ^ bits >> 31) >> 32) / 2**32


def stock_probabilities(logits, temperature, top_k, top_p, min_p):
    """By transformers' own processors, but that ties with a kept token are kept."""
    warpers = pytest.importorskip("transformers")
    scores = kept = warpers.TemperatureLogitsWarper(temperature)(None, logits.double())
    if top_k:
        kept = warpers.TopKLogitsWarper(int(top_k))(None, kept)
    kept = warpers.MinPLogitsWarper(min_p)(None, warpers.TopPLogitsWarper(top_p)(None, kept))
    least = kept.masked_fill(kept == -math.inf, math.inf).amin(1, keepdim=True)
    return scores.masked_fill(scores < least, -math.inf).softmax(1)


class Sample(Call):
    function, written = staticmethod(sample), ("tokens", "statuses")
    beyond_the_oracle = ("stops",)
    # Log-probabilities are cut to 2^-17, at the token and in the sum.
    SLACK = 2.0**-15

    def __init__(self, device, rows, size, dtype=FP16, settings=(0.8, 40, 0.9, 0.02)):
        logits = (2 * torch.randn(rows, size, device=device)).to(dtype)
        self.arguments = {
            "logits": logits,
            "settings": torch.tensor(settings, dtype=torch.float32, device=device),
            "seeds": torch.randint(-(2**62), 2**62, [rows], device=device),
            "stops": torch.cat([torch.full([40], size + 1, device=device), logits[:2].argmax(1)]),
            "tokens": torch.full([rows], UNWRITTEN, device=device),
            "statuses": (torch.arange(rows, device=device) % 5 == 4).long(),
        }

    def check(self, results, logits, settings, seeds, stops, tokens, statuses):
        (tokens, after), is_running = results, statuses == 0
        assert_same(after, (~is_running | torch.isin(tokens, stops[1:])).long())
        assert (tokens[~is_running] == stops[:1]).all()
        logits, tokens = logits.detach()[is_running], tokens[is_running]
        if settings[0] == 0 or len(tokens) == 0:
            return assert_same(tokens, logits.argmax(1))
        probabilities = stock_probabilities(logits, *settings.tolist())
        own, upto = (
            each.gather(1, tokens[:, None])[:, 0] for each in (probabilities, probabilities.cumsum(1))
        )
        fractions = own.new_tensor([fraction_of(seed) for seed in seeds[is_running].tolist()])
        assert (own > 0).all()
        assert ((upto - own - self.SLACK <= fractions) & (fractions <= upto + self.SLACK)).all()
