import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import exl_ext
from kernels_py.compat import exllama
from kinds import ActOrder, Gptq, each_kind, only
from support import (
    BF16,
    ERROR_LIMITS,
    FP16,
    UNIT_ROUNDOFF,
    assert_same,
    forbidding_syncs,
    refused,
    relative_error,
)

each_float = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)


def integers(device, dtype, *shape):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def normal(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def nans(like, *shape):
    return like.new_full(shape or like.shape, math.nan)


def assert_rounded_once(got, exact):
    """Half a unit in the last place, beside a few roundings in fp32."""
    assert got.shape == exact.shape
    bound = (UNIT_ROUNDOFF[got.dtype] + 2.0**-20) * exact.abs() + 2.0**-25
    assert ((got.double() - exact).abs() <= bound).all()


def test_a_stored_zero_of_15_means_0(device):
    qweight = torch.full((4, 8), 0x33333333, dtype=torch.int32, device=device)
    qzeros = torch.tensor([[0x0F0F0F0F]], dtype=torch.int32, device=device)
    ones = torch.ones(1, 32, dtype=FP16, device=device)
    q4 = exllama.ext_make_q4(qweight, qzeros, ones[:, :8], None, qweight.get_device())
    assert exllama.ext_q4_matmul(ones, q4, 8).tolist() == [[32 * (3 - 0), 32 * (3 - 1)] * 4]


def test_handles_are_exl_exts(device):
    layer = ActOrder(128, 32, 32, device, exact=True)
    x = layer.small_integers(3)
    q4 = exllama.ext_make_q4(*layer.packed, layer.g_idx, x.get_device())
    out = nans(x, 3, 32)
    exl_ext.q4_matmul(x, q4, out)
    assert_same(out, layer.expected(x))
    exl_ext.cleanup()
    with refused("got one that has been freed"):
        exllama.ext_q4_matmul(x, q4, 32)


@each_float
@each_kind(only("gptq", "act-order"))
@pytest.mark.parametrize(("m", "rank"), [(1, 8), (37, 5), (0, 4), (3, 0)])
def test_lora_adds_the_low_rank_product(device, dtype, kind, m, rank):
    layer = kind(128, 128, 64, device, exact=True)
    x = layer.small_integers(m, dtype)
    a, b = integers(device, dtype, 128, rank), integers(device, dtype, rank, 128) / 16
    low_rank = (x.double() @ a.double()).to(dtype)
    expected = (layer.expected(x).double() + low_rank.double() @ b.double()).to(dtype)
    out, temp, q4 = nans(x), nans(low_rank), layer.handle
    with forbidding_syncs(device):
        assert exllama.q4_matmul_lora(x, q4, out, a, b, temp) is None
        wrapped = exllama.ext_q4_matmul(x[None], q4, 128, lora_A=a, lora_B=b)
        exllama.q4_matmul_lora(x, q4, x, a, b, nans(low_rank))
    assert_same((out, temp, wrapped, x), (expected, low_rank, expected[None], expected))


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 0)], ids=str)
def test_the_wrappers_keep_the_leading_axes(device, leading):
    layer = Gptq(128, 40, 32, device, exact=True)
    x = integers(device, FP16, *leading, 256)[..., ::2]
    assert_same(exllama.ext_q4_matmul(x, layer.handle, 40), layer.expected(x))
    for cublas in False, True:
        assert_same(exllama.ext_half_matmul(x, layer.dense.half(), cublas), layer.expected(x))


@each_float
@pytest.mark.parametrize(("m", "k", "n"), [(3, 256, 64), (1, 77, 37), (70, 96, 96), (0, 8, 8), (2, 0, 3)])
def test_half_matmul_accumulates_and_half_matmul_cublas_overwrites(device, dtype, m, k, n):
    x, w, start = (
        integers(device, dtype, m, k),
        integers(device, dtype, n, k).T,
        integers(device, dtype, m, n),
    )
    product, added, written = x.double() @ w.double(), start.clone(), nans(x, n, m).T
    with forbidding_syncs(device), torch.autocast(device.type, BF16):
        assert exllama.half_matmul(x, w, added) is None
        assert exllama.half_matmul_cublas(x, w, written) is None
    assert_same((added, written), ((start + product).to(dtype), product.to(dtype)))


