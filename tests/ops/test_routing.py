import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import (
    EDGE_COUNTS,
    INF,
    INT32_MAX,
    INT32_MIN,
    NAN,
    UNWRITTEN,
    Align,
    TopK,
    aligned,
    ids_with_counts,
    skewed_ids,
    uniform_ids,
)
from kernels_py._ops.routing import sort_slots, sum_slots
from step_calls import SlotSum
from support import assert_same

each_id_dtype = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


@pytest.mark.parametrize("experts", [1, 2, 6, 8, 31, 32, 33, 60, 64, 128, 160, 256, 257, 384, 512, 513, 1025])
def test_topk_of_any_number_of_experts(device, experts):
    for k in sorted({min(k, experts) for k in (1, 2, 8, 33, experts)}):
        for tokens in 1, 11:
            TopK(device, tokens, experts, k).verify()


@pytest.mark.parametrize(
    "shape", [(66000, 3, 2), (2051, 128, 8), (3, 4096, 6), (2, 70001, 3), (5, 8, 0)], ids=str
)
def test_topk_at_the_extremes(device, shape):
    TopK(device, *shape).verify()


@pytest.mark.parametrize("experts", [6, 33, 128, 512, 1100])
def test_ties_go_to_the_lower_expert(device, experts):
    call = TopK(device, 20, experts, min(experts, 40))
    logits = call["gating_output"]
    logits.copy_(torch.tensor([-1.0, -0.0, 0.0])[torch.randint(3, logits.shape)])
    logits[0], logits[1, ::2], logits[1, 1::2] = 5, -0.0, 0.0
    assert call.verify()[1][:2].tolist() == [list(range(min(experts, 40)))] * 2


def test_logits_decide_where_weights_would_tie(device):
    call = TopK(device, 2, 4, 4)
    call["gating_output"].copy_(torch.tensor([[-900, 0, -300, -600], [-1e-30, 1e-42, 0, 1e-30]]))
    assert call.verify()[1].tolist() == [[1, 2, 3, 0], [3, 1, 2, 0]]


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e4), (1, -1e4), (30, 0), (1e37, 0), (1e-6, 0)])
def test_logits_of_any_size(device, scale, shift):
    call = TopK(device, 9, 70, 70)
    call["gating_output"].mul_(scale).add_(shift)
    call.verify()


@pytest.mark.parametrize("experts", [8, 60, 512, 1100])
def test_rows_that_are_not_finite_still_get_distinct_experts(device, experts):
    call = TopK(device, 9, experts, 5)
    logits = call["gating_output"]
    logits[1, -1] = NAN
    logits[2, 3], logits[2, 1], logits[2, -1] = -NAN, INF, NAN
    logits[3, -2:] = INF
    logits[4], logits[5] = -INF, NAN
    logits[6, :-2] = -INF  # masked experts, which only fill up the row
    logits[7].view(torch.int32)[2:6] = torch.tensor([0x7F800001, -1, INT32_MAX, -0x7FFFFF])  # all are NaN
    weights, ids, _ = call.verify()
    assert weights.isnan().sum(1).tolist() == [0, 5, 5, 5, 5, 5, 0, 5, 0]
    assert ids[2, :3].tolist() == [3, experts - 1, 1]
    assert ids[4].tolist() == ids[5].tolist() == [0, 1, 2, 3, 4]
    assert (ids[6, 2:].tolist(), weights[6, 2:].tolist()) == ([0, 1, 2], [0, 0, 0])


@pytest.mark.parametrize("k", [3, 8])
def test_the_weights_may_overwrite_the_logits(device, k):
    call = TopK(device, 300, 8, k)
    logits = call["gating_output"].clone()
    call.verify(gating_output=logits, topk_weights=logits.flatten()[: 300 * k].view(300, k))


@each_id_dtype
def test_align_by_hand(device, dtype):
    call = Align(device, torch.tensor([[2, 0], [2, 3], [2, 0]], dtype=dtype), 4, 2)
    _ = UNWRITTEN
    expected = [[1, 5, 0, 2, 4, _, 3, _, _, _], [0, 2, 2, 3, _, _, _, _, _, _], [8]]
    assert [result.tolist() for result in call.verify()] == expected


@pytest.mark.parametrize("draw", [uniform_ids, skewed_ids])
@pytest.mark.parametrize("experts", [1, 2, 8, 31, 33, 64, 65, 128, 512, 1025, 4096])
def test_align_for_any_number_of_experts(device, draw, experts):
    for tokens, top in (1, 1), (1, 8), (16, 2), (11, 3), (16, 8), (128, 8), (205, 5), (683, 6):
        Align(device, draw(tokens, top, experts), experts).verify()


