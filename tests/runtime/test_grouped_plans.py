import pytest
import torch

from calls import EDGE_COUNTS, NAN, Experts, Grouped, ids_with_counts, skewed_ids, uniform_ids
from kernels_py import force_main_loop
from support import FP16, each_dtype, each_gpu_route, every_plan, poison_next_output, refused

pytestmark = pytest.mark.gpu


def assert_every_plan_is_exact(call, override):
    """With one sync for all. Returns the plans."""
    experts, dtype, slots = call.experts, call["x"].dtype, call["topk_weights"].numel()
    exact, _, is_defined = call.exact_gemm(**call.arguments)
    arguments, expected, plans, flags = call.fresh(), exact.to(dtype), [], []
    for plan in every_plan(experts, slots, dtype, override):
        poison_next_output(slots, experts.n, "cuda", plan.partials)
        flags.append(((call.run(arguments)[0].flatten(0, 1) != expected).any(1) & is_defined).any())
        plans.append(plan)
    failing = [str(plan) for plan, wrong in zip(plans, torch.stack(flags).tolist(), strict=True) if wrong]
    assert failing == [], f"{slots} slots"
    return plans


@each_gpu_route
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (2176, 416, 128),
        (1152, 288, 64),
        (1280, 160, 32),
        (1152, 96, 96),
        (2304, 96, 256),
        (1056, 160, 32),  # ends a quarter into a stage
        (1000, 104, 1000),
    ],
    ids=str,
)
def test_every_tile_and_split(route, dtypes, shape):
    counts = torch.tensor(EDGE_COUNTS)
    experts, edges = Experts(len(counts), *shape, "cuda", dtypes[1]), ids_with_counts(EDGE_COUNTS, 2)
    experts.packed.scales[counts == 0] = NAN
    with route.taken_by(experts, dtypes[0]):
        plans = [
            plan
            for ids, shared, mul_weights in [
                (edges[:1], True, False),
                (edges[:16], False, True),
                (edges, True, True),
                (edges, False, False),
            ]
            for plan in assert_every_plan_is_exact(
                Grouped(experts, ids, dtypes[0], shared, mul_weights), route.override
            )
        ]
    assert {plan.splits for plan in plans} >= {1, 2, 3}
    assert route.override.loop == "simt" or {plan.tokens for plan in plans} == {16, 64}


@each_gpu_route
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "by-slot"])
@pytest.mark.parametrize("tokens", [3, 25, 200])
def test_every_plan_with_garbage_or_no_routing(route, shared, tokens):
    """All blocks of a cluster must agree that a tile is empty, or some would wait for ever."""
    experts = Experts(5, 1152, 160, 128, "cuda")
    calls = [
        Grouped(experts, skewed_ids(tokens, 2, 5), shared=shared).scramble(tokens),
        Grouped(experts, uniform_ids(tokens, 2, 9) - 2, shared=shared),
        Grouped(experts, torch.full((tokens, 2), -1), shared=shared),
    ]
    with route.taken_by(experts, FP16):
        for call in calls:
            assert_every_plan_is_exact(call, route.override)


@each_gpu_route
@pytest.mark.parametrize(
    ("draw", "tokens", "top", "shape"),
    [
        (uniform_ids, 16, 8, (128, 768, 544, 128)),
        (uniform_ids, 100, 8, (512, 256, 288, 64)),
        (skewed_ids, 4001, 8, (512, 256, 288, 128)),
        (skewed_ids, 1111, 2, (8, 384, 4384, 128)),
        (uniform_ids, 1, 2, (4, 256, 40992, 128)),
    ],
)
def test_more_tiles_than_the_gpu_holds(route, draw, tokens, top, shape):
    """A block that takes several tiles meets new experts, and tiles that are empty."""
    experts = Experts(*shape, "cuda")
    ids = draw(tokens, top, experts.count)
    with route.taken_by(experts, FP16):
        assert_every_plan_is_exact(Grouped(experts, ids), route.override)
        assert_every_plan_is_exact(Grouped(experts, ids, shared=False).scramble(0), route.override)


@pytest.mark.parametrize("shape", [(576, 192, 64), (1000, 8, 1000), (768, 2048, 128)], ids=str)
def test_ragged_experts_stay_on_tensor_cores(shape):
    experts = Experts(4, *shape, "cuda")
    assert all(experts.problem(slots, FP16).plan().loop.endswith("mma") for slots in (1, 17, 3333))


def test_forcing_picks_the_kernel_that_runs():
    call = Grouped(Experts(3, 256, 64, 64, "cuda"), uniform_ids(2, 2, 3))
    for loop, obstacle in call.experts.problem(4, FP16).obstacles().items():
        if not obstacle:
            with force_main_loop(loop), torch.profiler.profile() as profile:
                call.run(call.arguments)
                torch.cuda.synchronize()
            assert any(f"::{loop}_kernel" in event.name for event in profile.events())


def test_a_forced_loop_that_cannot_run_says_why():
    call = Grouped(Experts(3, 192, 64, 16, "cuda"), uniform_ids(2, 2, 3))
    with (
        refused("mma main loop was forced, but the group size is not a multiple of 32"),
        force_main_loop("mma"),
    ):
        call.run(call.arguments)
    call.verify()
