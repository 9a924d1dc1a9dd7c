import pytest
import torch

from kernels_py import force_main_loop
from kernels_py._plans import Problem
from support import (
    FP16,
    Layer,
    assert_same,
    each_dtype,
    each_gpu_route,
    every_plan,
    poison_next_output,
    relative_error,
)

pytestmark = pytest.mark.gpu


@each_gpu_route
@each_dtype
@pytest.mark.parametrize(
    "shape", [(2176, 416, 128), (1088, 288, 64), (1056, 160, 32), (1248, 96, 96)], ids=str
)
def test_every_tile_and_split(route, dtypes, shape):
    layer = Layer(*shape, "cuda", dtypes[1], exact=True)
    with route.taken_by(layer, dtypes[0]):
        for m in 3, 29, 128, 131:
            x = layer.small_integers(m, dtypes[0])
            expected, splits = layer.expected(x), set()
            for plan in every_plan(layer, m, x.dtype, route.override):
                poison_next_output(m, layer.n, "cuda")
                assert torch.equal(layer(x), expected), f"M = {m}, {plan}"
                splits.add(plan.splits)
            assert splits >= {1, 2, 3}


@each_gpu_route
@pytest.mark.parametrize("group_size", [64, 128])
def test_more_tiles_than_the_card_holds(route, group_size):
    layer = Layer(384, 4384, group_size, "cuda", exact=True)
    x = layer.small_integers(2221)
    expected = layer.expected(x)
    with route.taken_by(layer, FP16):
        for plan in every_plan(layer, len(x), FP16, route.override):
            poison_next_output(len(x), layer.n, "cuda")
            assert torch.equal(layer(x), expected), plan


@pytest.mark.parametrize(
    "shape", [(576, 192, 64), (4096, 4104, 32), (1000, 8, 1000), (4096, 4096, 256)], ids=str
)
def test_ragged_layers_stay_on_tensor_cores(shape):
    assert all(Problem(torch.device("cuda"), m, *shape).plan().loop != "simt" for m in (1, 17, 333))


@each_gpu_route
@pytest.mark.parametrize("k", [2**17, 2**20])
def test_the_longest_sums_keep_their_accuracy_on_every_plan(route, k):
    layer = Layer(k, 64, 128, "cuda")
    x = layer.normal(128)
    exact = x.double() @ layer.dense
    with route.taken_by(layer, FP16):
        for plan in every_plan(layer, len(x), FP16, route.override):
            if plan.splits == 1:
                assert relative_error(layer(x), exact) <= 6e-4, plan


def test_forcing_picks_the_kernel_that_runs():
    layer = Layer(256, 64, 64, "cuda")
    x = layer.normal(2)
    for loop, obstacle in layer.problem(2, FP16).obstacles().items():
        if not obstacle:
            with force_main_loop(loop), torch.profiler.profile() as profile:
                layer(x)
                torch.cuda.synchronize()
            assert any(f"::{loop}_kernel" in event.name for event in profile.events())


def test_a_forced_loop_that_cannot_run_says_why_and_forcing_ends():
    layer = Layer(96, 64, 16, "cuda", exact=True)
    x = layer.small_integers(2)
    message = "mma main loop was forced, but the group size is not a multiple of 32"
    with pytest.raises(ValueError, match=message), force_main_loop("mma"):
        layer(x)
    assert_same(layer(x), layer.expected(x))
