import dataclasses
import math
import weakref
from types import SimpleNamespace

import pytest
import torch

from attention_cases import (
    FP32,
    ROUNDOFF,
    assert_within,
    each_float,
    fp8_codes,
    fp8_values,
    same_bits,
    whole_storage,
    with_copied_storage,
)
from kernels_py._runtime import native
from kernels_py.compat import ipex_llm as ipex
from support import BF16, FP16, compile_whole, forbidding_syncs, refused

SWITCHES = ["BIGDL_QUANTIZE_KV_CACHE", "IPEX_LLM_QUANTIZE_KV_CACHE", "IPEX_LLM_LOW_MEM"]
INDEXED = "llama baichuan internlm aquila gpt_neox mistral qwen2 yuan stablelm qwen2_moe"
FLOAT_NAMES = "float16 or bfloat16 or float32"
each_format = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in *SWITCHES, "KV_CACHE_ALLOC_BLOCK_LENGTH":
        monkeypatch.delenv(name, raising=False)


def tokens(device, count, dtype=FP16, batch=2, heads=3):
    """Keys and values, as one tensor."""
    return torch.randn(2, batch, heads, count, 8, device=device).to(dtype)


def as_stored(tensor, fp8):
    return fp8_codes(tensor) if fp8 else tensor


def capacity(cache):
    assert cache[0].stride() == cache[1].stride()
    return cache[0].stride(1) // cache[0].shape[3]


def append(cache, new, fp8):
    return (ipex.append_fp8_kv_cache if fp8 else ipex.append_kv_cache)(*cache, *new)


def test_new_caches_are_views_of_longer_buffers(device):
    for cache, length, room, dtype in [
        (ipex.init_kv_cache(2, 3, 8, 5, 9, BF16, device), 5, 9, BF16),
        (ipex.init_kv_cache(2, 3, 8, 1000, 1001, FP16, device), 1000, 1001, FP16),
        (ipex.extend_kv_cache(2, 3, 8, 5, 9, FP32, device), 5, 9, FP32),
        (ipex.extend_kv_cache(2, 3, 8, 1000, 1257, FP16, device), 1000, 1500, FP16),
        (ipex.init_fp8_kv_cache(2, 3, 5, 8, device), 0, 517, torch.uint8),
    ]:
        for tensor in cache:
            assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3, length, 8), dtype, device.type)
            assert tensor.stride() == (3 * room * 8, room * 8, 8, 1)
        layers = SimpleNamespace(key_cache=[None, cache[0]])
        for count, fits in (room - length, True), (room - length + 1, False):
            assert ipex.is_enough_kv_cache_room_4_31(cache, count) is fits
            assert ipex.is_enough_kv_cache_room_4_36(layers, 1, seq_len=count) is fits


def test_a_cache_that_does_not_exist_has_no_room():
    assert ipex.is_enough_kv_cache_room_4_31(None) is False
    assert ipex.is_enough_kv_cache_room_4_36(None, 0) is False
    for index in range(3):
        assert (
            ipex.is_enough_kv_cache_room_4_36(SimpleNamespace(key_cache=[[], torch.empty(0)]), index) is False
        )


@each_format
@each_float
def test_appends_stay_in_place_until_full_and_then_move(device, fp8, dtype):
    cache = (
        ipex.init_fp8_kv_cache(2, 3, 0, 8, device)
        if fp8
        else ipex.init_kv_cache(2, 3, 8, 0, 512, dtype, device)
    )
    first, pair, length = cache, tokens(device, 513, dtype), 0
    for count in 500, 0, 11, 1, 1:
        with forbidding_syncs(device):
            cache = append(cache, pair[:, :, :, length : length + count], fp8)
        length += count
        assert same_bits(torch.stack(cache), as_stored(pair[:, :, :, :length], fp8))
        for new, old in zip(cache, first, strict=True):
            assert (new.untyped_storage() is old.untyped_storage()) == (length <= 512)
    assert capacity(cache) == 513 + (512 if fp8 else 256)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cropped_cache_continues_in_place(device, mode):
    pair, new = tokens(device, 6), tokens(device, 1)
    with mode():
        cache = ipex.update_past_key_value(None, *pair, 6, False, device)
        longer = ipex.append_kv_cache(*(tensor[:, :, :4] for tensor in cache), *new)
    assert longer[0].data_ptr() == cache[0].data_ptr()
    assert same_bits(torch.stack(longer), torch.cat([pair[:, :, :, :4], new], 3))


