"""Calls of awq_ext's norm, rotary, activation and expert functions, each with its own oracle.

Oracles work in float64 or in plain Python. Their bounds count fp32 roundings, and then one to the result's
dtype.
"""

import math
import random
from collections import defaultdict

import pytest
import torch

import awq_ext
import packers
from allocations import GuardBands
from kernels_py._ops.lora import add_lora
from kernels_py._ops.norm import add_rms_norm, rms_norm_of_sum
from kernels_py._ops.rotary import rotate_joined
from kernels_py._runtime.plans import Problem
from support import BF16, FP16, UNIT_ROUNDOFF, amid_poison, assert_same, poison_next_output

FP32 = torch.float32
NAN, INF = float("nan"), float("inf")
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
ROUNDING = 2.0**-24  # of one fp32 operation; the last place is worth two of these
TINY = 2.0**-126  # fast exponentials and reciprocals flush what is smaller
UNWRITTEN = -7
each_float = pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=["fp16", "bf16", "fp32"])


def sum_roundings(terms):
    """The longest chain of additions, if a warp or more shares a long row."""
    return min(terms, 32 + terms / 32)


def exp_roundings(exponents):
    """CUDA's fast exponential is off by up to 2 + 1.173 |x| in the last place."""
    return 2 * (2 + 1.173 * exponents.abs())


def assert_rounded_once(got, exact, slack):
    """`got` is the rounding of some number within `slack` of `exact`, or the same NaN or infinity."""
    assert got.shape == exact.shape
    limits = torch.finfo(got.dtype)
    unit = UNIT_ROUNDOFF.get(got.dtype, ROUNDING)
    bound = slack + unit * (exact.abs() + slack).clamp(min=limits.smallest_normal)
    is_right = ((got - exact).abs() <= bound) & exact.isfinite()
    is_right |= (got == exact.to(got.dtype)) | (got.isnan() & exact.isnan())
    if not is_right.all():
        first = tuple((~is_right).nonzero()[0].tolist())
        wrong = int((~is_right).sum())
        pytest.fail(f"{wrong} wrong; at {first}: {got[first]}, not {exact[first]} +- {bound[first]}")


