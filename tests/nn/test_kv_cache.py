"""kernels_py.KVCache, and the copies that fill and empty it."""

import itertools
import math

import pytest
import torch

from attention_cases import (
    FP8_FINITE,
    FP32,
    LAYOUTS,
    Fp8,
    Plain,
    each_float,
    fp8_codes,
    fp8_values,
    poison,
    same_bits,
    whole_storage,
    with_copied_storage,
)
from kernels_py import KVCache
from kernels_py._ops.copy_kv import copy_kv
from support import BF16, FP16, forbidding_syncs, refused

each_format = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])


def tokens(device, count, dtype=FP16, batch=2, heads=3, size=16):
    """Keys and values, as one tensor."""
    return torch.randn(2, batch, heads, count, size, device=device).to(dtype)


def as_stored(tensor, fp8):
    return fp8_codes(tensor) if fp8 else tensor


def assert_holds(cache, pair, fp8):
    assert cache.length == pair.shape[3] <= cache.capacity
    assert same_bits(torch.stack([cache.keys, cache.values]), as_stored(pair, fp8))


def encoded(x, size):
    """Through a cache whose rows have `size` elements."""
    rows = x.repeat(size).view(1, 1, -1, size)
    cache = KVCache(fp8=True)
    cache.append(rows, rows.flip(2))
    assert torch.equal(cache.values, cache.keys.flip(2))
    assert (cache.keys.reshape(size, -1) == cache.keys.flatten()[: len(x)]).all()
    return cache.keys.flatten()[: len(x)]


def test_fp8_worked_by_hand(device):
    cases = [
        (0.0, 0x00),
        (-0.0, 0x80),
        (1.0, 0x3C),
        (1.125, 0x3C),  # ties go to the even byte
        (1.375, 0x3E),
        (1.24, 0x3D),  # truncation gives 0x3C
        (-1.9, 0xC0),
        (2.0**-16, 0x01),
        (2.0**-17, 0x00),
        (3 * 2.0**-17, 0x02),
        (57344.0, 0x7B),
        (61440.0, 0x7B),
        (-1e30, 0xFB),
        (math.inf, 0x7B),
        (-math.inf, 0xFB),
        (math.nan, 0x7F),
        (-math.nan, 0x7F),
        (1.125 + 2.0**-20, 0x3D),  # by way of float16 it would be a tie
    ]
    numbers, codes = zip(*cases, strict=True)
    x = torch.tensor(numbers, device=device)
    assert encoded(x, 1).tolist() == fp8_codes(x).tolist() == list(codes)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("size", [1, 16])
def test_fp8_of_every_16_bit_pattern(device, dtype, size):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    assert torch.equal(encoded(x, size), fp8_codes(x))


@pytest.mark.parametrize("size", [1, 16])
def test_fp8_of_float32_at_every_tie_and_at_random(device, size):
    finite = torch.tensor([*FP8_FINITE, 65536.0], device=device)
    edges = torch.cat([finite, (finite[1:] + finite[:-1]) / 2]).view(torch.int32)
    near = torch.cat([edges + step for step in (-4096, -1, 0, 1, 4096)]).view(FP32)
    x = torch.cat([near, -near, torch.randint(-(2**31), 2**31, (30_000,), device=device).int().view(FP32)])
    assert torch.equal(encoded(x, size), fp8_codes(x))


