"""Storing in a paged cache, and attending over it."""

import random

import pytest
import torch

import awq_ext
from attention_cases import poisoning_new_memory
from paged_calls import PagedStep, PagedStore
from support import BF16, FP16, LONG_WAIT_CYCLES, refused

each_size = pytest.mark.parametrize(
    ("dtype", "size"), [(FP16, 128), (BF16, 64), (FP16, 80), (BF16, 256), (FP16, 40)], ids=str
)


def some_lengths(count, longest):
    return random.Random(count).choices(range(longest), k=count)


@each_size
@pytest.mark.parametrize(("tokens", "page"), [(1, 16), (9, 1), (300, 64)])
def test_storing(device, dtype, size, tokens, page):
    PagedStore(device, dtype, tokens, heads=3, size=size, page=page).verify()


@each_size
@pytest.mark.parametrize("heads", [(8, 2), (9, 1), (3, 3)], ids=str)
def test_contexts_at_the_edges_of_pages_and_parts(device, dtype, size, heads):
    with poisoning_new_memory():
        PagedStep(device, dtype, [0, 1, 15, 16, 17, 320, 321, 385, -5], heads=heads, size=size).verify()


@pytest.mark.gpu
@each_size
@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([40000], id="the most parts"),
        pytest.param([1500] * 4, id="even parts"),
        pytest.param([600] * 10 + [0] * 6, id="longer parts that fit"),
        pytest.param([3] * 15 + [20000], id="one long context, drawn"),
        pytest.param([9000] + [1] * 70, id="one long context, and two blocks on an SM"),
        pytest.param(some_lengths(33, 4000), id="several rounds"),
        pytest.param(some_lengths(300, 200), id="many samples"),
    ],
)
def test_each_way_to_share_out_the_contexts(dtype, size, lengths):
    call = PagedStep("cuda", dtype, lengths, heads=(16, 8), size=size)
    with poisoning_new_memory():
        call.verify()
    rerun = call.rerunner()
    first = rerun()
    assert all(torch.equal(rerun(), first) for _ in range(20))


@pytest.mark.parametrize(
    "changes",
    [{"window": 1}, {"window": 37}, {"window": 450}, {"softcap": 2.0}, {"page": 1}, {"page": 256}],
    ids=str,
)
def test_each_option(device, changes):
    PagedStep(device, FP16, [3, 150, 700], **changes).verify()


def test_lengths_and_pages_are_clamped(device):
    call = PagedStep(device, FP16, [40, 40, 40], poisoned=False)
    call["table"][0, :2] = call["table"].new_tensor([-(2**31), 2**31 - 1])
    call["lengths"][1:] = call["lengths"].new_tensor([-(2**31), 2**31 - 1])
    call.verify()


def test_a_table_without_pages_gives_zeros(device):
    call = PagedStep(device, FP16, [5, 5])
    assert not call.verify(table=call["table"][:, :0])[0].any()


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    call = PagedStep("cuda", FP16, [6000] * 12, heads=(16, 8), poisoned=False)
    run, graph = call.bind(arguments := call.fresh()), torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        results = run()
    for longest in 6000, 10, 6000, 600, 2000:
        arguments["lengths"].random_(longest)
        graph.replay()
        call.check(results, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("stale", "wanted"), [(5, 900), (900, 5), (0, 300)])
def test_lengths_that_the_kernel_before_writes(stale, wanted):
    call = PagedStep("cuda", FP16, [900], poisoned=False)
    arguments, (ids, *routing) = call.fresh(), torch.zeros(3, wanted, dtype=torch.int32, device="cuda")
    call.run(call.fresh())
    arguments["lengths"].fill_(stale)
    torch.cuda._sleep(LONG_WAIT_CYCLES)
    # It lets the next kernel start at once, and later writes the number of its slots.
    awq_ext.moe_alig_block_size(ids, 1, 1, *routing, arguments["lengths"])
    call.check(call.run(arguments), **call.arguments | {"lengths": call["lengths"].new_tensor([wanted])})


def test_a_sample_sees_what_another_stores_in_the_same_step(device):
    """As when a prefix is found in the cache while its last token is being computed."""
    step, store = PagedStep(device, FP16, [16, 17], poisoned=False), PagedStore(device, FP16, 2)
    step["table"][1, 0] = step["table"][0, 0]
    slots = 16 * step["table"][[0, 1], [0, 1]].long() + store["slots"].new_tensor([15, 0])
    arguments = step.fresh()
    store.run(store.arguments | {"cache": arguments["cache"], "slots": slots})
    results = step.run(arguments)
    store.check([arguments["cache"]], store["k"], store["v"], step["cache"], slots)
    step.check(results, **arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 0}, "window: expected 1 or more, got 0"),
        ({"softcap": -1.0}, "softcap: expected a positive number below 1e30, got -1"),
        ({"page": 48}, "cache: expected shape [pages, Hkv, a power of 2, 128], got [2, 2, 48, 128]"),
        ({"heads": (3, 2)}, "cache: expected a number of heads that divides H = 3, got 2"),
        ({"size": 12}, "q: expected shape [B, H, D], with D a multiple of 8 from 8 to 256, got [1, 4, 12]"),
    ],
)
def test_refusals(device, changes, message):
    call = PagedStep(device, FP16, [1], poisoned=False, **changes)
    with refused(message):
        call.run(call.arguments)
