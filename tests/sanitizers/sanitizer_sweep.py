"""Some layouts' kernels on small ragged problems; test_sanitizer.py runs this under compute-sanitizer."""

import contextlib
import itertools
import sys

import torch

from calls import Experts, Grouped, skewed_ids, uniform_ids
from fp8_calls import KINDS as FP8_KINDS
from fp8_calls import exact_rows, has_fp8, op_of
from kernels_py import force_solution
from kernels_py._ops.matmul import awq_gemm
from kinds import KINDS, TILED
from matmul_calls import TiledExperts, TiledGrouped
from support import BF16, DTYPES, FP16, GPU_PATHS, dequantize, every_gpu_path, every_plan

# Kind, M, K, N, group size, and the splits to run. Every layout has a case that laps the ring of stages,
# one that ends inside a stage, one with a ragged N, and one in which a block walks over several tiles.
CASES = [
    ("gemm", 35, 1280, 288, 128, (1, 3, 4)),
    ("gemm", 131, 320, 96, 64, (1, 2)),
    ("gemm", 3, 77, 40, 77, (1,)),
    ("gemm", 5, 160, 72, 32, (2,)),
    ("gemm", 2120, 128, 32, 128, (1,)),
    ("gemm", 8500, 256, 32, 128, (2,)),  # split in the last wave alone
    ("gemv", 35, 2304, 160, 128, (1, 3)),
    ("gemv", 131, 320, 96, 64, (1, 2)),
    ("gemv", 3, 72, 37, 72, (1,)),
    ("gemv", 5, 160, 37, 32, (2,)),
    ("gemv", 2120, 128, 32, 128, (1,)),
    ("decode", 35, 1280, 288, 128, (1, 3)),
    ("decode", 131, 320, 96, 64, (1, 2)),
    ("decode", 5, 192, 36, 32, (2,)),
    ("decode", 2120, 128, 32, 128, (1,)),
    ("prefill", 3, 896, 36, 224, (1,)),
    ("gptq", 35, 1280, 288, 128, (1, 3)),
    ("gptq", 131, 320, 96, 128, (1, 2)),
    ("gptq", 3, 72, 40, 72, (1,)),
    ("gptq", 2120, 128, 32, 128, (1,)),
    ("act-order", 5, 168, 72, 32, (2,)),
    ("uneven", 5, 200, 32, 64, (1,)),
    ("exl2", 35, 1280, 288, 128, (1, 3)),
    ("exl2-uneven", 131, 480, 96, 32, (1, 2)),
    ("exl2-2bit", 3, 96, 40, 64, (1,)),
    ("exl2-3bit", 5, 160, 32, 32, (2,)),
    ("exl2-5bit", 2120, 128, 32, 128, (1,)),
    # The tiled layouts copy in one way, but for their two forms of scales.
    *((name, 35, 1184, 160, 128, (1, 3)) for name in ("int8", "nvfp4")),
    ("int8", 3, 77, 40, 77, (1,)),
    ("int8", 2120, 128, 32, 32, (1,)),
    ("fp8", 131, 640, 96, 640, (1,)),
    ("nvfp4", 5, 48, 72, 16, (1,)),
    *((name, 131, 160, 96, 64, (1,)) for name in TILED),
]


@contextlib.contextmanager
def without_cublas():
    """Its kernels have hazards of their own, so the CPU stands in. Ours on that path still run."""

    def multiply(x, weights, dtype, *, out):
        return out.copy_(x.cpu().to(dtype) @ weights.cpu().to(dtype))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype_out", multiply, "CUDA")
        yield


def sweep(layout, streams=True):
    calls, kernels = 0, set()
    dtypes = [pair for pair in DTYPES.values() if layout not in TILED or pair[1] == FP16]
    for number, case in enumerate(case for case in CASES if KINDS[case[0]].layout == layout):
        name, m, k, n, group_size, splits = case
        for turn, (dtype, scale_dtype) in enumerate(dtypes):
            layer = KINDS[name](k, n, group_size, "cpu", scale_dtype, exact=True)
            x = layer.small_integers(m, dtype)
            expected, x = layer.expected(x), x.cuda()
            layer.move_packed("cuda")
            matmul = layer.bind_bare(*layer.packed)
            if layout == "gemm":
                assert torch.equal(dequantize(*layer.packed).cpu(), layer.dense.to(scale_dtype))
            for override in every_gpu_path(layer, dtype):
                for plan in every_plan(layer, m, dtype, override):
                    if plan.streaming_blocks and not streams:
                        continue
                    # No address depends on the dtypes, so they take turns, but every kernel runs.
                    kernel = *plan[:4], plan.partials > 1, plan.streaming_blocks > 0, dtype, scale_dtype
                    if plan.splits in splits and (turn == number % len(dtypes) or kernel not in kernels):
                        assert torch.equal(matmul(x).cpu(), expected), (case, plan)
                        kernels.add(kernel)
                        calls += 1
    more = (
        sweep_fusion(layout, streams),
        sweep_experts(layout),
        sweep_tile_counter(layout, streams),
        sweep_fp8(layout, streams),
    )
    print(f"{calls + sum(more)} matmuls matched")