@each_float
@pytest.mark.parametrize("size", [1, 16])
def test_every_byte_is_restored_exactly(device, dtype, size):
    codes = torch.arange(256, device=device).to(torch.uint8).view(1, 1, -1, size)
    sources = codes, codes.flip(2)
    restored = torch.zeros(2, *codes.shape, dtype=dtype, device=device)
    copy_kv(*sources, *restored)
    expected = fp8_values(torch.stack(sources))
    torch.testing.assert_close(restored.double(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(restored.signbit() | restored.isnan(), expected.signbit() | expected.isnan())


@each_float
@pytest.mark.parametrize("direction", ["copy", "encode", "decode"])
def test_copies_between_any_layouts_touch_nothing_else(device, dtype, direction):
    layouts = [torch.clone, *LAYOUTS.values()]
    for size, (index, layout) in itertools.product([32, 7], enumerate(layouts)):
        pair = tokens(device, 5, dtype, size=size)
        sources = fp8_codes(pair) if direction == "decode" else pair
        expected = (
            fp8_values(sources).to(dtype) if direction == "decode" else as_stored(pair, direction != "copy")
        )
        tensors = [*sources, *poison(expected.shape, expected)]
        for changed in [range(4), [index % 4], [(index + 2) % 4]]:
            arguments = [layout(t) if i in changed else t.clone() for i, t in enumerate(tensors)]
            after = [with_copied_storage(tensor) for tensor in arguments]
            after[2][:], after[3][:] = expected
            copy_kv(*arguments)
            for got, wanted in zip(arguments, after, strict=True):
                assert same_bits(whole_storage(got), whole_storage(wanted)), (size, index, changed)


@each_format
@pytest.mark.parametrize(
    "shape",
    [(66_000, 1, 1, 8), (1, 66_000, 1, 3), (1, 1, 66_000, 8), (1, 1, 1, 70_001), (0, 2, 3, 8), (2, 2, 3, 0)],
    ids=str,
)
def test_long_and_empty_axes(device, fp8, shape):
    pair, cache = torch.randn(2, *shape, device=device).half(), KVCache(fp8=fp8, capacity=shape[2] + 1)
    cache.append(*pair)
    assert_holds(cache, pair, fp8)
    assert same_bits(torch.stack(cache.restore()), fp8_values(fp8_codes(pair)).half() if fp8 else pair)


@each_format
def test_one_token_expanded_to_many(device, fp8):
    pair, cache = tokens(device, 1, batch=1).expand(2, 4, 3, 9, 16), KVCache(fp8=fp8)
    cache.append(*pair)
    assert_holds(cache, pair, fp8)


@each_format
@each_float
def test_appends_keep_every_head_through_regrowth(device, fp8, dtype):
    counts = [0, 5, 1, 255, 1, 0, 700, 1, 300]
    pair, cache = tokens(device, sum(counts), dtype), KVCache(fp8=fp8)
    original = pair.clone()
    for piece, length in zip(pair.split(counts, 3), itertools.accumulate(counts), strict=True):
        with forbidding_syncs(device):
            cache.append(*piece)
        assert_holds(cache, original[:, :, :, :length], fp8)
    assert same_bits(pair, original)


@each_format
def test_appending_copies_a_linear_number_of_tokens(device, fp8):
    cache, piece, copied, regrowths = KVCache(fp8=fp8), tokens(device, 50, batch=1, heads=2, size=4), 0, 0
    cache.append(*piece)
    while cache.length < 50_000:
        old = cache.keys
        cache.append(*piece)
        if cache.keys.data_ptr() != old.data_ptr():
            copied, regrowths = copied + old.shape[2], regrowths + 1
        assert copied <= 3 * cache.length  # 1 + 2/3 + 4/9 + ...
        assert cache.capacity <= max(1.5 * cache.length, cache.length + 256)
    assert 0 < regrowths <= math.log(50_000 / 256, 1.5)


def test_a_reserved_capacity_is_exact_and_never_moves(device):
    cache, pair = KVCache(capacity=10), tokens(device, 11)
    assert (cache.length, cache.capacity) == (0, 10)
    cache.append(*pair[:, :, :, :4])
    early = cache.keys
    cache.append(*pair[:, :, :, 4:10])
    assert (cache.capacity, cache.keys.data_ptr()) == (10, early.data_ptr())
    assert repr(cache) == "KVCache(fp8=False, length=10, capacity=10)"
    cache.append(*pair[:, :, :, 10:])
    assert_holds(cache, pair, False)
    assert same_bits(early, pair[0, :, :, :4])


def test_a_prompt_gets_room_to_continue(device):
    cache = KVCache(capacity=3)
    cache.append(*tokens(device, 1000))
    assert cache.capacity == 1256


@pytest.mark.parametrize("capacity", [4, 8])
def test_appending_a_cache_to_itself(device, capacity):
    cache, pair = KVCache(capacity=capacity), tokens(device, 4)
    cache.append(*pair)
    cache.append(cache.keys, cache.values)
    assert_holds(cache, torch.cat([pair, pair], 3), False)


@each_format
@each_float
def test_restore_makes_contiguous_copies(device, fp8, dtype):
    cache, pair = KVCache(fp8=fp8), tokens(device, 9, BF16)
    cache.append(*pair)
    held = fp8_values(fp8_codes(pair)) if fp8 else pair
    for asked, expected in (None, held.to(BF16)), (dtype, held.to(dtype)):
        with forbidding_syncs(device):
            restored = cache.restore(asked)
        assert same_bits(torch.stack(restored), expected)
        for tensor in restored:
            assert tensor.is_contiguous()
            tensor.zero_()
    assert_holds(cache, pair, fp8)


@each_format
@each_float
def test_attend(device, fp8, dtype):
    case = (Fp8 if fp8 else Plain)(device, dtype, room=70, lengths=[70, 9], alibi=True, scale=0.2)
    cache, pair = KVCache(fp8=fp8), tokens(device, 70, dtype, heads=2, size=64)
    for piece in pair.split(30, 3):
        cache.append(*piece)
    case.keys, case.values = as_stored(pair, fp8)
    out = cache.attend(case.q, lengths=case.lengths, alibi_slopes=case.slopes, scale=case.scale)
    case.verify(out, case.snapshot())
    case.lengths = case.slopes = case.scale = None
    case.verify(cache.attend(case.q), case.snapshot())


@each_format
def test_a_cache_never_requires_a_gradient(device, fp8):
    cache, pair = KVCache(fp8=fp8, capacity=2), torch.nn.Parameter(tokens(device, 2))
    for _ in range(2):
        cache.append(*pair)
    assert not any(tensor.requires_grad for tensor in (cache.keys, cache.values, *cache.restore()))
    with torch.inference_mode():
        cache.append(*pair)
    assert_holds(cache, pair.detach().repeat(1, 1, 1, 3, 1), fp8)


@each_format
def test_a_refused_append_changes_nothing(device, fp8):
    cache, pair = KVCache(fp8=fp8, capacity=2), tokens(device, 2)
    keys, values = pair
    floats = "float16 or bfloat16 or float32"
    malformed = [
        ((None, values), "keys: expected a tensor, got None"),
        ((keys, [1.0]), "values: expected a tensor, got list"),
        (pair.double(), f"keys: expected {floats}, got float64"),
        (pair.byte(), f"keys: expected {floats}, got uint8"),
        ((keys, values.float()), "values: expected float16, got float32"),
        (pair[:, 0], "keys: expected shape [B, Hkv, T, D], got [3, 2, 16]"),
        ((keys, values[:, :, :1]), "values: expected shape [2, 3, 2, 16], got [2, 3, 1, 16]"),
        ((keys, values.to("meta")), f"values: expected the device of keys ({keys.device}), got meta"),
    ]
    mismatched = [
        (pair.bfloat16(), "keys: expected float16, got bfloat16"),
        (pair[:, :1], "keys: expected shape [2, 3, T, 16], got [1, 3, 2, 16]"),
        (pair[:, :, :1], "keys: expected shape [2, 3, T, 16], got [2, 1, 2, 16]"),
        (pair[..., :8], "keys: expected shape [2, 3, T, 16], got [2, 3, 2, 8]"),
        (pair.to("meta"), f"keys: expected the device of the cache ({keys.device}), got meta"),
    ]
    for arguments, message in malformed:
        with refused(message):
            cache.append(*arguments)
    cache.append(*pair)
    for arguments, message in malformed + mismatched:
        with refused(message):
            cache.append(*arguments)
    with refused(f"dtype: expected {floats}, got uint8"):
        cache.restore(torch.uint8)
    assert cache.capacity == 2
    assert_holds(cache, pair, fp8)


def test_a_cache_before_its_first_append():
    for capacity in -1, 2.5:
        with refused(f"capacity: expected an integer of 0 or more, got {capacity}"):
            KVCache(capacity=capacity)
    cache, q = KVCache(), torch.ones(2, 3, 16).half()
    for use in lambda: cache.keys, lambda: cache.values, cache.restore, lambda: cache.attend(q):
        with pytest.raises(RuntimeError, match="has no shape until its first append"):
            use()
    cache.append(*tokens("cpu", 0))
    assert cache.keys.shape == (2, 3, 0, 16)
    assert same_bits(cache.attend(q), torch.zeros_like(q))


@pytest.mark.gpu
def test_a_graph_cannot_hold_an_append_nor_miss_one():
    cache, token = KVCache(), torch.randn(1, 2, 1, 64, device="cuda").half()
    cache.append(token, token)
    cache.attend(token[:, :, 0])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="every replay would write the same position"):
            cache.append(token, token)
        cache.attend(token[:, :, 0])
    with pytest.raises(RuntimeError, match="has captured this KVCache at length 1"):
        cache.append(token, token)