def bits_of(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def memory_of(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def copied(arguments, copy=torch.clone):
    return arguments | {name: copy(tensor.detach()) for name, tensor in tensors_in(arguments).items()}


class Call:
    """One call of `function`. `arguments` are in its order and are never written.

    `check(results, **arguments)` is the oracle, given the arguments as they were before the call.
    """

    written = ()
    returns_too = False  # although it writes some arguments
    read_once = ()  # by a handle, so that later changes go unseen
    on_any_device = ()
    optional = ("g_idx", "q_perm", "lengths", "slopes", "mask", "sinks")
    needs_dense_rows = ()
    unchecked = ("split_k_iters", "thx", "thy", "dbg", "force_cuda", "temp_dq")  # they are ignored
    beyond_the_oracle = ()  # another value may be valid, and mean weights or positions that it does not know

    def __getitem__(self, name):
        return self.arguments[name]

    @property
    def returns(self):
        return self.returns_too or not self.written

    def fresh(self, **replacements):
        assert replacements.keys() <= self.arguments.keys()
        return copied(self.arguments, amid_poison) | replacements

    def viewed(self, view):
        """`view` of each tensor, where the function takes that."""
        views = {name: view(tensor) for name, tensor in tensors_in(self.arguments).items()}
        return {
            name: t for name, t in views.items() if name not in self.needs_dense_rows or t.stride(-1) == 1
        }

    def positional(self, arguments):
        return arguments.values()

    def results(self, returned, arguments):
        assert (returned is not None) == self.returns
        return [returned] * self.returns + [arguments[name] for name in self.written]

    def bind(self, arguments):
        """A function that makes the call and nothing else, and returns a list of the outputs."""
        positional = self.positional(arguments)
        return lambda: self.results(self.function(*positional), arguments)

    def run(self, arguments):
        return self.bind(arguments)()

    def rerunner(self):
        """A function that makes the call from the same start each time, and returns its outputs' bits."""
        run = self.bind(arguments := self.fresh())

        def rerun():
            for name in self.written:
                arguments[name].copy_(self[name])
            return torch.cat([*map(bits_of, run())])

        return rerun

    def verify(self, **replacements):
        """Checks the outputs, and that no other byte in or around any argument or allocation changed."""
        arguments = self.fresh(**replacements)
        before, tensors = copied(arguments), tensors_in(arguments)
        memories = {name: memory_of(tensor).clone() for name, tensor in tensors.items()}
        run = self.bind(arguments)
        with GuardBands() as bands:
            results = run()
        results = [result.clone() for result in results]
        self.check(results, **before)
        bands.assert_intact()
        for name in self.written:
            arguments[name].copy_(before[name])
        assert [name for name in tensors if not torch.equal(memory_of(tensors[name]), memories[name])] == []
        return results


class Norm(Call):
    function, written = staticmethod(awq_ext.layernorm_forward_cuda), ("out",)

    def __init__(self, device, shape, dtype=FP16, eps=1e-6):
        # Rows differ in size, so that one row's sum would not do for another.
        x = torch.randn(shape, device=device) * (4 * torch.rand(*shape[:-1], 1, device=device) - 2).exp()
        x, weight = x.to(dtype), torch.randn(shape[-1], device=device).to(dtype)
        self.arguments = {"x": x, "weight": weight, "out": torch.full_like(x, NAN), "eps": eps}

    @staticmethod
    def check(results, x, weight, out, eps):
        exact = x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
        if results[0].dtype == FP16:
            exact = exact.clamp(-64512, 64512)
        # The root halves the error of the squares, their sum, the mean, eps and adding it. rsqrt is off by
        # two in the last place, and two products follow.
        roundings = (sum_roundings(x.shape[-1]) + 5) / 2 + 4 + 2
        assert_rounded_once(results[0], exact, roundings * ROUNDING * exact.abs())


class SummedNorm(Call):
    """In the 1 + w form."""

    written = ("residual", "out")

    def __init__(self, device, shape, dtype=FP16):
        x, weight, out, eps = Norm(device, shape, dtype).arguments.values()
        self.arguments = {"x": x, "residual": torch.randn_like(x), "weight": weight, "eps": eps, "out": out}

    @staticmethod
    def function(x, residual, weight, eps, out):
        add_rms_norm(x, residual, weight, eps, out, True)

    @staticmethod
    def check(results, x, residual, weight, eps, out):
        assert_same(results[0], (x.double() + residual).to(x.dtype))
        Norm.check(results[1:], results[0], weight.float() + 1, out, eps)


class NormOfSum(Call):
    function, optional = staticmethod(rms_norm_of_sum), ("third",)
    returns = 2

    def __init__(self, device, shape, dtype=FP16, **changes):
        x, weight, _, eps = Norm(device, shape, dtype).arguments.values()
        self.arguments = {"x": x, "second": torch.randn_like(x), "third": torch.randn_like(x)}
        self.arguments |= {"weight": weight, "eps": eps, "gives_sum": True} | changes

    def results(self, returned, arguments):
        return list(returned)

    @staticmethod
    def check(results, x, second, third, weight, eps, gives_sum):
        total = x.float() + second + (0 if third is None else third)
        assert results[0].dtype == x.dtype
        Norm.check(results, total, weight, None, eps)
        assert_same(results[1], total.to(x.dtype) if gives_sum else x.new_empty(0))


class Activation(Call):
    function, written = staticmethod(awq_ext.silu_and_mul), ("out",)

    def __init__(self, device, shape, dtype=FP16):
        """`shape` is the output's."""
        x = (3 * torch.randn(*shape[:-1], 2 * shape[-1], device=device)).to(dtype)
        self.arguments = {"out": x.new_full(shape, NAN), "x": x}

    @staticmethod
    def check(results, out, x):
        gate, up = x[..., : out.shape[-1]].double(), x[..., out.shape[-1] :].double()
        exact = gate / (1 + (-gate).exp()) * up
        # The exponential counts by its share of the sum. Then come the sum, a fast division and two products.
        roundings = exp_roundings(gate) / (1 + gate.exp()) + 1 + 4 + 2
        underflow = torch.where(gate < math.log(TINY), exact.abs(), ROUNDING * TINY * (1 + up.abs()))
        assert_rounded_once(results[0], exact, roundings * ROUNDING * exact.abs() + underflow)


class Lora(Call):
    """`parts` are pairs of a width and a rank. A rank of None leaves that part without an adapter."""

    function, optional = staticmethod(add_lora), ("a0", "b0", "a1", "b1", "a2", "b2", "residual")

    def __init__(self, device, m, k, parts, dtype=FP16, is_wide=True, is_interleaved=False, gate=0):
        def normal(*shape, dtype=dtype):
            return torch.randn(shape, device=device).to(dtype)

        parts = [*parts, (0, None), (0, None)][:3]
        n, own = sum(width for width, _ in parts), FP32 if is_wide else dtype
        self.arguments = {"y": normal(m, n), "x": normal(m, k)}
        for i, (width, rank) in enumerate(parts):
            self.arguments |= {
                f"a{i}": None if rank is None else normal(rank, k, dtype=own),
                f"b{i}": None if rank is None else normal(width, rank, dtype=own),
                f"scale{i}": (1 + i) / (1 + k * (rank or 0)) ** 0.5,
            }
        self.arguments |= {"width1": parts[1][0], "width2": parts[2][0], "is_interleaved": is_interleaved}
        self.arguments |= {"residual": None if gate else normal(m, n), "gate": gate}

    @staticmethod
    def check(results, y, x, width1, width2, is_interleaved, residual, gate, **adapters):
        columns = torch.arange(y.shape[1], device=y.device)
        parts = columns.split([len(columns) - width1 - width2, width1, width2])
        parts = (columns[0::2], columns[1::2]) if is_interleaved else parts
        added = torch.zeros_like(y) if residual is None else residual
        exact, sizes = y.double() + added, y.double().abs() + added.abs()
        roundings = 4  # the scale, its product and two sums
        for i, part in enumerate(parts):
            a, b, scale = (adapters[f"{name}{i}"] for name in ("a", "b", "scale"))
            if a is not None:
                exact[:, part] += scale * x.double() @ a.double().T @ b.double().T
                sizes[:, part] += abs(scale) * x.double().abs() @ a.double().abs().T @ b.double().abs().T
                roundings = max(roundings, 4 + sum_roundings(x.shape[1]) + sum_roundings(len(a)))
        slack = roundings * ROUNDING * sizes
        if gate:
            (gates, factors), (of_gates, of_factors) = ([t[:, p] for p in parts[:2]] for t in (exact, slack))
            exponents = gates if gate == 1 else 2 * (2 / math.pi) ** 0.5 * (gates + 0.044715 * gates**3)
            exact = (active := gates * exponents.sigmoid()) * factors
            # Neither activation is steeper than 1.13. GELU's exponent takes five roundings.
            slack = 1.13 * of_gates * (factors.abs() + of_factors) + active.abs() * of_factors + TINY
            slack += (exp_roundings(exponents) + 5 * exponents.abs() + 8) * ROUNDING * exact.abs()
        assert results[0].dtype == x.dtype
        assert_rounded_once(results[0], exact, slack)


class Rotary(Call):
    function, written = staticmethod(awq_ext.rotary_embedding_neox), ("query", "key")

    def __init__(self, device, tokens, heads=(4, 2), head_size=64, rotated=None, dtype=FP16, rows=97):
        """`tokens` is a shape, and `heads` are those of the query and of the key."""
        angles = 7 * torch.rand(rows, (head_size if rotated is None else rotated) // 2, device=device)
        query, key = (torch.randn(*tokens, count, head_size, device=device).to(dtype) for count in heads)
        self.arguments = {
            "positions": torch.randint(max(rows, 1), tokens, device=device),
            "query": query,
            "key": key,
            "head_size": head_size,
            "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1).to(dtype),
        }

    @staticmethod
    def check(results, positions, query, key, head_size, cos_sin_cache):
        positions, half = positions.flatten(), cos_sin_cache.shape[1] // 2
        moves = (positions >= 0) & (positions < len(cos_sin_cache))
        angles = cos_sin_cache[positions[moves]].double()[:, None]
        cos, sin = angles[..., :half], angles[..., half:]
        for got, before in zip(results, (query, key), strict=True):
            shape = len(positions), before.numel() // head_size // max(len(positions), 1), head_size
            got, before = got.reshape(shape), before.reshape(shape)
            assert got[~moves, :, : 2 * half].isnan().all()
            assert_same(bits_of(got[..., 2 * half :]), bits_of(before[..., 2 * half :]))
            a, b = before[moves, :, :half].double(), before[moves, :, half : 2 * half].double()
            straight, crossed = torch.cat([a * cos, b * cos], -1), torch.cat([-b * sin, a * sin], -1)
            slack = 2 * ROUNDING * (straight.abs() + crossed.abs())  # each product, then the sum
            assert_rounded_once(got[moves, :, : 2 * half], straight + crossed, slack)


class JoinedRotary(Call):
    function, returns = staticmethod(rotate_joined), 2

    def __init__(self, device, tokens, heads=(4, 2), head_size=64, dtype=FP16):
        rotary = Rotary(device, (tokens,), heads, head_size, dtype=dtype)
        joined = torch.cat([rotary[name] for name in ("query", "key", "key")], 1).flatten(1)
        self.arguments = {"positions": rotary["positions"], "joined": joined, "query_heads": heads[0]}
        self.arguments |= {"key_heads": heads[1], "table": rotary["cos_sin_cache"]}

    def results(self, returned, arguments):
        return list(returned)

    @staticmethod
    def check(results, positions, joined, query_heads, key_heads, table):
        widths = [heads * table.shape[1] for heads in (query_heads, key_heads)]
        inputs = joined[:, : sum(widths)].split(widths, 1)
        assert [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in inputs]
        Rotary.check(results, positions, *inputs, table.shape[1], table)


class TopK(Call):
    function = staticmethod(awq_ext.topk_softmax)
    written = ("topk_weights", "topk_ids", "token_expert_indices")

    def __init__(self, device, tokens, experts, k):
        ids = torch.full((tokens, k), UNWRITTEN, dtype=torch.int32, device=device)
        self.arguments = {
            "topk_weights": torch.full((tokens, k), NAN, device=device),
            "topk_ids": ids,
            "token_expert_indices": ids.clone(),
            "gating_output": 3 * torch.randn(tokens, experts, device=device),
        }

    @staticmethod
    def check(results, gating_output, **_):
        weights, ids, indices = results
        (tokens, k), experts = ids.shape, gating_output.shape[1]

        def best(row):
            return sorted(range(experts), key=lambda e: (0, 0) if math.isnan(row[e]) else (1, -row[e]))[:k]

        assert_same(ids, ids.new_tensor([best(row) for row in gating_output.tolist()]).view(tokens, k))
        flat = [j * tokens + t for t in range(tokens) for j in range(k)]
        assert_same(indices, indices.new_tensor(flat).view(tokens, k))
        exponents = gating_output.double() - gating_output.double().amax(1, keepdim=True)
        exact = exponents.exp() / exponents.exp().sum(1, keepdim=True)
        # A weight has its own term's error (that of the exponent too), the sum's, and a fast division's.
        exponents = exponents.clamp(min=math.log(TINY))
        in_terms = exp_roundings(exponents) + exponents.abs()
        roundings = in_terms + (in_terms * exact).sum(1, keepdim=True) + sum_roundings(experts) + 5
        slack = roundings * ROUNDING * exact + TINY
        assert_rounded_once(weights, exact.gather(1, ids.long()), slack.gather(1, ids.long()))


def blocks_of(ids, experts, block_size):
    """A list of (expert, slots), in order."""
    slots_of = defaultdict(list)
    for slot, expert in enumerate(ids.flatten().tolist()):
        slots_of[expert].append(slot)
    return [
        (expert, slots_of[expert][first : first + block_size])
        for expert in range(experts)
        for first in range(0, len(slots_of[expert]), block_size)
    ]


def aligned(ids, experts, block_size, sorted_token_ids, expert_ids):
    """What moe_alig_block_size makes of these outputs, and the count."""
    blocks, places = blocks_of(ids, experts, block_size), sorted_token_ids.tolist()
    for index, (_, slots) in enumerate(blocks):
        places[index * block_size : index * block_size + len(slots)] = slots
    owners = [expert for expert, _ in blocks] + expert_ids.tolist()[len(blocks) :]
    return [expert_ids.new_tensor(values) for values in (places, owners, [len(blocks) * block_size])]


def blank_routing(ids, experts, block_size, padding):
    """The outputs of moe_alig_block_size, as long as AutoAWQ makes them."""
    slots, options = ids.numel(), {"dtype": torch.int32, "device": ids.device}
    return [
        torch.full([slots + experts * (block_size - 1)], padding, **options),
        torch.full([slots + experts], UNWRITTEN, **options),
        torch.full([1], UNWRITTEN, **options),
    ]


class Align(Call):
    function = staticmethod(awq_ext.moe_alig_block_size)
    written = ("sorted_token_ids", "expert_ids", "num_tokens_post_pad")

    def __init__(self, device, ids, experts, block_size=16):
        ids = ids.to(device)
        outputs = zip(self.written, blank_routing(ids, experts, block_size, UNWRITTEN), strict=True)
        self.arguments = {"topk_ids": ids, "num_experts": experts, "block_size": block_size, **dict(outputs)}

    @staticmethod
    def check(results, topk_ids, num_experts, block_size, sorted_token_ids, expert_ids, **_):
        assert_same(results, aligned(topk_ids, num_experts, block_size, sorted_token_ids, expert_ids))


def uniform_ids(tokens, top, experts):
    return torch.randint(experts, (tokens, top), dtype=torch.int32)


def skewed_ids(tokens, top, experts):
    """Each expert in a shuffled order gets about two thirds as many slots as the one before."""
    ranks = torch.empty(tokens, top).geometric_(1 / 3).long() % experts
    return torch.randperm(experts, dtype=torch.int32)[ranks]


def ids_with_counts(counts, top=1):
    """Expert e gets counts[e] slots."""
    ids = torch.arange(len(counts), dtype=torch.int32).repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids))].view(-1, top)


