import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import (
    EDGE_COUNTS,
    INT32_MAX,
    INT32_MIN,
    NAN,
    Experts,
    Grouped,
    ids_with_counts,
    skewed_ids,
    uniform_ids,
)
from kernels_py._ops.grouped import awq_grouped_gemm
from support import (
    BF16,
    DTYPES,
    ERROR_LIMITS,
    FP16,
    assert_same,
    each_dtype,
    each_route,
    refused,
    relative_error,
)

SHAPES = [
    (512, 288, 128),
    (768, 160, 32),
    (384, 96, 64),
    (1024, 64, 256),
    (384, 32, 96),  # groups that straddle stages
    (576, 192, 64),  # K ends halfway into a stage
    (160, 96, 32),
    (200, 72, 200),  # one group, ending inside a chunk
    (77, 64, 77),  # rows of x that are not aligned
    (1, 32, 1),
    (256, 8, 64),
    (384, 328, 128),  # rows of qweight that are not aligned
    (96, 40, 16),
    (35, 24, 5),  # experts that are not aligned
]
each_form_of_x = pytest.mark.parametrize("shared", [True, False], ids=["shared", "by-slot"])


@each_route
@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_exact_products_match_bit_for_bit(route, dtypes, shape):
    experts = Experts(5, *shape, route.device, dtypes[1])
    cases = (1, 2, True, False), (1, 2, False, True), (19, 3, True, True), (170, 2, False, False)
    with route.taken_by(experts, dtypes[0]):
        for tokens, top, shared, mul_weights in cases:
            Grouped(experts, uniform_ids(tokens, top, 5), dtypes[0], shared, mul_weights).verify()


@each_route
@each_form_of_x
def test_experts_that_end_at_every_edge_of_a_block_or_tile(route, shared):
    experts = Experts(len(EDGE_COUNTS), 256, 96, 64, route.device)
    with route.taken_by(experts, FP16):
        Grouped(experts, ids_with_counts(EDGE_COUNTS, 2), shared=shared).verify()


@each_route
@pytest.mark.parametrize(
    ("draw", "tokens", "top", "count"),
    [
        (uniform_ids, 1, 1, 1),
        (uniform_ids, 333, 1, 1),
        (uniform_ids, 1, 8, 128),
        (uniform_ids, 16, 8, 128),
        (uniform_ids, 1, 10, 512),
        (uniform_ids, 70, 10, 512),
        (uniform_ids, 3, 40, 4),
        (skewed_ids, 700, 6, 512),
        (skewed_ids, 9001, 4, 64),
        (uniform_ids, 35003, 2, 8),
    ],
)
def test_any_routing(route, draw, tokens, top, count):
    experts = Experts(count, 128, 32, 32, route.device)
    with route.taken_by(experts, FP16):
        Grouped(experts, draw(tokens, top, count)).verify()


@each_route
@each_dtype
@pytest.mark.parametrize("group_size", [32, 128])
def test_one_hot_rows_reproduce_each_experts_weights(route, dtypes, group_size):
    experts = Experts(3, 256, 160, group_size, route.device, dtypes[1], exact=False)
    eye = torch.eye(256, dtype=dtypes[0], device=route.device)[:, None]
    expected = experts.dense[[2, 0, 1]].transpose(0, 1).to(dtypes[0])
    with route.taken_by(experts, dtypes[0]):
        for rows in 16, 256:
            call = Grouped(experts, torch.tensor([[2, 0, 1]] * rows), dtypes[0], mul_weights=False)
            results = [call.run(call.arguments | {"x": x})[0] for x in eye.split(rows)]
            assert_same(torch.cat(results), expected, f"T = {rows}")


