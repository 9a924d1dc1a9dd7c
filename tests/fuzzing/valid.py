"""Random valid calls. Each maker takes a random.Random and a device, and returns a Call."""

import math

import torch

import attention_cases
import kinds
from attention_calls import CopyKv, attention_of
from calls import (
    FP32,
    Activation,
    Align,
    Experts,
    Grouped,
    JoinedRotary,
    Lora,
    Norm,
    NormOfSum,
    Rotary,
    TopK,
    skewed_ids,
    uniform_ids,
)
from fp8_calls import Fp8Matmul, Fp8Weights, has_fp8
from kernels_py._runtime.plans import Override, overriding
from matmul_calls import Dequantize, TiledExperts, TiledGrouped, matmul_with
from paged_calls import PagedStep, PagedStore
from step_calls import DenseGemv, RingStep, Sample, SlotSum
from support import BF16, DTYPES, FP16, GPU_PATHS, can_run
from views import VIEWS

FLOATS = FP16, BF16, FP32
GROUP_SIZES = 1, 3, 8, 16, 24, 96, 160, 192, 256, *[32, 64, 128, 128] * 4


def size(draw, most, least=1):
    """Small ones are as likely as large ones, and a third lie at the edge of a power of two."""
    value = round(math.exp(draw.uniform(0, math.log(most))))
    if draw.random() < 1 / 3:
        value = 2 ** round(math.log2(value)) + draw.choice([-1, 0, 1])
    return max(least, min(value, most))