def sweep_fusion(layout, streams):
    """The epilogue is the same for every layout, so the first one stands for all."""
    if layout != "gemm":
        return 0
    layer, calls = KINDS["gemm"](384, 96, 128, "cpu", exact=True), 0
    x, bias, residual = layer.small_integers(35), torch.ones(96).half(), torch.ones(35, 96).half()
    expected = (x.double() @ layer.dense + 2).half()
    layer.move_packed("cuda")
    x, bias, residual = x.cuda(), bias.cuda(), residual.cuda()
    for override in every_gpu_path(layer, x.dtype):
        for plan in every_plan(layer, len(x), x.dtype, override):
            if streams or not plan.streaming_blocks:
                assert torch.equal(awq_gemm(x, *layer.packed, bias, residual).cpu(), expected), plan
                assert awq_gemm(x, *layer.packed, bias, None, 1).cpu().isfinite().all(), plan
                calls += 2
    return calls


def sweep_experts(layout):
    """sanitizer_decoder_sweep.py has the gemm layout's, with hostile routing."""
    if layout not in TILED:
        return 0
    experts, kernels = TiledExperts(TILED[layout], 3, 160, 96, 64, "cpu", exact=True), set()
    experts.first.device = torch.device("cuda")
    for dtype in FP16, BF16:
        call = TiledGrouped(experts, skewed_ids(40, 2, 3), dtype)
        expected = call.exact_gemm(**call.arguments)[0].to(dtype)
        arguments = [each.cuda() if torch.is_tensor(each) else each for each in call.arguments.values()]
        for override in every_gpu_path(experts, dtype):
            for plan in every_plan(experts, 80, dtype, override):
                if (kernel := (*plan[:4], plan.partials > 1, dtype)) not in kernels:
                    assert torch.equal(call.function(*arguments).cpu().flatten(0, 1), expected), plan
                    kernels.add(kernel)
    return len(kernels)


def sweep_tile_counter(layout, streams):
    """With more elastic tiles than the GPU has SMs. Blocks poll for the counter as they do under stream-K."""
    if layout != "gemm" or not streams or not has_fp8("cuda"):
        return 0
    experts = Experts(500, 128, 32, 128, "cpu")
    call = Grouped(experts, uniform_ids(700, 2, 500))
    expected, experts.device = call.exact_gemm(**call.arguments)[0].half(), torch.device("cuda")
    arguments = [each.cuda() if torch.is_tensor(each) else each for each in call.arguments.values()]
    for plan in every_plan(experts, 1400, FP16, GPU_PATHS["wgmma"]):
        assert torch.equal(call.function(*arguments).cpu().flatten(0, 1), expected), plan
    return 1


def sweep_fp8(layout, streams):
    """One case laps the ring, one is ragged, and the last has a row that shared memory does not hold."""
    kinds = [kind for kind in FP8_KINDS.values() if kind.layout == layout] if has_fp8("cuda") else []
    cases, kernels = [(141, 1152, 160, 128), (9, 192, 32, 32), (2, 60160, 32, 128)], set()
    for kind, (m, k, n, group_size), (dtype, scale_dtype) in itertools.product(kinds, cases, DTYPES.values()):
        layer = kind(k, n, group_size, "cpu", scale_dtype, exact=True)
        x = exact_rows(layer, m, dtype)
        expected, x = layer.expected(x), x.cuda()
        layer.move_packed("cuda")
        multiply = op_of(layer)
        for index, plan in enumerate(layer.problem(m, dtype)._replace(has_fp8_x=True).candidates()):
            way = (*plan[:4], plan.cluster > 1, plan.partials > 1, plan.streaming_blocks > 0)
            kernel = kind, k, dtype, scale_dtype, () if k > 2**15 else way if dtype == FP16 else way[:4]
            if kernel not in kernels and (streams or not plan.streaming_blocks):
                with force_solution(index):
                    assert torch.equal(multiply(x).cpu(), expected), (k, plan)
                kernels.add(kernel)
    return len(kernels)


if __name__ == "__main__":
    with without_cublas() if "--without-cublas" in sys.argv else contextlib.nullcontext():
        for name in sys.argv[1].split("+"):
            sweep(name, "--without-stream-k" not in sys.argv)