@each_route
@each_dtype
@pytest.mark.parametrize(
    ("tokens", "k", "n", "group_size"), [(1, 512, 2048, 128), (16, 14336, 128, 128), (200, 768, 256, 32)]
)
def test_error_against_float64(route, dtypes, tokens, k, n, group_size):
    experts = Experts(2, k, n, group_size, route.device, dtypes[1], exact=False)
    call = Grouped(experts, uniform_ids(tokens, 2, 2), dtypes[0], shared=False)
    with route.taken_by(experts, dtypes[0]):
        [y] = call.run(call.arguments)
    assert relative_error(y.flatten(0, 1), call.exact_gemm(**call.arguments)[0]) <= ERROR_LIMITS[y.dtype]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    count=st.integers(1, 12),
    groups=st.integers(1, 5),
    group_size=st.sampled_from([1, 3, 16, 32, 64, 96, 128, 200]),
    words=st.integers(1, 20),
    routing=st.tuples(st.integers(1, 90), st.integers(1, 4)),
    dtypes=st.sampled_from(list(DTYPES.values())),
    options=st.tuples(st.booleans(), st.booleans()),
)
def test_every_element_is_within_the_rounding_bound(
    where, count, groups, group_size, words, routing, dtypes, options
):
    torch.manual_seed(0)
    experts = Experts(count, groups * group_size, 8 * words, group_size, where, dtypes[1], exact=False)
    Grouped(experts, uniform_ids(*routing, count), dtypes[0], *options).verify()


@each_route
def test_the_weight_multiplies_the_sum_before_it_is_rounded(route):
    experts = Experts(3, 256, 64, 64, route.device)
    call = Grouped(experts, uniform_ids(20, 2, 3))
    call["x"].mul_(2**14)
    call["topk_weights"].mul_(2**-26)  # in fp16 these would be zero
    with route.taken_by(experts, FP16):
        assert call.verify()[0].isfinite().all()
        assert call.verify(mul_weights=False)[0].isinf().any()


@each_route
@pytest.mark.parametrize("size", [2.0**60, 2.0**-60])
def test_bf16_never_passes_through_fp16(route, size):
    experts = Experts(3, 256, 64, 64, route.device)
    call = Grouped(experts, uniform_ids(20, 2, 3), BF16)
    with route.taken_by(experts, BF16):
        call.verify(x=call["x"] * size)


@each_route
@each_dtype
@pytest.mark.parametrize(
    "shape", [(256, 96, 128), (128, 32, 32), (160, 96, 32), (72, 40, 72), (35, 24, 5)], ids=str
)
def test_nan_scales_in_unused_experts_are_not_read(route, dtypes, shape):
    """They are what lies just past a ragged K or N, and zeros in x would not cancel them."""
    experts = Experts(7, *shape, route.device, dtypes[1])
    experts.packed.scales[::2] = NAN
    with route.taken_by(experts, dtypes[0]):
        for tokens in 2, 120:
            Grouped(experts, 2 * uniform_ids(tokens, 2, 3) + 1, dtypes[0]).verify()


@each_route
@each_form_of_x
@pytest.mark.parametrize("k", [256, 160])
def test_a_nan_stays_in_its_own_slots(route, shared, k):
    """Padding must not stand for the first or last row, and a ragged K must not reach the next."""
    experts = Experts(3, k, 64, 32, route.device)
    with route.taken_by(experts, FP16):
        for tokens in 7, 100:
            call = Grouped(experts, uniform_ids(tokens, 2, 3), shared=shared)
            call.verify(x=torch.full_like(call["x"], NAN))  # leaves NaN behind in shared memory
            call["x"][[0, 3, -1], :, 0] = call["topk_weights"][5, 1] = NAN
            assert call.verify()[0].isnan().sum() == 7 * 64
            assert call.verify(mul_weights=False)[0].isnan().sum() == 6 * 64


@each_route
@each_form_of_x
def test_a_slot_without_a_place_yields_zeros(route, shared):
    experts = Experts(4, 512, 96, 128, route.device)
    with route.taken_by(experts, FP16):
        for ids in uniform_ids(5, 2, 6) - 1, uniform_ids(150, 2, 6) - 1, torch.full((9, 2), -1):
            call, has_none = Grouped(experts, ids, shared=shared), ((ids < 0) | (ids >= 4)).to(route.device)
            call["topk_weights"][has_none] = NAN
            call["x"][has_none.all(1) if shared else has_none] = NAN
            assert (call.verify()[0][has_none] == 0).all()


@each_route
def test_the_count_and_each_length_end_the_routing(route):
    """Real routing follows each end in memory, so reading on would show."""
    experts = Experts(3, 256, 64, 64, route.device)
    call = Grouped(experts, ids_with_counts((100, 20, 70), 2))
    with route.taken_by(experts, FP16):
        for count in INT32_MIN, -1, 0, 1, 16, 23, 64, 70, 113, 150, 225, INT32_MAX:
            call.verify(num_tokens_post_padded=call["expert_ids"].new_tensor([count]))
        for length in 0, 1, 16, 23, 70, 150:
            call.verify(sorted_token_ids=call["sorted_token_ids"][:length])
        for length in 0, 1, 3, 5, 8:
            call.verify(expert_ids=call["expert_ids"][:length])


