import pytest
import torch

from kernels_py import force_main_loop
from kernels_py._runtime.plans import Override, Problem
from kinds import LAYOUTS, ONE_WIDTH, TILED, each_kind, each_layer, only
from support import (
    FP16,
    assert_same,
    each_dtype,
    each_gpu_route,
    every_plan,
    poison_next_output,
    relative_error,
)

pytestmark = pytest.mark.gpu


def failing_plans(layer, x, override):
    """Runs every plan, with one sync for all. Returns those that got a bit wrong, and all of them."""
    expected, plans, flags = layer.expected(x), [], []
    for plan in every_plan(layer, len(x), x.dtype, override):
        poison_next_output(len(x), layer.n, "cuda", plan.partials)
        flags.append((layer(x) != expected).any())
        plans.append(plan)
    return [str(plan) for plan, wrong in zip(plans, torch.stack(flags).tolist(), strict=True) if wrong], plans


@each_gpu_route
@each_dtype
@each_layer(
    (LAYOUTS, [(4352, 416, 128), (1088, 288, 64), (1216, 160, 32), (1344, 96, 96)]),
    (LAYOUTS, [(4608, 96, 256), (704, 96, 704)]),
    (TILED, [(2336, 416, 128)]),
    (only("int8", "fp8"), [(1216, 160, 32), (704, 96, 704)]),
    (only("gemm", "gemv", "gptq", "exl2"), [(1056, 160, 32)]),  # ends a quarter into a stage
    (only("gemv", "decode"), [(1152, 37, 128), (1152, 36, 128)]),
    (only("gptq", "exl2"), [(1184, 96, 128)]),  # a short last group
    (only("uneven", "exl2-uneven"), [(1152, 96, 128)]),
)
def test_every_tile_and_split(route, dtypes, make):
    layer = make("cuda", dtypes[1], exact=True)
    with route.taken_by(layer, dtypes[0]):
        for m in 3, 29, 128, 131:
            failing, plans = failing_plans(layer, layer.small_integers(m, dtypes[0]), route.override)
            assert failing == [], f"M = {m}"
            assert {plan.splits for plan in plans} >= ({1} if plans[0].loop == "blas" else {1, 2, 3})
            if plans[0].loop == "wgmma":
                assert {(plan.paired, plan.partials) for plan in plans} >= {(False, 2), (True, 1), (True, 2)}
                assert any(plan.streaming_blocks for plan in plans)


@each_gpu_route
@each_layer((ONE_WIDTH, [(1152, 160, 128), (1184, 160, 32)]))
def test_every_tile_and_split_at_one_exl2_width(route, make):
    """The widest width sizes the stages."""
    layer = make("cuda", exact=True)
    with route.taken_by(layer, FP16):
        for m in 3, 131:
            assert failing_plans(layer, layer.small_integers(m), route.override)[0] == [], f"M = {m}"


@each_gpu_route
@each_layer(
    (LAYOUTS, [(384, 4384, 64), (384, 4384, 128), (2304, 4384, 128)]),
    (only("int8", "mxfp4"), [(384, 4384, 128)]),
)
def test_more_tiles_than_the_gpu_holds(route, make):
    layer = make("cuda", exact=True)
    with route.taken_by(layer, FP16):
        assert failing_plans(layer, layer.small_integers(2221), route.override)[0] == []


@each_dtype
@each_layer((LAYOUTS, [(1152, 288, 128), (704, 288, 64)]))
def test_a_split_of_the_last_wave_alone(dtypes, make):
    layer = make("cuda", dtypes[1], exact=True)
    if reason := layer.problem(1, dtypes[0]).obstacles()["wgmma"]:
        pytest.skip(f"wgmma: {reason}")
    # Two tiles across, so a few more than one wave of the tallest, and ragged at both edges.
    m = 128 * (torch.cuda.get_device_properties().multi_processor_count // 2 + 3) - 5
    failing, plans = failing_plans(layer, layer.small_integers(m, dtypes[0]), Override("wgmma"))
    assert failing == []
    assert {plan.splits for plan in plans if plan.only_last_wave} >= {2, 3, 4}


@each_kind(LAYOUTS)
@pytest.mark.parametrize(
    "shape", [(576, 192, 64), (4096, 4104, 32), (960, 8, 960), (4096, 4096, 256)], ids=str
)
def test_ragged_layers_stay_on_tensor_cores(kind, shape):
    layer = kind(*shape, "cuda")
    assert all(layer.problem(m, FP16).plan().loop.endswith("mma") for m in (1, 17, 333))


def test_one_ragged_group_stays_on_tensor_cores():
    assert all(
        Problem(torch.device("cuda"), m, 1000, 8, 1000).plan().loop.endswith("mma") for m in (1, 17, 333)
    )


@each_gpu_route
@each_layer(
    (LAYOUTS, [(2**17, 64, 128)]), (only("gemm"), [(2**20, 64, 128)]), (only("exl2"), [(2**16, 64, 128)])
)
def test_the_longest_sums_keep_their_accuracy_on_every_plan(route, make):
    layer = make("cuda")
    x = layer.normal(128)
    exact = x.double() @ layer.dense
    with route.taken_by(layer, FP16):
        for plan in every_plan(layer, len(x), FP16, route.override):
            if plan.splits == 1:
                assert relative_error(layer(x), exact) <= 6e-4, plan


@each_kind(LAYOUTS)
def test_forcing_picks_the_kernel_that_runs(kind):
    layer = kind(256, 64, 64, "cuda")
    x = layer.normal(2)
    for loop, obstacle in layer.problem(2, FP16).obstacles().items():
        if not obstacle:
            with force_main_loop(loop), torch.profiler.profile() as profile:
                layer(x)
                torch.cuda.synchronize()
            kernel = "dequantize" if loop == "blas" else loop
            assert any(f"::{kernel}_kernel" in event.name for event in profile.events())


@each_kind(only("gemm", "gemv", "decode", "gptq"))
def test_a_forced_loop_that_cannot_run_says_why_and_forcing_ends(kind):
    layer = kind(192, 64, 16, "cuda", exact=True)
    x = layer.small_integers(2)
    message = "mma main loop was forced, but the group size is not a multiple of 32"
    with pytest.raises(ValueError, match=message), force_main_loop("mma"):
        layer(x)
    assert_same(layer(x), layer.expected(x))