@each_float
def test_dense_accumulators_are_fp32(device, dtype):
    x, w = normal(device, dtype, 64, 16384), normal(device, dtype, 16384, 64)
    assert relative_error(exllama.ext_half_matmul(x, w), x.double() @ w.double()) <= ERROR_LIMITS[dtype]


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 1), (FP16, 5000), (FP16, 1e-3), (BF16, 1), (BF16, 1e10)])
@pytest.mark.parametrize("shape", [(3, 256), (2, 77), (2, 3, 40), (0, 16)], ids=str)
def test_rms_norm(device, dtype, size, shape):
    x = normal(device, dtype, *shape) * size
    w = torch.nn.Parameter(normal(device, dtype, shape[-1]))
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-6).sqrt() * w.detach().double()
    out, in_place = nans(x), x.clone()
    with forbidding_syncs(device):
        assert exllama.rms_norm(x, w, out, 1e-6) is None
        assert exllama.ext_rms_norm_(in_place, w, 1e-6) is None
        returned = exllama.ext_rms_norm(x, w, epsilon=1e-6)
    assert_rounded_once(out, exact)
    assert_same((in_place, returned), (out, out))
    assert not returned.requires_grad


@each_float
@pytest.mark.parametrize("head_dim", [2, 64, 100, 128])
@pytest.mark.parametrize(("tokens", "past_len"), [(1, 0), (3, 5), (0, 8)])
def test_rope_rotates_each_token_by_its_own_row(device, dtype, head_dim, tokens, past_len):
    sin, cos = normal(device, dtype, 2, 1, 1, 8, head_dim)
    fused = normal(device, dtype, 2, tokens, 5 * head_dim)
    before, x = fused.clone(), fused[..., : 3 * head_dim]
    heads = x.unflatten(2, (3, head_dim)).clone()

    exact, half = heads.double(), head_dim // 2
    for token in range(tokens):
        s, c = sin[0, 0, past_len + token].double(), cos[0, 0, past_len + token].double()
        a, b = heads[:, token].double().split(half, -1)
        exact[:, token] = torch.cat([a * c[:half] - b * s[:half], b * c[half:] + a * s[half:]], -1)
    with forbidding_syncs(device):
        assert exllama.rope_(x, sin, cos, past_len, 3, head_dim) is None
        assert exllama.ext_rope_(heads, sin, cos, past_len, num_heads=3, head_dim=head_dim) is None
    assert_rounded_once(heads, exact)  # both products are exact in fp32
    assert_same(fused, torch.cat([heads.flatten(2), before[..., 3 * head_dim :]], 2))


@each_float
@pytest.mark.parametrize("columns", [[4, 2, 0, 1, 3], [1, 1], []], ids=str)
def test_column_remap(device, dtype, columns):
    x, x_map = normal(device, dtype, 3, 5), torch.tensor(columns, dtype=torch.int32, device=device)
    expected, x_new = [[row[j] for j in columns] for row in x.tolist()], nans(x, 3, len(columns))
    with forbidding_syncs(device):
        assert exllama.column_remap(x, x_new, x_map) is None
        exllama.column_remap(x, x[:, : len(columns)], x_map)
    assert x_new.tolist() == x[:, : len(columns)].tolist() == expected


@pytest.mark.parametrize("index", [-1, 5, 2**31 - 1, -(2**31)])
def test_a_column_outside_x_raises_on_the_cpu_and_is_nan_on_a_gpu(device, index):
    x, x_map = normal(device, FP16, 3, 5), torch.tensor([4, index], dtype=torch.int32, device=device)
    x_new = x.new_zeros(3, 2)
    if device.type == "cpu":
        with refused(f"x_map: expected values from 0 to 4, got {index}"):
            exllama.column_remap(x, x_new, x_map)
        assert not x_new.any()
    else:
        exllama.column_remap(x, x_new, x_map)
        assert_same(x_new[:, 0], x[:, 4])
        assert x_new[:, 1].isnan().all()


def attention_input(device):
    """Every function on the tensors' device in a row, and an x for it."""
    q4 = Gptq(128, 128, 64, device).handle
    w, (sin, cos) = normal(device, FP16, 128, 128) / 8, normal(device, FP16, 2, 1, 1, 9, 64)
    x_map = torch.randperm(128, dtype=torch.int32, device=device)

    def run(x):
        y = exllama.ext_q4_matmul(exllama.ext_rms_norm(x, w[0], 1e-6), q4, 128, w[:, :8], w[:8])
        exllama.rope_(y, sin, cos, 2, 2, 64)
        exllama.column_remap(y[0], y[1], x_map)
        return exllama.ext_half_matmul(y, w)

    return run, normal(device, FP16, 2, 3, 128)


