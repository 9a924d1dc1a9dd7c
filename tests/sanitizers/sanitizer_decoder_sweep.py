"""The kernels around the plain matmuls, on small ragged problems and hostile indices.

test_sanitizer.py runs this under compute-sanitizer. The arguments name the parts to run. Everything else
happens on the CPU, so that the only launches are ours.
"""

import functools
import itertools
import sys

import torch

import awq_ext
import awq_ft_ext
from calls import Lora
from kernels_py import decode_attention
from kernels_py._ops.attention import decode_attention as masked_attention
from kernels_py._ops.copy_kv import copy_kv
from kernels_py._ops.norm import add_rms_norm, rms_norm_of_sum
from kernels_py._ops.rotary import rotate_joined
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import Problem, overriding
from kernels_py._tools.bench.measure import require_close
from kernels_py._tools.harness.moe import Experts, Routing
from kernels_py._tools.harness.samples import Weights
from kinds import ActOrder
from paged_calls import PagedStep, PagedStore
from step_calls import DenseGemv, Guesses, RingStep, Sample, SlotSum
from support import BF16, DTYPES, FP16, GPU_PATHS

FP32, INT32 = torch.float32, torch.int32
FLOATS = (FP16, BF16, FP32)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def copy_to(device, value):
    """With the same strides, and the same memory before and after it."""
    if not torch.is_tensor(value):
        return value
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=device)
    storage.copy_(value.untyped_storage())
    view = torch.empty(0, dtype=value.dtype, device=device)
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())


def run_on(device, function, arguments):
    """The result, if any, and every tensor argument afterwards."""
    arguments = [copy_to(device, argument) for argument in arguments]
    return [copy_to("cpu", value) for value in [function(*arguments), *arguments] if torch.is_tensor(value)]


def compare(function, *arguments):
    """With the CPU's path, and only coarsely: accuracy has tests of its own."""
    what = f"from {function} on {[list(a.shape) if torch.is_tensor(a) else a for a in arguments]}"
    expected = run_on("cpu", function, arguments)
    for got, wanted in zip(run_on("cuda", function, arguments), expected, strict=True):
        if not torch.equal(got, wanted):
            assert got.is_floating_point(), what
            assert torch.equal(got.isfinite(), wanted.isfinite()), what
            got, wanted = (each.double().nan_to_num(0, 0, 0) for each in (got, wanted))
            if not torch.equal(got, wanted):
                require_close(got, wanted, what)


def normal(dtype, *shape, offset=0):
    """It ends where its allocation ends. An `offset` of one element leaves it unaligned."""
    return torch.randn(offset + torch.Size(shape).numel()).to(dtype)[offset:].view(shape)


def as_fp8(tensor):
    return tensor.to(torch.float8_e5m2).view(torch.uint8)


def decode(q, keys, values, lengths=None, slopes=None):
    return decode_attention(q, keys, values, lengths=lengths, alibi_slopes=slopes)


