"""Both attention functions against float64. `check` also proves that nothing else was read or written."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import awq_ft_ext
import kernels_py
from attention_cases import (
    FLOATS,
    FP32,
    KINDS,
    LAYOUTS,
    ROUNDOFF,
    ROW_LAYOUTS,
    Fp8,
    Plain,
    Ring,
    around,
    assert_within,
    each_cache,
    each_flat_cache,
    each_float,
    each_kernel,
    fp8_values,
    same_bits,
    shifted,
    spaced,
)
from support import BF16, FP16

OLD_HEAD_SIZES = [32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256]
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def on_gpu(device, cases):
    """Cases that only matter to the way in which the kernels cut up their work."""
    return cases if device.type == "cuda" else []


def test_a_step_worked_by_hand(device):
    """Base 1 turns every pair by one radian a step. The old key then scores 0, and the new one ln 3."""
    q, k = torch.zeros(2, 1, 1, 8, device=device)
    q[..., 1], k[..., 1] = math.sqrt(8), math.log(3)
    k_cache, v_cache = torch.zeros(1, 1, 2, 3, 4, device=device), torch.zeros(1, 1, 3, 8, device=device)
    v_cache[0, 0, 0] = 8
    out = awq_ft_ext.single_query_attention(
        q, k, torch.full_like(q, 4), k_cache, v_cache, None, None, 1, 8, 1
    )
    assert out.flatten().tolist() == pytest.approx([8 / 4 + 4 * 3 / 4] * 8, rel=1e-6)
    expected = torch.zeros_like(k_cache)
    expected[0, 0, 0, 1, 1], expected[0, 0, 1, 1, 1] = math.log(3) * math.cos(1), math.log(3) * math.sin(1)
    torch.testing.assert_close(k_cache, expected, rtol=2e-6, atol=0)
    assert v_cache[0, 0].tolist() == [[8] * 8, [4] * 8, [0] * 8]


def test_the_old_keywords_and_defaults(device):
    case = Ring(device, rotary=(0, 10000.0, True))
    names = "q", "k", "v", "k_cache", "v_cache", "length_per_sample_", "alibi_slopes_", "timestep"
    keywords = dict(zip(names, case.arguments(), strict=False))
    for extra, case.rotary in [
        ({}, (0, 10000.0, True)),
        ({"rotary_embedding_dim": 32}, (32, 10000.0, True)),
        ({"rotary_embedding_dim": 8, "rotary_base": 500, "neox_rotary_style": False}, (8, 500, False)),
    ]:
        before = case.snapshot()
        case.verify(awq_ft_ext.single_query_attention(**keywords, **extra), before, extra)


@each_cache
@each_float
def test_head_sizes(device, kind, dtype):
    for size in [*OLD_HEAD_SIZES, 4, 8, 16, 36, 72, 100, 144, 176, 208, 240, 248, 252]:
        if kind.holds(size, dtype):
            for room in [37, *on_gpu(device, [1100])]:
                kind(device, dtype, size=size, room=room, lengths=[room - 1, 20], alibi=True).check()


@each_cache
@each_kernel
def test_head_ratios(device, kind, dtype, size):
    for ratio, kv_heads in (1, 5), (2, 1), (3, 3), (7, 4), (8, 2), (9, 2), (16, 3), (17, 1), (71, 1), (71, 2):
        for room in [21, *on_gpu(device, [700])]:
            kind(device, dtype, size=size, heads=(ratio * kv_heads, kv_heads), room=room, alibi=True).check()


@each_cache
@each_kernel
def test_context_lengths(device, kind, dtype, size):
    for room in [1, 2, *around(16, 32, 128), *on_gpu(device, around(8, 48, 64, 256, 384, 1024, 4096, 8192))]:
        kind(device, dtype, size=size, batch=1, room=room).check()


@each_cache
@each_kernel
def test_ragged_lengths(device, kind, dtype, size):
    lengths = [0, 1, 2, *around(16, 32, 64, 128), *on_gpu(device, around(256, 512, 1024, 4096))]
    room = max(lengths) + 40
    kind(device, dtype, size=size, room=room, lengths=lengths, alibi=True).check()
    for length in on_gpu(device, lengths):  # alone, a sample is split over more blocks
        kind(device, dtype, size=size, heads=(2, 1), room=room, lengths=[length]).check(length)


@each_kernel
def test_a_timestep_short_of_the_capacity(device, dtype, size):
    for timestep in [0, 1, *around(16, 128), *on_gpu(device, around(32, 512, 4096))]:
        Ring(device, dtype, size=size, room=max(2 * timestep, 50), timestep=timestep).check(timestep)


@each_cache
@each_kernel
def test_lengths_may_hold_anything(device, kind, dtype, size):
    for room in [1, 19, *on_gpu(device, [3000])]:
        lengths = [-1, INT_MIN, INT_MAX, INT_MAX - 1, room, room + 1, 2 * room, -room, 0, 2**30, 2**24 + 1]
        out = kind(device, dtype, size=size, room=room, lengths=lengths, alibi=True).check()
        assert not out[:2].any()


@each_cache
def test_only_idle_samples(device, kind):
    assert not kind(device, room=2000, lengths=[-1, -7]).check().any()


@pytest.mark.parametrize("timestep", [-5, 0, 10**6, 2**40])
def test_with_lengths_the_timestep_is_ignored(device, timestep):
    Ring(device, room=600, lengths=[3, 590], timestep=timestep).check()


@each_float
@pytest.mark.parametrize("timestep", [12_000, 32_767])
def test_long_contexts_with_rotary(device, dtype, timestep):
    shapes = [
        ((2, 1), 16, True),
        *on_gpu(device, [((32, 8), 128, True), ((3, 1), 80, False), ((2, 2), 256, True)]),
    ]
    for heads, size, neox in shapes:
        shape = {"batch": 1, "heads": heads, "size": size, "room": 32_768, "rotary": (size, 10000.0, neox)}
        Ring(device, dtype, timestep=timestep, **shape).check()
        for lengths in on_gpu(device, [[timestep]]):
            Ring(device, dtype, lengths=lengths, **shape).check()


@each_flat_cache
@each_float
def test_long_contexts(device, kind, dtype):
    for heads, size in [((2, 1), 8), *on_gpu(device, [((16, 4), 128), ((3, 1), 64), ((1, 1), 256)])]:
        kind(device, dtype, heads=heads, size=size, room=32_768, lengths=[12_001, 32_768], alibi=True).check()


@each_kernel
def test_the_ring_wraps_with_alibi(device, dtype, size):
    for room in [5, 50, *on_gpu(device, [128, 4096, 5003])]:
        steps = [*around(room, 2 * room), room + room // 2, 3 * room + 17, 32_767, 10**9 + 7]
        Ring(device, dtype, size=size, room=room, lengths=steps, alibi=True).check()
        for timestep in [room, room + room // 2, INT_MAX, *on_gpu(device, steps)]:
            Ring(device, dtype, size=size, batch=1, room=room, timestep=timestep, alibi=True).check(timestep)


@each_float
@pytest.mark.parametrize("neox", [True, False])
def test_rotary_styles_and_partial_rotary(device, dtype, neox):
    for size, dims in (128, [0, 2, 6, 20, 64, 126, 128]), (80, [10, 32, 80]), (256, [64, 250, 256]), (8, [6]):
        for dim, base in zip(dims, [10000.0, 100000, 1e6, 0.5] * 2, strict=False):
            Ring(device, dtype, size=size, room=20, lengths=[7, 1001], rotary=(dim, base, neox)).check(dim)


def test_without_rotary_the_base_is_ignored(device):
    Ring(device, rotary=(0, 0.0, True)).check()


@each_kernel
def test_decoding_from_empty_round_the_ring(device, dtype, size):
    case = Ring(device, dtype, size=size, room=18, timestep=0, alibi=True)
    for case.timestep in range(40):
        case.change(torch.randn_like, "q", "k", "v")
        case.check(case.timestep)


@each_cache
@each_kernel
def test_every_position_counts_exactly_once(device, kind, dtype, size):
    """With q = 0 the result is the mean of the values, and position j has a 1 in column j % D alone."""
    for count in [1, 131, *on_gpu(device, [*around(256, 1024, 4096), 2500])]:
        for room, lengths in (count, None), (count + 300, [count - (kind is Ring)]):
            case = kind(device, dtype, size=size, batch=1, room=room, lengths=lengths)
            marks = torch.eye(size, device=device)[torch.arange(room, device=device) % size]
            values = marks.repeat(1, case.kv_heads, 1, 1)
            case.store(torch.randn_like(values), values)
            case.q.zero_()
            if kind is Ring:
                case.v.copy_(marks[count - 1])
            expected = marks[:count].double().mean(0).expand(case.q.shape)
            merging = 2.0**-17  # fp32 logarithms and exponentials of the parts' sums
            assert_within(case.run(), expected, (ROUNDOFF[dtype] + merging) * expected, count)


@each_cache
@each_kernel
def test_each_head_finds_its_own_needle(device, kind, dtype, size):
    """One score is over 90 above the rest, so the result is that position's value, wherever it lies."""
    room = 4200 if device.type == "cuda" else 150
    case = kind(device, dtype, size=size, batch=3, heads=(24, 2), room=room)
    case.rotary = (0, 1.0, True)
    spots = torch.randint(room - 1, (3, 2, 12, 1), device=device)
    spots[0, 0, :2, 0] = torch.tensor([0, room - 2], device=device)
    directions = 32 * torch.eye(size, device=device)[:12].expand(3, 2, 12, size)
    spots = spots.expand_as(directions)
    keys = torch.zeros(3, 2, room, size, device=device).scatter_add_(2, spots, directions)
    values = torch.randint(1, 8, keys.shape, device=device).float()
    case.store(keys, values)
    case.q.copy_(directions.flatten(1, 2))
    if kind is Ring:
        case.k.zero_()
    expected = values.gather(2, spots).flatten(1, 2).double()
    # The largest score's own fp32 rounding, up to 2^-16, may reach the exponent.
    assert_within(case.run(), expected, expected * (2.0**-15 if dtype == FP32 else 0))


