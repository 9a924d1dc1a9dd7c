import pytest
import torch

from calls import EDGE_COUNTS, NAN, Experts, Grouped, ids_with_counts, skewed_ids, uniform_ids
from kernels_py import force_main_loop
from kernels_py._ops.grouped import awq_grouped_gemm
from kernels_py._runtime.plans import Override, overriding
from matmul_calls import assert_gated
from support import FP16, assert_same, each_dtype, each_gpu_route, every_plan, poison_next_output, refused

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
    assert route.override.loop == "simt" or {plan.tokens for plan in plans} == {
        16,
        144 if route.override.loop == "wgmma" else 64,
    }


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


@each_gpu_route
@each_dtype
@pytest.mark.parametrize("gate", [1, 2], ids=["silu", "gelu_tanh"])
def test_every_plan_applies_the_gate(route, dtypes, gate):
    experts = Experts(len(EDGE_COUNTS), 384, 288, 128, "cuda", dtypes[1])
    ids = ids_with_counts(EDGE_COUNTS, 2)
    ids[::7, 0] = -1
    with route.taken_by(experts, dtypes[0]):
        for some in ids[:9], ids:
            call = Grouped(experts, some, dtypes[0], mul_weights=False)
            exact = call.exact_gemm(**call.arguments)[0]
            for plan in every_plan(experts, some.numel(), dtypes[0], route.override):
                poison_next_output(some.numel(), experts.n // 2, "cuda", plan.partials)
                y = awq_grouped_gemm(*list(call.arguments.values())[:-1], gate)
                assert_gated(y.flatten(0, 1), exact, ["silu", "gelu_tanh"][gate - 1])


def elastic_tiles(experts, slots, dtype):
    problem = experts.problem(slots, dtype)
    if problem.obstacles()["wgmma"]:
        pytest.skip("needs a Hopper GPU and code compiled for 9.0a")
    return overriding(Override(candidate=[plan.tokens for plan in problem.candidates()].index(144)))


@each_dtype
@pytest.mark.parametrize("group_size", [64, 128])
def test_elastic_tiles_of_every_height(dtypes, group_size):
    """Runs also end on either side of a search's 32 blocks, and of the longest that it follows."""
    counts = [*range(9, 320, 16), 16 * 31, 16 * 32, 16 * 33, 16 * 288, 16 * 290 + 1, 1]
    experts = Experts(len(counts), 640, 544, group_size, "cuda", dtypes[1])
    ids = ids_with_counts(counts)
    with elastic_tiles(experts, len(ids), dtypes[0]):
        Grouped(experts, ids, dtypes[0]).verify()


def test_each_replay_draws_its_tiles_anew():
    """The counter's flag has the same stamp every time, and the number of tiles changes."""
    experts = Experts(40, 256, 2080, 128, "cuda")
    routings = (
        uniform_ids(500, 2, 40),
        torch.full((500, 2), -1),
        skewed_ids(500, 2, 40),
        torch.full((500, 2), 3),
    )
    first, *calls = (Grouped(experts, ids) for ids in (routings[0], *routings, *routings))
    with elastic_tiles(experts, 1000, FP16):
        first.verify()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ys = [first.function(*first.arguments.values()) for _ in range(3)]
    for call in calls:
        for name in "x", "topk_weights", *call.ROUTING:
            first[name].copy_(call[name])
        graph.replay()
        assert_same([y.flatten(0, 1) for y in ys], [call.exact_gemm(**call.arguments)[0].half()] * 3)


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