def test_the_start_of_a_callers_own_buffer_continues_in_place(device):
    held, pair = [tensor.clone() for tensor in tokens(device, 3)], tokens(device, 3)
    cache = [buffer[:, :, :0] for buffer in held]
    for piece in pair.split(1, 3):
        assert ipex.is_enough_kv_cache_room_4_31(cache)
        cache = ipex.append_kv_cache(*cache, *piece)
    assert not ipex.is_enough_kv_cache_room_4_31(cache)
    assert same_bits(torch.stack(held), pair)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_some_heads_of_a_cache_do_not_grow_into_the_others(device, mode):
    pair = tokens(device, 4, heads=4)
    with mode():
        cache = ipex.append_kv_cache(*ipex.init_kv_cache(2, 4, 8, 0, 4, FP16, device), *pair)
        ipex.append_kv_cache(*(tensor[:, ::2] for tensor in cache), *tokens(device, 1, heads=2))
    assert same_bits(torch.stack(cache), pair)


def test_a_dropped_cache_is_freed(device):
    cache = ipex.init_kv_cache(2, 3, 8, 0, 4, FP16, device)
    storage = weakref.ref(cache[0].untyped_storage())
    assert storage() is not None
    del cache
    assert storage() is None


# Keys and values cut from two [4, 4, 8, 8] tensors, in ways that leave them no room of their own.
FOREIGN = {
    "contiguous": lambda a, b: (a, b),
    "halves-of-one-buffer": lambda a, b: a.chunk(2, 2),
    "one-view-twice": lambda a, b: (a[:, :, :3], a[:, :, :3]),
    "sliding-window": lambda a, b: (a[:, :, 5:], b[:, :, 5:]),
    "middle": lambda a, b: (a[:, :, 2:5], b[:, :, 2:5]),
    "only-keys-have-room": lambda a, b: (a[:, :, :3], b[:, :, 5:]),
    "only-values-have-room": lambda a, b: (a[:, :, 5:], b[:, :, :3]),
    "token-major": lambda a, b: (a.transpose(1, 2), b.transpose(1, 2)),
    "token-major-prefix": lambda a, b: (a[:, :1].transpose(1, 2), b[:, :1].transpose(1, 2)),
    "narrow-rows": lambda a, b: (a[..., :4], b[..., :4]),
    "every-other-head": lambda a, b: (a[:, ::2], b[:, ::2]),
    "every-other-token": lambda a, b: (a[:, :, ::2], b[:, :, ::2]),
    "one-head-of-many": lambda a, b: (a[:1, ::4], b[:1, ::4]),
    "expanded": lambda a, b: (t[:1, :, :3].expand(4, -1, -1, -1) for t in (a, b)),
}


@each_format
@pytest.mark.parametrize("cut", FOREIGN.values(), ids=FOREIGN)
def test_other_tensors_are_copied_and_their_neighbours_left_alone(device, fp8, cut):
    cache = tuple(cut(*(as_stored(torch.randn(4, 4, 8, 8, device=device).half(), fp8) for _ in range(2))))
    before = [with_copied_storage(tensor) for tensor in cache]
    batch, heads, length, size = cache[0].shape
    new = torch.randn(2, batch, heads, 1, size, device=device).half()
    assert not ipex.is_enough_kv_cache_room_4_31(cache)
    for longer in append(cache, new, fp8), ipex.update_past_key_value(cache, *new, length + 1, fp8, device):
        assert same_bits(torch.stack(longer), torch.cat([torch.stack(before), as_stored(new, fp8)], 3))
        assert ipex.is_enough_kv_cache_room_4_31(longer)
    for tensor, original in zip(cache, before, strict=True):
        assert same_bits(whole_storage(tensor), whole_storage(original))


def by_hand(cache, new):
    """How IPEX-LLM's models grow a plain cache."""
    if not ipex.is_enough_kv_cache_room_4_31(cache, new.shape[3]):
        batch, heads, length, size = cache[0].shape
        larger = ipex.extend_kv_cache(
            batch, heads, size, length, length + new.shape[3] + 256, FP16, new.device
        )
        larger[0][:], larger[1][:] = cache
        cache = larger
    return ipex.append_kv_cache(*cache, *new)


def updating(fp8):
    return lambda cache, new: ipex.update_past_key_value(
        cache, *new, cache[0].shape[2] + new.shape[3], fp8, new.device
    )