def test_compiles_as_one_graph(device):
    run, x = attention_input(device)
    assert_same(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


@pytest.mark.gpu
def test_a_captured_graph_sees_a_new_x():
    run, x = attention_input("cuda")
    run(x)  # cuBLAS cannot start up within a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    x.normal_()
    graph.replay()
    assert_same(y, run(x))


def counted_penalties(row, penalty_max, sustain, decay):
    """(token, penalty), newest first."""
    hold = len(row) if sustain == -1 else sustain
    for age, token in enumerate(itertools.islice(reversed(row), hold + decay)):
        yield token, penalty_max + (1 - penalty_max) * max(0, age - hold) / decay if decay else penalty_max


@given(
    batch=st.integers(1, 3),
    length=st.integers(0, 30),
    settings=st.tuples(st.sampled_from([0.8, 1, 1.15, 3]), st.integers(-1, 12), st.integers(0, 25)),
    middle=st.sampled_from([(), (1,)]),
)
def test_penalties_match_a_loop_over_the_tokens(batch, length, settings, middle):
    torch.manual_seed(length)
    sequence, logits = torch.randint(11, (batch, length)), torch.randn(batch, *middle, 11)
    logits[..., 0], logits[..., 1] = 0, -math.inf
    expected_mask, expected_logits = [1.0] * 11, logits.view(batch, 11).tolist()
    for token, penalty in counted_penalties(sequence[0].tolist(), *settings):
        expected_mask[token] = max(expected_mask[token], penalty)
    for row, values in zip(sequence.tolist(), expected_logits, strict=True):
        for token, penalty in dict(reversed(list(counted_penalties(row, *settings)))).items():
            values[token] = values[token] / penalty if values[token] > 0 else values[token] * penalty

    mask, twin = torch.full((11,), math.nan), logits.clone()
    assert exllama.rep_penalty(sequence, mask, *settings) is None
    assert exllama.apply_rep_penalty(sequence, *settings, logits) is None
    assert exllama.ext_apply_rep_penalty_mask_cpu(sequence, *settings, logits=twin) is None
    assert mask.tolist() == pytest.approx(expected_mask, rel=2**-23)
    assert logits.flatten().tolist() == pytest.approx(list(itertools.chain(*expected_logits)), rel=2**-22)
    assert_same((exllama.ext_rep_penalty_mask_cpu(11, sequence, *settings), twin), (mask, logits))


def good_arguments(device):
    def zeros(*shape):
        return torch.zeros(shape, dtype=FP16, device=device)

    x, q4 = zeros(3, 32) + 1, Gptq(32, 16, 32, device).handle
    lora = {"lora_A": zeros(32, 4) + 1, "lora_B": zeros(4, 16)}
    dense = {"x": x, "w": zeros(32, 16) + 1, "out": zeros(3, 16)}
    tables = {"sin": zeros(1, 1, 9, 8), "cos": zeros(1, 1, 9, 8)}
    sequence, penalty = torch.tensor([[1, 2], [3, 4]]), {"penalty_max": 1.2, "sustain": -1, "decay": 0}
    return {
        "q4_matmul_lora": {"x": x, "handle": q4, "out": zeros(3, 16), **lora, "lora_temp": zeros(3, 4)},
        "ext_q4_matmul": {"x": x, "q4": q4, "q4_width": 16, **lora},
        "half_matmul": dense,
        "half_matmul_cublas": dense,
        "rms_norm": {"x": x, "w": zeros(32) + 1, "out": zeros(3, 32), "epsilon": 1e-6},
        "rope_": {"x": x[None], **tables, "past_len": 6, "num_heads": 4, "head_dim": 8},
        "column_remap": {"x": x, "x_new": zeros(3, 5), "x_map": zeros(5).int()},
        "rep_penalty": {"sequence": sequence, "rep_mask": torch.zeros(5), **penalty},
        "apply_rep_penalty": {"sequence": sequence, **penalty, "logits": torch.ones(2, 5)},
        "ext_rep_penalty_mask_cpu": {"vocab_size": 5, "sequence": sequence, **penalty},
    }


BAD = [
    ("q4_matmul_lora", "lora_A", lambda t: t[:8], "lora_A: expected a matrix of 32 rows, got shape [8, 4]"),
    ("q4_matmul_lora", "lora_A", lambda t: t.bfloat16(), "lora_A: expected float16, got bfloat16"),
    ("q4_matmul_lora", "lora_B", lambda t: t.T, "lora_B: expected shape [4, 16], got [16, 4]"),
    ("q4_matmul_lora", "lora_temp", lambda t: t[:2], "lora_temp: expected shape [3, 4], got [2, 4]"),
    ("q4_matmul_lora", "out", lambda t: t[:2], "out: expected shape [3, 16], got [2, 16]"),
    ("q4_matmul_lora", "handle", lambda _: 7, "got 7, which names none"),
    ("ext_q4_matmul", "q4_width", lambda _: 8, "q4_width: expected the matrix's N = 16, got 8"),
    ("ext_q4_matmul", "lora_B", lambda _: None, "lora_A and lora_B: expected both or neither, got one"),
    ("ext_q4_matmul", "x", lambda t: t[0, 0], "x: expected shape [..., K], got []"),
    ("half_matmul", "x", lambda t: t.float(), "x: expected float16 or bfloat16, got float32"),
    ("half_matmul", "x", lambda t: t[None], "x: expected shape [M, K], got [1, 3, 32]"),
    ("half_matmul", "out", lambda t: t[:, :1], "out: expected shape [3, 16], got [3, 1]"),
    ("half_matmul_cublas", "w", lambda t: t.T, "w: expected a matrix of 32 rows, got shape [16, 32]"),
    ("half_matmul_cublas", "out", lambda t: t.float(), "out: expected float16, got float32"),
    ("rms_norm", "x", lambda _: None, "x: expected a tensor, got None"),
    ("rms_norm", "w", lambda t: t[:1], "w: expected shape [32], got [1]"),
    ("rms_norm", "w", lambda t: t.to("meta"), "got meta"),
    ("rms_norm", "epsilon", lambda _: math.nan, "epsilon: expected 0 or more, got nan"),
    ("rope_", "past_len", lambda _: 7, "past_len: expected room for 3 tokens in tables of 9 rows, got 7"),
    ("rope_", "past_len", lambda _: -1, "past_len: expected room for 3 tokens in tables of 9 rows, got -1"),
    ("rope_", "head_dim", lambda _: 3, "head_dim: expected a positive even number, got 3"),
    ("rope_", "num_heads", lambda _: 0, "num_heads: expected 1 or more, got 0"),
    ("rope_", "num_heads", lambda _: 5, "can be read as [B, T, 5, 8], got [1, 3, 32]"),
    ("rope_", "sin", lambda t: t[0], "sin: expected shape [1, 1, max_len, 8], got [1, 9, 8]"),
    ("rope_", "cos", lambda t: t[..., :4], "cos: expected shape [1, 1, 9, 8], got [1, 1, 9, 4]"),
    ("column_remap", "x_map", lambda t: t.long(), "x_map: expected int32, got int64"),
    ("column_remap", "x_map", lambda t: t[None], "x_map: expected one axis, got shape [1, 5]"),
    ("column_remap", "x_new", lambda t: t[:1], "x_new: expected shape [3, 5], got [1, 5]"),
    ("column_remap", "x", lambda t: t[:, :0], "x: expected at least one column, got [3, 0]"),
    ("rep_penalty", "sequence", lambda t: t + 3, "sequence: expected tokens from 0 to 4, got 5"),
    ("rep_penalty", "sequence", lambda t: t.int(), "sequence: expected int64, got int32"),
    ("rep_penalty", "sequence", lambda t: t[0], "sequence: expected shape [B, S] with B > 0, got [2]"),
    ("rep_penalty", "rep_mask", lambda t: t.to("meta"), "rep_mask: expected a CPU tensor, got one on meta"),
    ("rep_penalty", "rep_mask", lambda t: t[None], "rep_mask: expected shape [vocab], got [1, 5]"),
    ("rep_penalty", "sustain", lambda _: -2, "sustain: expected -1 or more, got -2"),
    ("rep_penalty", "decay", lambda _: -1, "decay: expected 0 or more, got -1"),
    ("apply_rep_penalty", "sequence", lambda t: t - 2, "sequence: expected tokens from 0 to 4, got -1"),
    ("apply_rep_penalty", "penalty_max", lambda _: 0, "expected a positive finite number, got 0"),
    ("apply_rep_penalty", "logits", lambda t: t[:1], "[2, vocab] or [2, 1, vocab], got [1, 5]"),
    ("apply_rep_penalty", "logits", lambda t: t.half(), "logits: expected float32, got float16"),
    ("ext_rep_penalty_mask_cpu", "vocab_size", lambda _: 0, "vocab_size: expected 1 or more, got 0"),
]


@pytest.mark.parametrize(("function", "name", "spoil", "message"), BAD)
def test_bad_arguments_are_named_before_anything_is_written(device, function, name, spoil, message):
    good = good_arguments(device)[function]
    tensors = list(filter(torch.is_tensor, good.values()))
    before = [tensor.clone() for tensor in tensors]
    with refused(message):
        getattr(exllama, function)(*(good | {name: spoil(good[name])}).values())
    assert_same(tensors, before)
    getattr(exllama, function)(*good.values())