# Around every edge of a block of 16 and of a tile of 64, with empty experts first, last and in between.
EDGE_COUNTS = (0, 1, 15, 16, 17, 0, 0, 32, 33, 48, 49, 63, 64, 65, 2, 80, 128, 129, 200, 0)


class Experts:
    """Random weights in the AWQ GEMM layout with an expert axis. `exact` is as for support.Layer."""

    def __init__(self, count, k, n, group_size, device, scale_dtype=FP16, exact=True):
        self.count, self.k, self.n, self.group_size = count, k, n, group_size
        self.device, self.scale_dtype, self.exact = torch.device(device), scale_dtype, exact
        codes = torch.randint(16, (count, k, n), device=device)
        zeros = torch.randint(16, (count, k // group_size, n), device=device)
        if exact:
            scales = (1 / (16 << torch.randint_like(zeros, 4))).to(scale_dtype)
        else:
            scales = torch.empty(zeros.shape, device=device).uniform_(0.002, 0.02).to(scale_dtype)
        group_of_row = torch.arange(k, device=device) // group_size
        self.dense = (codes - zeros[:, group_of_row]) * scales[:, group_of_row].double()
        self.packed = packers.gemm(codes, scales, zeros)

    def problem(self, slots, dtype):
        shape = slots, self.k, self.n, self.group_size
        return Problem(self.device, *shape, dtype, self.scale_dtype, experts=self.count)


class Grouped(Call):
    function = staticmethod(awq_ext.grouped_gemm_forward)
    ROUTING = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")

    def __init__(self, experts, ids, dtype=FP16, shared=True, mul_weights=True):
        self.experts, device = experts, experts.device
        shape = len(ids), 1 if shared else ids.shape[1], experts.k
        if experts.exact:  # weights of a few bits keep every product exact in fp32
            x = torch.randint(-3, 4, shape, device=device)
            weights = torch.randint(1, 16, ids.shape, device=device) / 16
        else:
            x, weights = torch.randn(shape, device=device), torch.rand(ids.shape, device=device)
        blank = blank_routing(ids, experts.count, 16, ids.numel())[:2]
        routing = (tensor.to(device) for tensor in aligned(ids, experts.count, 16, *blank))
        self.arguments = {
            "x": x.to(dtype),
            **experts.packed._asdict(),
            "topk_weights": weights,
            **dict(zip(self.ROUTING, routing, strict=True)),
            "mul_weights": mul_weights,
            "split_k_iters": 8,
        }

    def problem(self):
        return self.experts.problem(max(self["topk_weights"].numel(), 1), self["x"].dtype)

    def scramble(self, seed):
        """Puts values that mean nothing, and slots that have a place already, all over the routing."""
        draw, slots, experts = random.Random(seed), self["topk_weights"].numel(), self.experts.count
        for name, limit in ("sorted_token_ids", slots), ("expert_ids", experts):
            junk = -1, limit, limit + 1, INT32_MIN, INT32_MAX, 2**16, 2**30, draw.randrange(limit)
            values = [draw.choice(junk) if draw.random() < 0.2 else value for value in self[name].tolist()]
            self.arguments[name] = self[name].new_tensor(values)
        self["num_tokens_post_padded"].fill_(INT32_MAX)
        return self

    def experts_of_slots(self, topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded, **_):
        slots, experts, owners = topk_weights.numel(), self.experts.count, expert_ids.tolist()
        blocks = min(len(owners), slots, (slots + 15 * experts) // 16)
        named = defaultdict(set)
        for position, slot in enumerate(sorted_token_ids.tolist()[: max(0, int(num_tokens_post_padded))]):
            if position < 16 * blocks and 0 <= slot < slots and 0 <= owners[position // 16] < experts:
                named[slot].add(owners[position // 16])
        return named

    def exact_gemm(self, x, topk_weights, mul_weights, **routing):
        """y in float64, the sum of its terms' magnitudes, and which rows have one expert at most."""
        rows = x.double().expand(*topk_weights.shape, -1).flatten(0, 1)
        y, magnitude = rows.new_zeros(2, len(rows), self.experts.n)
        slots_of, is_defined = defaultdict(list), [True] * len(rows)
        for slot, owners in self.experts_of_slots(topk_weights, **routing).items():
            slots_of[min(owners)].append(slot)
            is_defined[slot] = len(owners) == 1
        for expert, slots in slots_of.items():
            slots, dense = torch.tensor(slots, device=x.device), self.experts.dense[expert]
            weighted = rows[slots] * (topk_weights.reshape(-1, 1)[slots] if mul_weights else 1)
            y[slots] = weighted @ dense
            if not self.experts.exact:
                magnitude[slots] = weighted.abs() @ dense.abs()
        return y, magnitude, x.new_tensor(is_defined, dtype=torch.bool)

    def run(self, arguments):
        poison_next_output(self["topk_weights"].numel(), self.experts.n, self.experts.device)
        return super().run(arguments)

    def check(self, results, **arguments):
        [y], dtype = results, arguments["x"].dtype
        assert (y.shape, y.dtype) == ((*arguments["topk_weights"].shape, self.experts.n), dtype)
        exact, magnitude, is_defined = self.exact_gemm(**arguments)
        got, exact = y.flatten(0, 1)[is_defined], exact[is_defined]
        if self.experts.exact:
            torch.testing.assert_close(got, exact.to(dtype), rtol=0, atol=0, equal_nan=True)
        else:  # each weight is rounded at most once, and each fp32 operation may truncate
            share = UNIT_ROUNDOFF[dtype] + (self.experts.k + 1) * 2 * ROUNDING
            assert_rounded_once(got, exact, share * magnitude[is_defined])


class Moe:
    """A norm and an MLP of 8 experts, two to a token, in the order that AutoAWQ calls the functions."""

    def __init__(self, device):
        self.device, self.weight = device, torch.randn(256, device=device).half()
        self.up, self.down = Experts(8, 256, 256, 64, device), Experts(8, 128, 256, 64, device)

    def inputs(self, tokens):
        return torch.randn(tokens, 1, 256, device=self.device).half(), torch.randn(
            tokens, 8, device=self.device
        )

    def forward(self, x, logits):
        """Every step's output. No kernel of torch's runs between the steps."""
        ids, indices = (logits.new_empty(x.shape[0], 2, dtype=torch.int32) for _ in range(2))
        normed, weights, hidden = (
            torch.empty_like(x),
            logits.new_empty(ids.shape),
            x.new_empty(*ids.shape, 128),
        )
        routing = blank_routing(ids, 8, 16, ids.numel())
        awq_ext.layernorm_forward_cuda(x, self.weight, normed, 1e-6)
        awq_ext.topk_softmax(weights, ids, indices, logits)
        awq_ext.moe_alig_block_size(ids, 8, 16, *routing)
        gated = awq_ext.grouped_gemm_forward(normed, *self.up.packed, weights, *routing, False, 8)
        awq_ext.silu_and_mul(hidden, gated)
        y = awq_ext.grouped_gemm_forward(hidden, *self.down.packed, weights, *routing, True, 8)
        return normed, weights, ids, indices, gated, hidden, y

    def check(self, steps, x, logits):
        """Holds each step to its own bound, given the step before."""
        normed, weights, ids, indices, gated, hidden, y = steps
        Norm.check([normed], x, self.weight, normed, 1e-6)
        TopK.check([weights, ids, indices], logits)
        Activation.check([hidden], hidden, gated)
        self._check_product(gated, normed.double(), self.up, ids)
        self._check_product(y, weights[..., None] * hidden.double(), self.down, ids)

    @staticmethod
    def _check_product(got, rows, experts, ids):
        def matmul(rows, dense):
            return sum((ids == expert)[..., None] * (rows @ dense[expert]) for expert in range(experts.count))

        # The weights are exact, and each fp32 operation may truncate.
        slack = (experts.k + 1) * 2 * ROUNDING * matmul(rows.abs(), experts.dense.abs())
        assert_rounded_once(got, matmul(rows, experts.dense), slack)


# device -> a small call
SAMPLES = {
    "norm": lambda device: Norm(device, (9, 3, 128)),
    "summed-norm": lambda device: SummedNorm(device, (9, 3, 128)),
    "activation": lambda device: Activation(device, (9, 3, 64)),
    "rotary": lambda device: Rotary(device, (9, 3)),
    "lora": lambda device: Lora(device, 9, 128, [(64, 8), (32, None)], is_wide=False),
    "topk": lambda device: TopK(device, 9, 64, 4),
    "align": lambda device: Align(device, uniform_ids(9, 4, 3), 3, 8),
    "grouped": lambda device: Grouped(Experts(4, 256, 64, 64, device), uniform_ids(9, 2, 4)),
}