def attention():
    # Each tensor-core kernel, full in one dtype and short in the other, and then the portable one.
    kernels = [(FP16, 64), (BF16, 48), (FP16, 80), (BF16, 128), (FP16, 256), (BF16, 144)]
    kernels += [(FP16, 40), (BF16, 248), (FP32, 36)]
    # The longer context is split. Nine query heads take a second block.
    for (dtype, size), (context, heads) in itertools.product(kernels, [(45, 9), (277, 2)]):
        lengths = torch.tensor([LOWEST, 0, context - 1, HIGHEST], dtype=INT32)
        q, k, v = normal(dtype, 4, heads + 2, size).split([heads, 1, 1], 1)
        keys, values = normal(dtype, 4, 1, context, size), normal(dtype, 4, 1, context, size)
        k_cache = keys.unflatten(-1, (-1, 16 // keys.element_size())).transpose(2, 3).contiguous()
        step = awq_ft_ext.single_query_attention, q, k, v, k_cache, values
        slopes = torch.rand(heads) / 8
        yield *step, lengths, slopes, 0, size, 10000, heads == 9
        yield decode, q, as_fp8(keys), as_fp8(values), lengths, slopes
        mask = torch.rand(4, context) < torch.tensor([[0], [0.1], [0.9], [1]])
        caches = (keys, values) if (heads == 9) == (dtype == BF16) else map(as_fp8, (keys, values))
        yield masked_attention, q, *caches, None, None, None, mask
        if dtype != BF16:  # no address depends on which 16-bit type it is
            yield *step, None, None, context - 1, size // 4 * 2, 10000, heads != 9
            yield decode, q, keys, values, lengths if heads == 9 else None
    for dtype, size in (FP16, 64), (FP16, 144), (FP32, 8):  # more blocks than SMs, so each has fewer warps
        yield decode, normal(dtype, 40, 4, size), *(normal(dtype, 40, 4, 19, size) for _ in range(2))
    unaligned = (normal(FP16, 1, 2, 150, 64, offset=1) for _ in range(2))
    yield decode, normal(FP16, 1, 4, 64, offset=1), *unaligned


def spread(call):
    return call.function, *(
        each.contiguous() if torch.is_tensor(each) else each for each in call.arguments.values()
    )


def steps():
    calls = [Guesses("cpu", FP16, 2, room=277), Guesses("cpu", BF16, 2, room=45, size=40)]
    # One split, a cluster of them, and a workspace.
    rings = [(FP16, 45, 9, 1), (FP16, 600, 3, 1), (BF16, 600, 7, 3), (BF16, 45, 2, 1), (FP16, 9000, 2, 1)]
    for size, (i, (dtype, room, heads, tokens)) in itertools.product([48, 128, 256, 40], enumerate(rings)):
        shape = {"size": size, "room": room, "heads": (heads, 1), "tokens": tokens, "is_fp8": i in (0, 3)}
        calls.append(RingStep("cpu", dtype, [LOWEST, 2 * room + 3], poisoned=False, **shape))
    calls.append(RingStep("cpu", FP16, [7], tokens=2, poisoned=False))
    for size, dtype in itertools.product([48, 128, 256, 40], [FP16, BF16]):
        calls.append(PagedStep("cpu", dtype, [0, 17, 150], heads=(9, 1), size=size, poisoned=False))
        calls.append(PagedStore("cpu", dtype, 9, size=size))
    calls += [Sample("cpu", 3, size, dtype) for size, dtype in itertools.product([1, 9001, 40000], FLOATS)]
    for dtype in FP16, BF16:
        calls += [
            SlotSum("cpu", dtype, 3, 9, 77),
            SlotSum("cpu", dtype, 301, 2, 520),
            DenseGemv("cpu", dtype, 9, 77),
            DenseGemv("cpu", dtype, 9, 2056, True),
        ]
        for rows, is_wide in itertools.product([1, 5], [False, True]):
            calls += [
                Lora("cpu", rows, 1032, [(77, 16), (3, None), (9, 3)], dtype, is_wide),
                Lora("cpu", rows, 77, [(13, 136), (13, 5)], dtype, is_wide, is_wide, 1),
            ]
    return map(spread, calls)


def cut_contexts():
    """The last two have more pieces than blocks, with one block on an SM and with two."""
    for size, lengths in (128, [700]), (40, [0, 500]), (64, [2] * 15 + [900]), (64, [2] * 34 + [900]):
        yield spread(PagedStep("cpu", FP16, lengths, heads=(8, 8), size=size, poisoned=False))


def copies():
    for dtype, (size, offset) in itertools.product(FLOATS, [(48, 0), (48, 1), (13, 0)]):
        floats = [normal(dtype, 2, 3, 37, size, offset=offset) for _ in range(2)]
        for sources, stored_dtype in (floats, dtype), (floats, torch.uint8), (map(as_fp8, floats), dtype):
            # Into the last positions of a longer cache.
            ends = (torch.zeros(2, 3, 40, size, dtype=stored_dtype)[:, :, 3:] for _ in range(2))
            yield copy_kv, *sources, *ends


def rotate_or_nan(positions, query, key, size, table):
    """The CPU refuses the positions for which a GPU gives NaN, so there they take a row of NaN."""
    if not positions.is_cuda:
        positions = positions.where((positions >= 0) & (positions < len(table)), len(table))
        table = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)
    awq_ext.rotary_embedding_neox(positions, query, key, size, table)


def norm_and_sum(*arguments):
    return torch.stack(rms_norm_of_sum(*arguments, 1e-5, True))


def query_and_key(*arguments):
    return torch.cat(rotate_joined(*arguments), 1)


def elementwise():
    # Whole vectors, unaligned ones, a ragged end, and rows longer than a block holds at once.
    for dtype, (width, offset) in itertools.product(
        FLOATS, [(96, 0), (96, 1), (77, 0), (33000, 0), (9001, 0)]
    ):
        draw = functools.partial(normal, dtype, offset=offset)
        yield awq_ext.layernorm_forward_cuda, draw(1, 3, width), draw(width), draw(1, 3, width), 1e-5
        yield add_rms_norm, draw(3, width), draw(3, width), draw(width), 1e-5, draw(3, width), True
        yield norm_and_sum, draw(3, width), draw(3, width), draw(3, width), draw(width)
        yield awq_ext.silu_and_mul, draw(3, width), draw(3, 2 * width)
    for width in 1024, 2048, 4096, 8192, 16384:  # a row takes more warps as it grows
        x = normal(FP16, 1, 2, width)
        yield awq_ext.layernorm_forward_cuda, x, normal(FP16, width), torch.zeros_like(x), 1e-5
    positions = torch.tensor([[0, 10, -1, 11, 2**32 + 1, -(2**63), 2**63 - 1, 5]])
    for dtype, (size, turned, offset) in itertools.product(FLOATS, [(64, 64, 0), (64, 32, 1), (22, 14, 0)]):
        draw = functools.partial(normal, dtype, offset=offset)
        query, key = draw(1, 8, 5, size), draw(1, 8, 2, size)
        yield rotate_or_nan, positions, query, key, size, draw(11, turned)
        yield query_and_key, torch.tensor([10, 0, 5]), draw(3, 7 * size), 5, 2, draw(11, size)


def routing():
    for tokens, experts, top in (
        (4, 3, 3),
        (37, 8, 2),
        (5, 60, 4),
        (5, 128, 8),
        (5, 250, 6),
        (4, 512, 8),
        (4, 1100, 40),
    ):
        logits = torch.randn(tokens, experts)
        logits[0, -1], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf
        outputs = (torch.zeros(tokens, top, dtype=dtype) for dtype in (FP32, INT32, INT32))
        yield awq_ext.topk_softmax, *outputs, logits
    problems = [(7, 3, 1), (37, 8, 16), (300, 513, 16), (9001, 70, 5), (1500, 4096, 16)]
    for (slots, experts, block), dtype in itertools.product(problems, [INT32, torch.int64]):
        ids = torch.randint(experts, (slots, 1), dtype=dtype)
        ids[:4, 0] = torch.tensor([-1, experts, torch.iinfo(dtype).min, torch.iinfo(dtype).max])
        blocks = min(slots, (slots + experts * (block - 1)) // block)  # the shortest outputs allowed
        outputs = (torch.full((length,), slots, dtype=INT32) for length in (block * blocks, blocks, 1))
        yield awq_ext.moe_alig_block_size, ids, experts, block, *outputs


def hostile(routing, slots, experts):
    """Slots and experts out of range, a count past the end, and a last block that is cut short."""
    end = int(routing.padded) - 15
    places, owners = routing.places[:end].clone(), routing.experts[: -(-end // 16)].clone()
    places[:4] = torch.tensor([-1, slots + 1, LOWEST, HIGHEST])
    owners[1:4] = torch.tensor([experts, -1, HIGHEST])
    return places, owners, torch.tensor([HIGHEST], dtype=INT32)


def helpers():
    """The kernels that only a rare matmul, or the benchmark, launches."""
    k = 2**17 + 8  # a row that no shared memory holds
    layer = ActOrder(k, 8, k // 3 + 1, "cpu", exact=True)

    def act_order(x, *packed):
        return layer.bind_bare(*packed)(x)

    yield act_order, layer.small_integers(2), *layer.packed

    def read_floor(data, sink):
        if data.is_cuda:
            extension_of_layout["gemm"].require().read_floor(0, data.data_ptr(), data.nbytes, sink.data_ptr())

    yield read_floor, torch.zeros(4 * 100_003, dtype=INT32), torch.zeros(1, dtype=INT32)


def grouped():
    # Tokens, K, N and the group size: one laps the ring of stages and joins blocks, one has a ragged N and
    # ends inside a stage, and one is for the portable loop alone.
    problems = [(75, 1280, 160, 128), (9, 160, 72, 32), (9, 77, 40, 77)]
    kernels = set()
    for (number, problem), (turn, dtypes) in itertools.product(
        enumerate(problems), enumerate(DTYPES.values())
    ):
        (tokens, k, n, group_size), (dtype, scale_dtype) = problem, dtypes
        experts = Experts(6, Weights(k, n, group_size, torch.device("cpu")), scale_dtype)
        # Expert 5 takes a slot of every token, and expert 2 none.
        ids = torch.stack([torch.tensor([0, 1, 3, 4])[torch.arange(tokens) % 4], torch.full((tokens,), 5)], 1)
        sound, weights = Routing.expected(ids, 6), torch.rand(tokens, 2)
        shared = normal(dtype, tokens, 1, k), *experts.tensors, weights
        per_slot = normal(dtype, tokens, 2, k), *experts.tensors, weights
        problem = Problem(torch.device("cuda"), 2 * tokens, k, n, group_size, dtype, scale_dtype, experts=6)
        for plan in every_grouped_plan(problem):
            # No address depends on the dtypes, so they take turns. But each kernel runs at least once.
            kernel = (
                (number, plan._replace(splits=min(plan.splits, 2))) if turn == number else (plan[:4], dtypes)
            )
            if turn == number:
                yield awq_ext.grouped_gemm_forward, *shared, *sound, False, 8
            if kernel not in kernels:
                kernels.add(kernel)
                yield awq_ext.grouped_gemm_forward, *per_slot, *hostile(sound, 2 * tokens, 6), True, 8
        negative = torch.tensor([LOWEST], dtype=INT32)
        yield awq_ext.grouped_gemm_forward, *shared, *sound._replace(padded=negative), False, 8


def every_grouped_plan(problem):
    """Forces each in turn."""
    for override in GPU_PATHS.values():
        with overriding(override):
            plans = [] if problem.obstacles()[override.loop] else problem.candidates()
        for index, plan in enumerate(plans):
            with overriding(override._replace(candidate=index)):
                yield plan


PARTS = {
    part.__name__: part
    for part in (attention, steps, cut_contexts, copies, elementwise, routing, helpers, grouped)
}


def main(names):
    torch.manual_seed(0)
    for name in names:
        calls = 0
        for call in PARTS[name]():
            compare(*call)
            calls += 1
        print(f"{name}: {calls} calls matched")


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