@each_cache
@each_kernel
@pytest.mark.parametrize("offset", [-8, 8])
def test_scores_far_from_zero(device, kind, dtype, size, offset):
    """Scores of 64 * sqrt(D), of either sign, overflow or empty a softmax that lacks its shift."""
    case = kind(device, dtype, size=size, room=1500 if device.type == "cuda" else 50)
    case.rotary = (0, 1.0, True)
    values = case.normal(case.batch, case.kv_heads, case.room, size)
    case.store(torch.full_like(values, offset), values)
    case.q.fill_(8)
    if kind is Ring:
        case.k.fill_(offset)
    case.check()


@each_cache
def test_bfloat16_never_passes_through_float16(device, kind):
    case = kind(device, BF16, room=300)
    if kind is Fp8:
        case.scale = 2.0**-23
        case.q *= 2.0**20
    else:
        keys, values = (getattr(case, name) for name in kind.caches)
        for tensor in [case.q, values, *([case.v] if kind is Ring else [])]:
            tensor *= 2.0**20
        for tensor in [keys, *([case.k] if kind is Ring else [])]:
            tensor *= 2.0**-20
    case.check()


@each_cache
def test_the_largest_values_do_not_overflow_their_sum(device, kind):
    case = kind(device, FP16, room=700)
    keys = case.normal(case.batch, case.kv_heads, case.room, case.size)
    case.store(keys, torch.full_like(keys, 57344))
    case.q.zero_()
    if kind is Ring:
        case.v.fill_(57344)
    assert (case.run() == 57344).all()


