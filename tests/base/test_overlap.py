"""Outputs are refused exactly when two of their elements share memory."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import awq_ext

HEAD = 2
views = st.tuples(st.integers(0, 24), st.integers(0, 12), st.integers(0, 12), st.integers(0, 3))


def view(memory, tokens, heads, layout):
    offset, *strides = layout
    return memory.as_strided((tokens, heads, HEAD), strides, offset)


def test_against_counting_the_addresses(device):
    @settings(max_examples=400)
    @given(st.integers(1, 3), st.integers(1, 3), views, views)
    def check(tokens, heads, first, second):
        addresses = torch.cat(
            [view(torch.arange(128), tokens, heads, each).flatten() for each in (first, second)]
        )
        memory = torch.zeros(128, device=device)
        query, key = (view(memory, tokens, heads, each) for each in (first, second))
        positions = torch.zeros(tokens, dtype=torch.long, device=device)
        try:
            awq_ext.rotary_embedding_neox(positions, query, key, HEAD, memory.new_ones(1, HEAD))
            outcomes.append(False)
        except ValueError as error:
            outcomes.append("memory" in str(error))
        assert outcomes[-1] == (len(addresses.unique()) < len(addresses))

    outcomes = []
    check()
    assert 20 < sum(outcomes) < len(outcomes) - 20