@pytest.mark.parametrize(
    ("fp8", "step"),
    [
        pytest.param(False, by_hand, id="by-hand"),
        pytest.param(False, lambda cache, new: append(cache, new, False), id="append"),
        pytest.param(True, lambda cache, new: append(cache, new, True), id="append-fp8"),
        pytest.param(False, updating(False), id="update"),
        pytest.param(True, updating(True), id="update-fp8"),
    ],
)
def test_appending_copies_a_linear_number_of_tokens(device, fp8, step):
    pair = tokens(device, 30_000, batch=1, heads=2)
    first, *pieces = pair.split(100, 3)
    cache, copied = ipex.update_past_key_value(None, *first, 100, fp8, device), 0
    for piece in pieces:
        old, cache = cache[0], step(cache, piece)
        copied += old.shape[2] * (cache[0].data_ptr() != old.data_ptr())
        assert copied <= 3 * cache[0].shape[2]  # 1 + 2/3 + 4/9 + ...
    assert same_bits(torch.stack(cache), as_stored(pair, fp8))


@pytest.mark.parametrize(("fp8", "setting", "spare"), [(False, None, 256), (False, "7", 7), (True, "7", 512)])
def test_update_creates_and_regrows_with_the_block_to_spare(device, monkeypatch, fp8, setting, spare):
    if setting:
        monkeypatch.setenv("KV_CACHE_ALLOC_BLOCK_LENGTH", setting)
    pair = tokens(device, 5 + spare + 1)
    cache = ipex.update_past_key_value(None, *pair[:, :, :, :5], 5, fp8, device)
    assert capacity(cache) == 5 + spare
    cache = ipex.update_past_key_value(list(cache), *pair[:, :, :, 5:], pair.shape[3], fp8, device)
    assert capacity(cache) == pair.shape[3] + spare
    assert same_bits(torch.stack(cache), as_stored(pair, fp8))


@each_format
def test_keys_and_values_of_different_dtypes(device, fp8):
    keys, values = tokens(device, 40, FP32)[0], tokens(device, 40, BF16)[1]
    cache = (
        ipex.init_fp8_kv_cache(2, 3, 0, 8, device)
        if fp8
        else ipex.init_kv_cache(2, 3, 8, 0, 50, FP16, device)
    )
    for got, given in zip(append(cache, (keys, values), fp8), (keys, values), strict=True):
        assert same_bits(got, fp8_codes(given) if fp8 else given.half())


@each_float
def test_fp8_rounds_to_nearest_saturates_and_restores_exactly(device, dtype):
    x = torch.tensor([0, 1, 1.24, -1.4, 2.0**-16, 60000, -math.inf, 3], device=device).half().view(1, 1, 1, 8)
    cache = ipex.append_fp8_kv_cache(*ipex.init_fp8_kv_cache(1, 1, 0, 8, device), x, -x)
    keys, values = ipex.restore_fp8_kv_cache(*cache, dtype)
    assert keys.dtype == values.dtype == dtype
    assert keys.flatten().tolist() == [0, 1, 1.25, -1.5, 2.0**-16, 57344, -57344, 3]
    assert torch.equal(values.double(), fp8_values(fp8_codes(-x)))


@each_format
def test_caches_never_require_a_gradient(device, fp8):
    pair = tokens(device, 2).requires_grad_()
    past = None if fp8 else pair.unbind()
    cache = ipex.update_past_key_value(past, *pair, 2 if fp8 else 4, fp8, device)
    assert not any(tensor.requires_grad for tensor in cache)


@each_format
def test_the_caches_work_on_another_kind_of_device(fp8):
    cache = None
    for length in 300, 600, 900:
        cache = ipex.update_past_key_value(cache, *tokens("meta", 300), length, fp8, "meta")
        assert [(tensor.shape[2], tensor.is_meta) for tensor in cache] == [(length, True)] * 2


@each_format
def test_updates_compile_as_one_graph(fp8):
    pair = tokens("cpu", 8)
    cache = ipex.update_past_key_value(None, *pair[:, :, :, :5], 5, fp8, "cpu")
    compiled = compile_whole(updating(fp8), torch.device("cpu"))
    for piece in pair[:, :, :, 5:].split(1, 3):
        cache = compiled(cache, piece.clone())
    assert same_bits(torch.stack(cache), as_stored(pair, fp8))