@each_kernel
def test_attention_reads_every_finite_fp8_byte_exactly(device, dtype, size):
    codes = torch.tensor([code for code in range(256) if code & 0x7F < 0x7C] + [0] * 8, device=device)
    codes = codes.to(torch.uint8).view(-1, 1, 1, size)
    q = torch.zeros(len(codes), 1, size, dtype=dtype, device=device)
    assert torch.equal(kernels_py.decode_attention(q, codes, codes).double(), fp8_values(codes)[:, 0])


@each_cache
@each_kernel
def test_a_nan_stays_within_its_sample_and_heads(device, kind, dtype, size):
    case = kind(device, dtype, size=size, batch=3, room=600 if device.type == "cuda" else 30)
    expected = case.run()
    case.q[0, 1, 5] = math.nan
    keys, values = (getattr(case, name) for name in kind.caches)
    keys[1, 0, ..., 9, 3] = values[2, 1, 9, 3] = 0x7F if kind is Fp8 else math.nan
    expected[0, 1] = expected[1, :2] = expected[2, 2:, 3] = math.nan
    torch.testing.assert_close(case.run(), expected, rtol=0, atol=0, equal_nan=True)


@each_flat_cache
@each_kernel
def test_scales(device, kind, dtype, size):
    for scale in 0.0, 1, -0.3, 0.01:
        kind(device, dtype, size=size, scale=scale, lengths=[40, 11], alibi=True).check(scale)


@each_cache
@each_kernel
def test_slopes_of_either_sign(device, kind, dtype, size):
    case = kind(device, dtype, size=size, room=900, lengths=[899, 77], alibi=True)
    case.slopes = torch.tensor([-0.25, 0, 200, -0.001], device=device)
    case.check()