@each_route
def test_blocks_beyond_what_any_routing_needs_are_ignored(route):
    """20 slots of 2 experts need 3 blocks at most."""
    experts = Experts(2, 128, 32, 64, route.device)
    call = Grouped(experts, uniform_ids(10, 2, 2))
    one_slot_a_block = call["expert_ids"].new_full((20, 16), 20)
    one_slot_a_block[:, 5] = torch.arange(20)
    with route.taken_by(experts, FP16):
        [y] = call.verify(
            sorted_token_ids=one_slot_a_block.flatten(),
            expert_ids=one_slot_a_block.new_ones(20),
            num_tokens_post_padded=one_slot_a_block.new_tensor([320]),
        )
    assert y.flatten(0, 1).any(1).tolist() == [True] * 3 + [False] * 17


@each_route
@each_form_of_x
def test_blocks_and_slots_in_any_order(route, shared):
    """An expert's blocks need not be neighbours, nor its padding last."""
    experts = Experts(3, 256, 64, 64, route.device)
    call = Grouped(experts, ids_with_counts((300, 7, 165), 2), shared=shared)
    blocks = int(call["num_tokens_post_padded"]) // 16
    order, within = torch.randperm(blocks), torch.randperm(16)
    places = call["sorted_token_ids"][: 16 * blocks].view(blocks, 16)[order][:, within].flatten()
    with route.taken_by(experts, FP16):
        [y] = call.verify(sorted_token_ids=places, expert_ids=call["expert_ids"][order])
    assert y.any(2).all()


@each_route
@each_form_of_x
def test_garbage_routing(route, shared):
    experts = Experts(6, 256, 96, 64, route.device)
    with route.taken_by(experts, FP16):
        for seed, tokens in itertools.product(range(3), [1, 20, 300]):
            Grouped(experts, skewed_ids(tokens, 2, 6), shared=shared).scramble(seed).verify()
        call = Grouped(experts, uniform_ids(50, 2, 6), shared=shared)
        for low, high in (INT32_MIN, INT32_MAX), (-2, 8), (0, 1):
            call.verify(**{name: torch.randint_like(call[name], low, high) for name in call.ROUTING[:2]})


def test_experts_may_share_their_memory(device):
    experts = Experts(1, 128, 32, 64, device)
    experts.count, experts.dense = 5, experts.dense.expand(5, -1, -1)
    experts.packed = experts.packed._make(tensor.expand(5, -1, -1) for tensor in experts.packed)
    call = Grouped(experts, uniform_ids(20, 2, 5), shared=False)
    call.verify(**experts.packed._asdict(), x=call["x"][:, :1].expand(-1, 2, -1))


@pytest.mark.parametrize(("top", "n"), [(0, 32), (2, 0)])
def test_no_slots_or_no_columns_give_an_empty_result(device, top, n):
    call = Grouped(Experts(3, 128, 32, 64, device), uniform_ids(4, top, 3))
    packed = {name: call[name][..., : None if n else 0] for name in ("qweight", "scales", "qzeros")}
    assert_same(call.run(call.arguments | packed), [call["x"].new_empty(4, top, n)])


@pytest.mark.parametrize("hint", [1, 0, -3])
def test_the_split_hint_changes_nothing(device, hint):
    Grouped(Experts(3, 128, 32, 64, device), uniform_ids(4, 2, 3)).verify(split_k_iters=hint)


@pytest.mark.parametrize(
    ("gate", "weighs", "message"),
    [
        (3, False, "gate: expected 0, 1 or 2, got 3"),
        (1, True, "mul_weights: expected False, with a gate, got True"),
    ],
)
def test_a_wrong_gate_is_refused(device, gate, weighs, message):
    call = Grouped(Experts(3, 128, 32, 64, device), uniform_ids(4, 2, 3), mul_weights=weighs)
    with refused(message):
        awq_grouped_gemm(*list(call.arguments.values())[:-1], gate)