def test_bad_cache_arguments(monkeypatch):
    new = tokens("cpu", 1)
    plain, fp8 = ipex.init_kv_cache(2, 3, 8, 4, 9, FP16, "cpu"), ipex.init_fp8_kv_cache(2, 3, 4, 8, "cpu")
    for make in ipex.init_kv_cache, ipex.extend_kv_cache:
        with refused("max_length: expected at least current_length = 5, got 4"):
            make(2, 3, 8, 5, 4, FP16, "cpu")
        with refused("current_length: expected 0 or more, got -1"):
            make(2, 3, 8, -1, 4, FP16, "cpu")
        with refused(f"dtype: expected {FLOAT_NAMES}, got int8"):
            make(2, 3, 8, 1, 4, torch.int8, "cpu")
    with refused("head_dim: expected 0 or more, got -8"):
        ipex.init_fp8_kv_cache(2, 3, 4, -8, "cpu")
    with refused(f"cache_k: expected {FLOAT_NAMES}, got uint8"):
        ipex.append_kv_cache(*fp8, *new)
    with refused("cache_v: expected float16, got float32"):
        ipex.append_kv_cache(plain[0], plain[1].float(), *new)
    with refused("cache_v: expected shape [2, 3, 4, 8], got [2, 3, 3, 8]"):
        ipex.append_kv_cache(plain[0], plain[1][:, :, :3], *new)
    with refused("key_states: expected shape [2, 3, T, 8], got [2, 1, 1, 8]"):
        ipex.append_kv_cache(*plain, *new[:, :, :1])
    with refused("k_cache: expected uint8, got float16"):
        ipex.append_fp8_kv_cache(*plain, *new)
    with refused("key: expected shape [2, 3, T, 8], got [1, 3, 1, 8]"):
        ipex.append_fp8_kv_cache(*fp8, *new[:, :1])
    with refused("k_cache: expected uint8, got float16"):
        ipex.restore_fp8_kv_cache(*plain, FP16)
    with refused("kv_seq_len: expected the length after appending (5), got 4"):
        ipex.update_past_key_value(plain, *new, 4, False, "cpu")
    with refused("past_key_value[0]: expected uint8, got float16"):
        ipex.update_past_key_value(plain, *new, 5, True, "cpu")
    with refused("key_states: expected the device of the cache (meta), got cpu"):
        ipex.update_past_key_value(None, *new, 1, False, "meta")
    monkeypatch.setenv("KV_CACHE_ALLOC_BLOCK_LENGTH", "-1")
    with refused("KV_CACHE_ALLOC_BLOCK_LENGTH: expected an integer of 0 or more, got '-1'"):
        ipex.append_kv_cache(*plain, *new)


def test_the_two_rotations(device):
    x = torch.arange(1.0, 7, device=device)
    assert ipex.rotate_half(x).tolist() == [-4, -5, -6, 1, 2, 3]
    assert ipex.rotate_every_two(x).tolist() == [-2, 1, -4, 3, -6, 5]
    for rotate in ipex.rotate_half, ipex.rotate_every_two:
        assert rotate(x.expand(0, 2, 3, 6)).shape == (0, 2, 3, 6)
        with refused("x: expected a last axis of even length, got shape [5]"):
            rotate(x[:5])


def rotary_inputs(device, dtype=FP32, table_dtype=FP32):
    """q and k as attention has them, transposed, and tables [S, D] whose halves differ."""
    q, k = (torch.randn(2, 5, heads, 8, device=device).to(dtype).transpose(1, 2) for heads in (4, 2))
    cos, sin = (torch.randn(11, 8, device=device).to(table_dtype) for _ in range(2))
    return q, k, cos, sin, torch.randint(11, (2, 5), device=device)


def assert_turned(got, x, cos, sin, in_pairs):
    """The tables are [B, T, 8]."""
    partners = [1, 0, 3, 2, 5, 4, 7, 6] if in_pairs else [4, 5, 6, 7, 0, 1, 2, 3]
    signs = x.new_tensor([-1, 1] * 4 if in_pairs else [-1] * 4 + [1] * 4)
    straight, crossed = x.double() * cos[:, None], (x[..., partners] * signs).double() * sin[:, None]
    exact = straight + crossed
    bound = ROUNDOFF[got.dtype] * exact.abs() + 2 * ROUNDOFF[FP32] * (straight.abs() + crossed.abs())
    assert got.shape == x.shape
    assert_within(got, exact, bound + 2.0**-25)