def test_fp8_as_torchs_own_dtype(device):
    case = Fp8(device, lengths=[40, 3])
    keys, values = (tensor.view(torch.float8_e5m2) for tensor in (case.keys, case.values))
    assert same_bits(kernels_py.decode_attention(case.q, keys, values, lengths=case.lengths), case.check())


@each_cache
@each_kernel
def test_strided_and_unaligned_caches(device, kind, dtype, size):
    first, second = kind.caches
    for name, layout in (ROW_LAYOUTS if kind is Ring else LAYOUTS).items():
        for room, names in [
            (23, kind.caches),
            *on_gpu(device, [(23, [first]), (600, [second]), (600, [first])]),
        ]:
            case = kind(device, dtype, size=size, room=room, lengths=[room, 17])
            case.change(layout, *names)
            case.check(f"{name} {names}")


@each_flat_cache
def test_samples_that_share_one_cache(device, kind):
    case = kind(device, batch=3, room=300)
    case.change(lambda tensor: tensor[:1].expand_as(tensor), *kind.caches)
    case.check()


@each_cache
@each_kernel
def test_strided_and_unaligned_tokens(device, kind, dtype, size):
    for name, layout in LAYOUTS.items():
        for names in [["q"], *([["k"], ["v"]] if kind is Ring else [])]:
            case = kind(device, dtype, size=size, room=12, lengths=[11, 4], alibi=True)
            case.change(layout, *names)
            case.change(spaced if "padded" in name else shifted, "lengths", "slopes")
            case.check(f"{name} {names}")


@each_kernel
def test_slices_of_one_fused_projection(device, dtype, size):
    case = Ring(device, dtype, size=size, batch=3, heads=(9, 3))
    case.q, case.k, case.v = case.normal(3, 15, size).split([9, 3, 3], 1)
    case.check()


@each_cache
def test_one_length_and_one_slope_for_all(device, kind):
    case = kind(device, lengths=[9, 9], alibi=True)
    case.change(lambda tensor: tensor[-1:].expand_as(tensor), "lengths", "slopes")
    case.check()


@each_cache
@pytest.mark.parametrize("shape", [{"batch": 0}, {"lengths": []}, {"heads": (0, 2)}], ids=str)
def test_no_rows(device, kind, shape):
    case = kind(device, **shape)
    before = case.snapshot()
    assert same_bits(case.run(), case.q)
    assert all(same_bits(tensor, before[name]) for name, tensor in case.tensors().items())
    kind(device).check()


@each_flat_cache
@pytest.mark.parametrize("lengths", [None, [0, 5]])
def test_no_positions(device, kind, lengths):
    assert not kind(device, room=0, lengths=lengths).check().any()


@each_cache
def test_more_than_65535_samples_or_heads(device, kind):
    for size in [8, *on_gpu(device, [16])]:
        kind(device, size=size, batch=66_000, heads=(1, 1), room=2).check()
        for batch, heads in on_gpu(device, [(300, (600, 300)), (1, (66_000, 66_000)), (1, (530_000, 1))]):
            kind(device, size=size, batch=batch, heads=heads, room=3, alibi=True).check()


@each_cache
def test_a_serving_batch(device, kind):
    for batch, heads, room in [(5, (8, 2), 70), *on_gpu(device, [(16, (32, 8), 2048), (67, (32, 32), 200)])]:
        kind(device, size=128, heads=heads, room=room, lengths=torch.randint(room, (batch,)).tolist()).check()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.data())
def test_any_mixture(device, data):
    kind, dtype = (data.draw(st.sampled_from(list(choices.values()))) for choices in (KINDS, FLOATS))
    size, kv_heads = 8 * data.draw(st.integers(1, 32)), data.draw(st.integers(1, 3))
    room = data.draw(st.integers(1, 3000 if device.type == "cuda" else 100))
    case = kind(
        device,
        dtype,
        size=size,
        room=room,
        heads=(kv_heads * data.draw(st.integers(1, 18)), kv_heads),
        lengths=data.draw(st.none() | st.lists(st.integers(-1, 2 * room), min_size=1, max_size=4)),
        alibi=data.draw(st.booleans()),
    )
    case.rotary = 2 * data.draw(st.integers(0, size // 2)), 10000.0, data.draw(st.booleans())
    case.check()


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=["fp16", "fp32"])
def test_the_oracle_notices_one_missing_token_in_4096(device, dtype):
    case = Plain(device, dtype, batch=1, heads=(8, 1), room=4096)
    out = kernels_py.decode_attention(case.q, case.keys[:, :, 1:], case.values[:, :, 1:])
    with pytest.raises(pytest.fail.Exception, match="are wrong"):
        case.verify(out, case.snapshot())