def multiple(draw, most, steps):
    step = draw.choice(steps)
    return step * size(draw, max(1, most // step))


def tokens(draw, most):
    return 0 if draw.random() < 0.02 else size(draw, most)


def scaled(device, most):
    """The CPU has no tiles or splits to fill."""
    return most if device.type == "cuda" else most // 8


def matrix_shape(draw, device, holds):
    while True:
        group_size, most = draw.choice(GROUP_SIZES), scaled(device, 8192)
        k = multiple(draw, most, [group_size, group_size, math.lcm(group_size, 64), 8, 32])
        n = multiple(draw, scaled(device, 4608), [1, 4, 8, 32, 32, 32, 128])
        shape = k, n, k if draw.random() < 0.1 else min(group_size, k)
        if k * n <= 2**22 and holds(*shape):
            return shape


def matmul(draw, device):
    kind = draw.choice([kind for kind in kinds.KINDS.values() if can_run(kind.layout, device)])
    if draw.random() < 0.5:  # or EXL2's many kinds would outnumber the rest
        kind = draw.choice([kind for kind in kinds.LAYOUTS.values() if can_run(kind.layout, device)])
    dtype, scale_dtype = draw.choice(list(DTYPES.values()))
    while True:
        layer = kind(*matrix_shape(draw, device, kind.holds), device, scale_dtype, draw.random() < 0.7)
        is_refused = isinstance(layer, kinds.ActOrder) and len(layer.zeros) > 1 and not layer.g_idx.any()
        if not is_refused:
            break
    call = matmul_with(layer, tokens(draw, scaled(device, 4400)), dtype)
    call.holds_the_promised_error = kind is not kinds.Exl2Subnormal  # whose results underflow
    return call


def fp8_matmul(draw, device):
    if not has_fp8(device):
        return matmul(draw, device)
    kind, (dtype, scale_dtype) = draw.choice([kinds.Layer, Fp8Weights]), draw.choice(list(DTYPES.values()))
    shape = matrix_shape(
        draw, device, lambda k, n, g: kind.holds(k, n, g) and n % 32 == 0 and (g % 32 == 0 or g == k)
    )
    layer = kind(*shape, device, scale_dtype, draw.random() < 0.7)
    return Fp8Matmul(layer, tokens(draw, scaled(device, 4400)), dtype)


def random_experts(draw, device, scale_dtype):
    k, n, group_size = matrix_shape(draw, device, lambda k, n, g: k % g == n % 8 == 0 and k * n <= 2**18)
    return Experts(size(draw, 24), k, n, group_size, device, scale_dtype, draw.random() < 0.7)


def dequantize(draw, device):
    return Dequantize(random_experts(draw, device, draw.choice([FP16, BF16])))


def grouped(draw, device):
    dtype, scale_dtype = draw.choice(list(DTYPES.values()))
    if draw.random() < 0.5:
        experts, make = random_experts(draw, device, scale_dtype), Grouped
    else:
        kind, make = draw.choice(list(kinds.TILED.values())), TiledGrouped
        shape = matrix_shape(draw, device, lambda k, n, g: kind.holds(k, n, g) and k * n <= 2**18)
        experts = TiledExperts(kind, size(draw, 12), *shape, device, scale_dtype, draw.random() < 0.7)
    ids = draw.choice([uniform_ids, skewed_ids])(tokens(draw, 200), size(draw, 8), experts.count)
    call = make(experts, ids, dtype, shared=draw.random() < 0.5, mul_weights=draw.random() < 0.5)
    return call.scramble(draw.random()) if ids.numel() and draw.random() < 0.2 else call


def attention(draw, device):
    kind, dtype = draw.choice([*attention_cases.KINDS.values(), attention_cases.Masked]), draw.choice(FLOATS)
    step = 16 // dtype.itemsize if kind is attention_cases.Ring else 4
    head_size, kv_heads = multiple(draw, 256, [step, 16, 64]), size(draw, 4)
    batch, room = tokens(draw, 8), size(draw, scaled(device, 4000))
    options = {
        "batch": batch,
        "heads": (kv_heads * size(draw, 20), kv_heads),
        "size": head_size,
        "room": room,
    }
    if draw.random() < 0.6:
        options["lengths"] = [
            draw.choice([-1, 0, 2**31 - 2, *[size(draw, 2 * room)] * 7]) for _ in range(batch)
        ]
    if kind is attention_cases.Ring:
        options["timestep"] = size(draw, 3 * room) - 1
        options["rotary"] = 2 * draw.randint(0, head_size // 2), draw.choice([1e4, 5e5]), draw.random() < 0.5
    else:
        options["scale"] = draw.choice([None, 0.05, -0.1])
    return attention_of(kind(device, dtype, alibi=draw.random() < 0.3, **options))


def copy(draw, device):
    dtype, shape = draw.choice(FLOATS), (tokens(draw, 4), size(draw, 8), size(draw, 100), size(draw, 256))
    return CopyKv(device, shape, *draw.choice([(dtype, dtype), (dtype, torch.uint8), (torch.uint8, dtype)]))


def row_shape(draw, device):
    return tokens(draw, 40), *[3] * draw.randrange(2), multiple(draw, scaled(device, 40_000), [1, 8])


def norm(draw, device):
    return Norm(device, row_shape(draw, device), draw.choice(FLOATS), draw.choice([1e-6, 1e-2]))


def activation(draw, device):
    return Activation(device, row_shape(draw, device), draw.choice(FLOATS))


def rotary(draw, device):
    head_size, heads = multiple(draw, 256, [2, 16]), (size(draw, 32), size(draw, 8))
    rotated = draw.choice([head_size, 2 * draw.randint(1, head_size // 2)])
    call = Rotary(device, (tokens(draw, 40), size(draw, 3)), heads, head_size, rotated, draw.choice(FLOATS))
    if torch.device(device).type == "cuda":  # the CPU refuses a position that leaves the table
        call["positions"].sub_(draw.choice([0, 20, -20]))
    return call


def topk(draw, device):
    experts = size(draw, 1200)
    call = TopK(device, tokens(draw, 50), experts, size(draw, min(experts, 40)))
    if draw.random() < 0.3:
        call["gating_output"].round_()  # ties
    return call


def align(draw, device):
    experts = size(draw, 4096)
    ids = draw.choice([uniform_ids, skewed_ids])(
        tokens(draw, 1500), size(draw, 8), experts + 1
    ) - draw.randrange(2)
    return Align(device, ids.to(draw.choice([torch.int32, torch.int64])), experts, size(draw, 64))


def step(draw, device):
    dtype, count, room = draw.choice([FP16, BF16]), size(draw, 33), size(draw, 2000, 40)
    kv_heads = size(draw, 3)
    shape = {
        "tokens": count,
        "room": room,
        "size": multiple(draw, 256, [8, 16, 64]),
        "heads": (kv_heads * size(draw, 10), kv_heads),
    }
    lengths = [draw.randrange(3 * room) for _ in range(size(draw, 3))]
    makers = [
        lambda: RingStep(
            device,
            dtype,
            lengths,
            is_fp8=draw.random() < 0.3,
            poisoned=False,
            window=size(draw, 4000),
            **shape,
        ),
        lambda: PagedStep(
            device,
            dtype,
            [size(draw, 3 * room) - 1 for _ in range(size(draw, 40))],
            heads=shape["heads"],
            size=shape["size"],
            page=2 ** draw.randrange(8),
            poisoned=False,
            window=size(draw, 20000),
        ),
        lambda: PagedStore(device, dtype, tokens(draw, 300), heads=kv_heads, size=shape["size"]),
        lambda: JoinedRotary(device, tokens(draw, 300), shape["heads"], 2 * size(draw, 128), dtype),
        lambda: NormOfSum(device, (tokens(draw, 40), size(draw, 20000)), dtype),
        lambda: Sample(
            device, tokens(draw, 20), size(draw, 70000), dtype, (draw.uniform(0.1, 2), size(draw, 100), 1, 0)
        ),
        lambda: SlotSum(device, dtype, tokens(draw, 40), size(draw, 12), size(draw, 3000)),
        lambda: DenseGemv(device, dtype, tokens(draw, 300), size(draw, 5000), draw.random() < 0.5),
    ]
    return draw.choice(makers)()


def lora(draw, device):
    count = draw.randint(1, 3)
    is_interleaved, gate = (count == 2 and draw.random() < 0.5), draw.randrange(3) * (count == 2)
    widths = [size(draw, 600)] * 2 if is_interleaved or gate else [size(draw, 600) for _ in range(count)]
    parts = [(width, draw.choice([None, 8, 16, 64, size(draw, 300)])) for width in widths]
    dtype, is_wide = draw.choice([FP16, BF16]), draw.random() < 0.5
    return Lora(device, tokens(draw, 40), size(draw, 5000), parts, dtype, is_wide, is_interleaved, gate)


SHARES = {matmul: 60, grouped: 10, attention: 12, dequantize: 3, copy: 2} | {
    norm: 3,
    activation: 2,
    rotary: 3,
    topk: 2,
    align: 3,
    step: 8,
    lora: 3,
    fp8_matmul: 10,
}


def random_call(draw, device):
    [make] = draw.choices(list(SHARES), SHARES.values())
    return make(draw, device)


def random_plan(draw, device, call):
    """The planner's choice, or any candidate of any main loop that can run the call."""
    if device.type != "cuda" or not hasattr(call, "problem") or draw.random() < 0.25:
        return Override()
    problem, paths = call.problem(), []
    for override in GPU_PATHS.values():
        with overriding(override):
            if not problem.obstacles()[override.loop]:
                # The more plans a loop has, the more often it is drawn, and wgmma serves the fewest shapes.
                weight = {"wgmma": 6, "mma": 2}.get(override.loop, 1)
                paths += [override._replace(candidate=draw.randrange(len(problem.candidates())))] * weight
    call.holds_the_promised_error = False  # it takes the planner's choice, where few weights differ
    return draw.choice(paths)


def random_views(draw, call):
    views = {}
    for view in draw.sample(list(VIEWS.values()), draw.choice([0, 0, 1, 3])):
        views |= {name: tensor for name, tensor in call.viewed(view).items() if draw.random() < 0.5}
    return views


def check(draw, device):
    """Returns what was tried, for the run's tally."""
    call = random_call(draw, device)
    with overriding(random_plan(draw, device, call)):
        call.verify(**random_views(draw, call))
        if not hasattr(call, "problem"):
            return type(call).__name__
        problem = call.problem()
        loop = problem.plan().loop if device.type == "cuda" else "PyTorch"
        return f"{'grouped' if problem.experts else problem.layout} on {loop}"