@pytest.mark.parametrize("dtypes", [(FP16, FP16), (BF16, BF16), (FP16, FP32), (FP32, FP32)], ids=str)
def test_every_rotary_family(device, dtypes):
    q, k, cos, sin, positions = inputs = rotary_inputs(device, *dtypes)
    before, rows = [tensor.clone() for tensor in inputs], (cos[positions], sin[positions])
    calls = [
        *((family, cos, sin, positions) for family in INDEXED.split()),
        ("llama", cos[None, None], sin[None, None], positions.int()),
        ("llama2", *rows, None),
        ("chatglm", rows[0][:, None], rows[1][:, None], None),
    ]
    for family, *tables in calls:
        with forbidding_syncs(device):
            results = ipex.apply_rotary_pos_emb(q, k, *tables, family)
        for got, x in zip(results, (q, k), strict=True):
            assert got.dtype == dtypes[1]
            assert_turned(got, x, *rows, family == "chatglm")
    assert all(map(torch.equal, inputs, before))


def test_one_row_of_positions_and_one_row_of_tables(device):
    q, k, cos, sin, positions = rotary_inputs(device)
    got, _ = ipex.apply_rotary_pos_emb(q, k, cos, sin, positions[:1], "qwen2")
    assert_turned(got, q, cos[positions[:1]], sin[positions[:1]], False)
    got, _ = ipex.apply_rotary_pos_emb(q, k, cos[None, None, :1], sin[None, None, :1], 0 * positions, "qwen2")
    assert_turned(got, q, cos[None, :1], sin[None, :1], False)


def test_a_position_outside_the_tables_is_refused_or_gives_nan(device):
    q, k, cos, sin, positions = rotary_inputs(device)
    positions[0] = torch.tensor([11, -1, 2**32, -(2**63), 2**63 - 1], device=device)
    if device.type == "cpu":
        with refused("position_ids: expected values from 0 to 10, got 11"):
            ipex.apply_rotary_pos_emb(q, k, cos, sin, positions, "llama")
        return
    for got, x in zip(ipex.apply_rotary_pos_emb(q, k, cos, sin, positions, "llama"), (q, k), strict=True):
        assert got[0].isnan().all()
        assert_turned(got[1:], x[1:], cos[positions[1:]], sin[positions[1:]], False)


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_rotary_is_differentiable_and_compiles(family):
    q, k, cos, sin, positions = rotary_inputs("cpu", torch.float64, torch.float64)

    def rotate(q, k):
        return ipex.apply_rotary_pos_emb(q, k, cos[:5], sin[:5], positions % 5, family)

    assert all(map(torch.equal, compile_whole(rotate, q.device)(q, k), rotate(q, k)))
    assert torch.autograd.gradcheck(rotate, (q.requires_grad_(), k.requires_grad_()), fast_mode=True)


def test_bad_rotary_arguments():
    arguments = dict(zip(["q", "k", "cos", "sin", "position_ids"], rotary_inputs("cpu"), strict=True))
    q, _, cos, _, positions = arguments.values()
    broadcast = "expected a shape to which tables of [2, 1, 5, 8] broadcast, got"
    for changes, message in [
        ({"model_family": "gptj"}, "llama2, chatglm, got 'gptj'"),
        ({"model_family": "llama2"}, "cos: expected shape [B, T, D], got [11, 8]"),
        ({"sin": cos[:3]}, "sin: expected shape [11, 8], got [3, 8]"),
        ({"cos": cos[None], "sin": cos[None]}, "[1, 1, S, D] with S >= 1, got [1, 11, 8]"),
        ({"cos": cos[:0], "sin": cos[:0]}, "[1, 1, S, D] with S >= 1, got [0, 8]"),
        ({"position_ids": None}, "position_ids: expected a tensor, got None"),
        ({"position_ids": positions.float()}, "position_ids: expected int32 or int64, got float32"),
        ({"position_ids": positions[0]}, "position_ids: expected shape [B, T], got [5]"),
        ({"q": q.int()}, "q: expected a floating-point tensor, got int32"),
        ({"q": q[:1]}, f"q: {broadcast} [1, 4, 5, 8]"),
        ({"k": q[..., :6]}, f"k: {broadcast} [2, 4, 5, 6]"),
        ({"k": q.to("meta")}, "k: expected the device of q (cpu), got meta"),
    ]:
        with refused(message):
            ipex.apply_rotary_pos_emb(**arguments | {"model_family": "llama"} | changes)