@each_id_dtype
@pytest.mark.parametrize("block_size", [1, 2, 3, 16, 64, 100, 2000])
def test_align_to_any_block_size(device, dtype, block_size):
    Align(device, ids_with_counts(EDGE_COUNTS, 2).to(dtype), len(EDGE_COUNTS), block_size).verify()


@pytest.mark.parametrize(
    ("draw", "tokens", "top", "experts"),
    [
        (uniform_ids, 20001, 2, 8),
        (uniform_ids, 8200, 8, 512),
        (uniform_ids, 5000, 7, 4096),
        (skewed_ids, 30011, 3, 128),
        (uniform_ids, 70001, 1, 1),  # a count that 16 bits cannot hold
    ],
)
def test_align_tens_of_thousands_of_slots(device, draw, tokens, top, experts):
    Align(device, draw(tokens, top, experts), experts).verify()


def test_align_slots_that_come_in_runs(device):
    ids = uniform_ids(5000, 1, 40).sort(0).values
    for runs in ids, ids.flip(0), torch.full_like(ids, 39):
        Align(device, runs, 40).verify()


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (3, 0)], ids=str)
def test_align_ids_of_any_shape(device, shape):
    Align(device, torch.randint(5, shape), 5).verify()


@each_id_dtype
@pytest.mark.parametrize("slots", [30, 5000])
def test_a_slot_without_an_expert_gets_no_place(device, dtype, slots):
    junk = [-1, 8, 9, -8, 2**8, 2**16 + 1, INT32_MAX, INT32_MIN]
    if dtype == torch.int64:
        junk += [2**32, 2**32 + 3, 3 - 2**32, 2**63 - 1, -(2**63)]
    for values in [*junk, *range(8), *range(8)], junk:
        ids = torch.tensor(values, dtype=dtype).repeat(slots)[:slots][torch.randperm(slots)]
        count = Align(device, ids, 8).verify()[2]
    assert count.item() == 0


@pytest.mark.parametrize("counts", [(1, 1, 1, 0, 0), (17, 1, 33, 1), (1,) * 512], ids=len)
def test_the_shortest_outputs_allowed_hold_the_worst_routing(device, counts):
    call = Align(device, ids_with_counts(counts), len(counts))
    blocks = sum(-(-count // 16) for count in counts)
    call.verify(
        sorted_token_ids=call["sorted_token_ids"].clone()[: 16 * blocks],
        expert_ids=call["expert_ids"].clone()[:blocks],
    )


@pytest.mark.parametrize("slots", [40, 9000])
def test_the_sorted_slots_may_overwrite_the_ids(device, slots):
    call = Align(device, uniform_ids(slots, 1, 8), 8)
    memory = call["sorted_token_ids"].clone()
    call.verify(topk_ids=memory[:slots].copy_(call["topk_ids"][:, 0]), sorted_token_ids=memory)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(slots=st.integers(0, 3000), experts=st.integers(1, 600), block_size=st.integers(1, 40))
def test_align_any_routing(where, slots, experts, block_size):
    torch.manual_seed(0)
    Align(where, uniform_ids(slots, 1, experts + 2) - 1, experts, block_size).verify()


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("tokens", "top", "width"), [(1, 8, 2048), (33, 1, 77), (5, 11, 300)])
def test_the_sum_of_a_tokens_slots(device, tokens, top, width, normalizes, has_residual):
    SlotSum(device, torch.float16, tokens, top, width, normalizes, has_residual).verify()


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (1, 128), (700, 5), (3000, 600)])
def test_sorting_slots_writes_the_padding_too(device, tokens, experts):
    ids = (skewed_ids(tokens, 2, experts + 1) - 1).to(device)
    places, owners, count = sort_slots(ids, experts, 16)
    expected = aligned(ids, experts, 16, torch.full_like(places, ids.numel()), owners)
    used = int(expected[2])
    assert_same([places[:used], owners, count], [expected[0][:used], *expected[1:]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_prompts_slots_add_up_as_each_tokens_do(device, dtype):
    """Many tokens go by vectors."""
    slots, residual = (torch.randn(*shape, 520, device=device).to(dtype) for shape in ([900, 5], [900]))
    shares = torch.rand(900, 5, device=device)
    few = (
        sum_slots(*run[:2], True, run[2])
        for run in zip(*(t.split(30) for t in (slots, shares, residual)), strict=True)
    )
    assert_same(sum_slots(slots, shares, True, residual), torch.cat(list(few)))
