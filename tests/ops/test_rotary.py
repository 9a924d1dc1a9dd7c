import pytest
import torch

from calls import NAN, JoinedRotary, Rotary, each_float
from support import assert_same, refused

# The size of a head, and how much of it is rotated.
VECTOR_HEADS = [(16, 16), (32, 32), (64, 16), (80, 32), (96, 96), (128, 128), (128, 64), (256, 256)]
RAGGED_HEADS = [
    (2, 2),
    (3, 2),
    (8, 8),
    (64, 2),
    (64, 24),
    (80, 20),
    (33, 32),
    (36, 32),
    (100, 50),
    (130, 130),
]
WIDE_HEADS = [(4096, 4096), (70000, 66000), (65538, 65538)]


@each_float
@pytest.mark.parametrize("sizes", [VECTOR_HEADS, RAGGED_HEADS, WIDE_HEADS], ids=["vector", "ragged", "wide"])
def test_every_head_size(device, dtype, sizes):
    for head_size, rotated in sizes:
        for tokens in 1, 3:
            Rotary(device, (1, tokens), (3, 2), head_size, rotated, dtype, rows=5).verify()


@each_float
@pytest.mark.parametrize(
    "heads", [(1, 1), (32, 8), (28, 4), (71, 1), (2, 9), (600, 8), (4, 0), (0, 4)], ids=str
)
def test_query_and_key_may_differ_in_heads(device, dtype, heads):
    Rotary(device, (2, 3), heads, 128, dtype=dtype).verify()


@each_float
@pytest.mark.parametrize(
    ("tokens", "heads", "head_size"), [(66000, (1, 1), 16), (66000, (2, 1), 2), (531, (8, 2), 128)]
)
def test_many_tokens(device, dtype, tokens, heads, head_size):
    Rotary(device, (tokens,), heads, head_size, dtype=dtype, rows=40000).verify()


@pytest.mark.parametrize("positions", [(6,), (2, 3), (1, 6, 1)], ids=str)
def test_every_way_to_shape_the_heads(device, positions):
    call = Rotary(device, (6,), (4, 2), 32)
    shapes = [(2, 3, -1, 32), (2, 3, 1, -1, 32), (2, 3, -1), (6, -1), (3, 2, 2, -1, 32), (6, -1, 64)]
    for query, key in zip(shapes, shapes[1:] + shapes[:1], strict=True):
        call.verify(
            positions=call["positions"].view(positions),
            query=call["query"].clone().view(query),
            key=call["key"].clone().view(key),
        )


def test_one_token_needs_no_leading_axis(device):
    call = Rotary(device, ())
    call.verify()
    call.verify(query=call["query"].flatten().clone(), key=call["key"].flatten().clone())


@each_float
@pytest.mark.parametrize("shape", [(2, 5, -1, 64), (2, 5, -1)], ids=str)
def test_slices_of_one_projection(device, dtype, shape):
    call = Rotary(device, (2, 5), (4, 2), dtype=dtype)
    query, key, _ = torch.randn(2, 5, 8 * 64, device=device).to(dtype).split([256, 128, 128], -1)
    call.verify(query=query.view(shape), key=key.view(shape))


def test_heads_stored_before_tokens(device):
    call = Rotary(device, (2, 5))
    call.verify(**{name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in call.written})


def test_query_and_key_interleaved_by_head(device):
    """GPT-NeoX's projection holds each head's query, key and value side by side."""
    call = Rotary(device, (2, 5), (4, 4))
    query, key, _ = torch.randn(2, 5, 4, 3, 64, device=device).half().unbind(3)
    call.verify(query=query, key=key)


def test_one_row_of_positions_for_a_whole_batch(device):
    call = Rotary(device, (3, 5))
    call.verify(positions=call["positions"][:1].expand(3, 5))


@each_float
@pytest.mark.parametrize("head_size", [64, 10])
def test_a_position_outside_the_table_is_refused_or_gives_nan(device, dtype, head_size):
    """2^32 + 5 is in the table if it is cut to 32 bits, and 2^58 if the offset wraps."""
    for position in -1, 97, 98, -97, 2**31 - 1, 2**31, 2**32 + 5, 5 - 2**32, 2**58, 2**63 - 1, -(2**63):
        call = Rotary(device, (3,), head_size=head_size + 16, rotated=head_size, dtype=dtype, rows=97)
        call["positions"].copy_(torch.tensor([0, position, 96]))
        if device.type == "cuda":
            for heads in call.verify():
                assert heads[1, :, :head_size].isnan().all()
                assert heads.isnan().sum() == heads.shape[1] * head_size
        else:
            arguments = call.fresh()
            with refused(f"positions: expected values from 0 to 96, got {position}"):
                call.run(arguments)
            assert_same([arguments["query"], arguments["key"]], [call["query"], call["key"]])


def test_a_table_without_rows_is_refused(device):
    call = Rotary(device, (2, 3), rows=0)
    with refused("cos_sin_cache: expected a row for each position, got no rows"):
        call.run(call.fresh())


def test_a_table_without_columns_changes_nothing(device):
    call = Rotary(device, (2, 3), rotated=0)
    assert_same(call.verify(), [call["query"], call["key"]])


@each_float
def test_nan_reaches_only_its_partner(device, dtype):
    call = Rotary(device, (3,), rotated=32, dtype=dtype)
    call["query"][1, 2, 3] = call["query"][2, 0, 40] = NAN
    assert call.verify()[0].isnan().nonzero().tolist() == [[1, 2, 3], [1, 2, 19], [2, 0, 40]]


def test_the_table_may_lie_in_the_query(device):
    call = Rotary(device, (20000 if device.type == "cuda" else 100,), (1, 1))
    query = call["query"].clone()
    call.verify(query=query, cos_sin_cache=query[:97, 0])


def test_the_query_cannot_also_be_the_key(device):
    call = Rotary(device, (3,))
    query = call["query"].clone()
    for key in query, query[:, :2], query[:, 3:]:
        with refused("key: expected memory of its own, got that of query"):
            call.run(call.fresh(query=query, key=key))
    assert_same(query, call["query"])


@each_float
@pytest.mark.parametrize(("heads", "size"), [((32, 8), 128), ((1, 1), 2), ((9, 3), 22)], ids=str)
@pytest.mark.parametrize("tokens", [1, 77])
def test_copies_from_a_joined_projection(device, dtype, heads, size, tokens):
    JoinedRotary(device, tokens, heads, size, dtype).verify()