def test_strided_tables_are_made_contiguous_in_place(device):
    source = torch.randn(2, 8, 5, device=device)
    (cos, sin), original = (table.T for table in source), source.clone()
    assert ipex.make_cache_contiguous_inplaced(cos, sin) is None
    assert [cos.is_contiguous(), sin.is_contiguous()] == [True, True]
    assert torch.equal(torch.stack([cos, sin]), original.mT)
    assert torch.equal(source, original)
    address = cos.data_ptr()
    ipex.make_cache_contiguous_inplaced(cos, sin)
    assert cos.data_ptr() == address


def test_repeat_kv(device):
    x = tokens(device, 4)[0]
    assert ipex.repeat_kv(x, 1) is x
    with forbidding_syncs(device):
        repeated = ipex.repeat_kv(x, 2)
    assert torch.equal(repeated, x[:, [0, 0, 1, 1, 2, 2]])
    with refused("n_rep: expected 1 or more, got 0"):
        ipex.repeat_kv(x, 0)
    with refused("hidden_states: expected shape [B, Hkv, T, D], got [3, 4, 8]"):
        ipex.repeat_kv(x[0], 2)


def test_the_mask_keeps_its_last_columns():
    mask = torch.arange(5).view(1, 1, 1, 5)
    for length, columns in (2, [3, 4]), (0, []), (5, [0, 1, 2, 3, 4]), (7, [0, 1, 2, 3, 4]):
        assert ipex.get_compresskv_attn_mask(tokens("cpu", length)[0], mask).tolist() == [[[columns]]]
    assert ipex.get_compresskv_attn_mask(tokens("cpu", 2)[0], None) is None


def fast_paths(x):
    """Each question about one token x [1, 64] that our kernels could serve."""
    return [
        ipex.use_sdp(1, 9, 64, x),
        ipex.use_sdp(1, 9, -1, x),
        ipex.should_use_fuse_rope(x, torch.zeros(1, 1), False),
        ipex.mlp_fusion_check(x, "gemm", False),
    ]


def test_fast_paths_are_for_cuda_tensors(device):
    assert fast_paths(torch.zeros(1, 64, dtype=FP16, device=device)) == [device.type == "cuda"] * 4


def test_what_the_fast_paths_demand(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    def pretend_kernels_are(module):
        for table in native.extensions, native.extension_of_layout:
            for name, extension in table.items():
                monkeypatch.setitem(table, name, dataclasses.replace(extension, module=module))

    x = torch.zeros(1, 64, dtype=FP16).as_subclass(OnGpu)
    pretend_kernels_are(None)
    assert fast_paths(x) == [False] * 4
    pretend_kernels_are(math)
    assert fast_paths(x) == fast_paths(x.bfloat16()) == fast_paths(x[None]) == [True] * 4
    assert fast_paths(x.float()) == [True, True, True, False]
    assert fast_paths(x.double()) == fast_paths(x.clone().requires_grad_()) == [False] * 4
    assert fast_paths(x.expand(2, 64)) == [True, True, True, False]
    assert fast_paths(x[:, :62]) == [True, False, True, True]
    assert [ipex.use_sdp(1, 9, size, x) for size in (4, 80, 256, 0, 66, 260)] == [True] * 3 + [False] * 3
    assert not any(ipex.use_sdp(*lengths, 64, x) for lengths in [(1, 1), (2, 9), (9, 9), (0, 9)])
    assert not ipex.use_sdp_causal(9, 9, 64, x, False)
    assert not ipex.use_sdp_non_causal(64, torch.device("cuda"), FP16)
    assert not ipex.should_use_fuse_rope(x, None, False)
    assert not ipex.should_use_fuse_rope(x, x, True)
    assert not ipex.mlp_fusion_check(x, "gemm", True)
    assert [ipex.mlp_fusion_check(x, qtype, False) for qtype in ("exl2", 2, None)] == [True, False, False]


def test_the_first_switch_that_is_set_decides_on_fp8(monkeypatch):
    def answer():
        return ipex.use_quantize_kv_cache(torch.nn.Linear(8, 8), torch.zeros(2, 1, 8), 32, 8)

    assert answer() is False
    for name in reversed(SWITCHES):
        for setting in "1", "0", "", "true", "1":
            monkeypatch.setenv(name, setting)
            assert answer() is (setting == "1")
