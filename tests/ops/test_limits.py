"""The stated limits on sizes: one past each is refused, in the same words everywhere, and each is reached."""

import pytest
import torch

import kinds
from attention_calls import CopyKv, attention_of
from attention_cases import Plain
from calls import Activation, Align, Experts, Grouped, Lora, Norm, Rotary, TopK, uniform_ids
from kernels_py import QuantLinear
from kernels_py._formats.registry import LAYOUTS
from matmul_calls import matmul_with
from support import ERROR_LIMITS, FP16, Layer, assert_same, each_dtype, refused, relative_error

DEPTH, WIDTH, ROWS = 2**20, 2**24, 2**30


def matmul(kind):
    return lambda device: matmul_with(kind(64, 8, 64, device), 1)


def grouped(device):
    return Grouped(Experts(1, 64, 8, 64, device), uniform_ids(1, 1, 1))


def attention(device):
    return attention_of(Plain(device, batch=1, heads=(1, 1)))


def copy(device):
    return CopyKv(device, (1, 1, 1, 8), FP16, FP16)


def rotary(device):
    return Rotary(device, (1,), (1, 1))


def align(device):
    return Align(device, uniform_ids(1, 1, 2), 2)


def lora(device):
    return Lora(device, 1, 8, [(8, 1)])


def all_of(names, *shape):
    return dict.fromkeys(names.split(), shape)


KV, TOP = "keys values keys_out values_out", "topk_weights topk_ids token_expert_indices"
# The size's name, its limit and its value; a small call; and other shapes for its tensors.
TOO_LARGE = [
    ("M", ROWS, ROWS + 1, matmul(Layer), {"x": (ROWS + 1, 64)}),
    ("M", ROWS, ROWS + 1, matmul(kinds.Gptq), {"x": (ROWS + 1, 64), "out": (ROWS + 1, 8)}),
    ("M", ROWS, 2 * ROWS, matmul(kinds.Prefill), {"x": (2, ROWS, 64)}),
    ("K", DEPTH, DEPTH + 1, matmul(Layer), {"x": (1, DEPTH + 1), "qweight": (DEPTH + 1, 1)}),
    ("K", DEPTH, DEPTH + 64, matmul(kinds.Gemv), {"x": (1, DEPTH + 64), "qweight": (8, DEPTH // 8 + 8)}),
    ("K", DEPTH, DEPTH + 64, matmul(kinds.Prefill), {"x": (1, DEPTH + 64), "qweight": (2, DEPTH + 64)}),
    ("K", DEPTH, DEPTH + 8, matmul(kinds.Gptq), {"qweight": (DEPTH // 8 + 1, 8)}),
    ("R", DEPTH, DEPTH + 1, matmul(kinds.Exl2), {"q_weight": (DEPTH + 1, 8)}),
    (
        "N",
        WIDTH,
        WIDTH + 8,
        matmul(Layer),
        {"qweight": (64, WIDTH // 8 + 1), "scales": (1, WIDTH + 8), "qzeros": (1, WIDTH // 8 + 1)},
    ),
    ("N", WIDTH, WIDTH + 1, matmul(kinds.Gemv), {"qweight": (WIDTH + 1, 8)}),
    ("N", WIDTH, WIDTH + 4, matmul(kinds.Prefill), {"qweight": (WIDTH // 4 + 1, 64)}),
    ("N", WIDTH, WIDTH + 8, matmul(kinds.Gptq), {"qweight": (8, WIDTH + 8)}),
    (
        "N",
        WIDTH,
        WIDTH + 8,
        matmul(kinds.Exl2),
        {"q_weight": (8, WIDTH + 8), "q_scale": (1, WIDTH // 8 + 1)},
    ),
    (
        "E * K",
        ROWS,
        ROWS + 64,
        grouped,
        {"qweight": (WIDTH + 1, 64, 1), "scales": (WIDTH + 1, 1, 8), "qzeros": (WIDTH + 1, 1, 1)},
    ),
    ("T * k", WIDTH, WIDTH + 1, grouped, {"x": (WIDTH + 1, 1, 64), "topk_weights": (WIDTH + 1, 1)}),
    ("T * k", WIDTH, WIDTH + 1, align, {"topk_ids": (WIDTH + 1, 1)}),
    ("T * k", WIDTH, WIDTH + 1, lambda d: TopK(d, 1, 1, 1), all_of(f"{TOP} gating_output", WIDTH + 1, 1)),
    ("k * E", WIDTH, WIDTH + 1, lambda d: TopK(d, 1, 1, 1), {"gating_output": (1, WIDTH + 1)}),
    ("C", WIDTH, WIDTH + 1, lambda d: Norm(d, (8,)), all_of("x weight out", WIDTH + 1)),
    ("rows", ROWS, ROWS + 1, lambda d: Norm(d, (1, 8)), all_of("x out", ROWS + 1, 8)),
    ("d", WIDTH, WIDTH + 1, lambda d: Activation(d, (8,)), {"x": (2 * WIDTH + 2,), "out": (WIDTH + 1,)}),
    ("rows", ROWS, ROWS + 1, lambda d: Activation(d, (1, 8)), {"x": (ROWS + 1, 16), "out": (ROWS + 1, 8)}),
    ("M", ROWS, ROWS + 1, lora, all_of("x y residual", ROWS + 1, 8)),
    ("K", DEPTH, DEPTH + 1, lora, all_of("x a0", 1, DEPTH + 1)),
    ("N", WIDTH, WIDTH + 1, lora, all_of("y residual", 1, WIDTH + 1)),
    ("R", DEPTH, DEPTH + 1, lora, {"a0": (DEPTH + 1, 8), "b0": (8, DEPTH + 1)}),
    ("T", ROWS, ROWS + 1, rotary, {"positions": (ROWS + 1,)} | all_of("query key", ROWS + 1, 1, 64)),
    ("elements of a token", WIDTH, WIDTH + 64, rotary, {"query": (1, WIDTH // 64, 64)}),
    ("T", WIDTH, WIDTH + 1, attention, all_of("keys values", 1, 1, WIDTH + 1, 64)),
    ("B * H", WIDTH, WIDTH + 1, attention, {"q": (1, WIDTH + 1, 64)}),
    ("B * Hkv", WIDTH, WIDTH + 1, copy, all_of(KV, WIDTH + 1, 1, 1, 8)),
    ("T", WIDTH, WIDTH + 1, copy, all_of(KV, 1, 1, WIDTH + 1, 8)),
    ("D", WIDTH, WIDTH + 1, copy, all_of(KV, 1, 1, 1, WIDTH + 1)),
]


@pytest.mark.parametrize(
    ("name", "limit", "size", "make", "shapes"), TOO_LARGE, ids=[row[0] for row in TOO_LARGE]
)
def test_a_size_past_its_limit_is_refused(device, name, limit, size, make, shapes):
    """The tensors are expanded from one element, so the refusal cannot have read or copied them."""
    call = make(device)
    expanded = {each: call[each].new_zeros(()).expand(shape) for each, shape in shapes.items()}
    with refused(f"{name}: expected at most 2^{limit.bit_length() - 1}, got {size}"):
        call.run(call.fresh(**expanded))
    call.verify()


def test_blocks_past_their_limits_are_refused(device):
    call = Align(device, uniform_ids(128, 1, 128), 128)
    with refused(f"block_size: expected at most 2^24, got {WIDTH + 1}"):
        call.run(call.fresh(block_size=WIDTH + 1))
    with refused(f"padded slots: expected at most 2^30, got {128 * WIDTH}"):
        call.run(call.fresh(block_size=WIDTH))


def test_a_handle_is_refused_if_its_padding_passes_the_limit(device):
    layer = kinds.Uneven(DEPTH, 8, DEPTH // 4, device)
    with pytest.raises(ValueError, match=r"K with its padding: expected at most 2\^20, got \d+$"):
        layer.make_handle(*layer.packed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_that_could_never_run_is_refused(layout):
    with refused(f"K: expected at most 2^20, got {DEPTH + 128}"):
        QuantLinear(DEPTH + 128, 32, layout=layout)


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
class TestAtTheLimit:
    @each_dtype
    @pytest.mark.parametrize("kind", [Layer, kinds.Gemv, kinds.Decode, kinds.Gptq])
    def test_the_longest_sum_keeps_the_promised_error(self, kind, dtypes):
        layer = kind(DEPTH, 64, 128, "cuda", dtypes[1])
        x = layer.normal(64, dtypes[0])
        assert relative_error(layer(x), x.double() @ layer.dense) <= ERROR_LIMITS[x.dtype]

    @kinds.each_kind(kinds.LAYOUTS)
    def test_the_most_columns(self, kind):
        layer, repeats = kind(128, 256, 128, "cuda", exact=True), WIDTH // 256
        packed = layer.with_live(lambda tensor, axis: tensor.repeat((1, repeats) if axis else (repeats, 1)))
        x = layer.small_integers(2)
        assert (layer.bind(*packed)(x).view(2, repeats, -1) == layer.expected(x)[:, None]).all()

    def test_the_most_rows(self):
        layer = Layer(8, 8, 8, "cuda", exact=True)
        x = layer.small_integers(1)
        expected, y = layer.expected(x), layer(x.expand(ROWS, -1))
        assert_same([y.amin(0), y.amax(0)], [expected[0]] * 2)

    @pytest.mark.parametrize(
        "make",
        [
            pytest.param(lambda: Norm("cuda", (2, WIDTH)), id="norm"),
            pytest.param(lambda: Activation("cuda", (2, WIDTH)), id="activation"),
            pytest.param(lambda: Rotary("cuda", (2,), (WIDTH // 64 - 1, 1)), id="rotary"),
            pytest.param(lambda: TopK("cuda", 1, 4096, 4096), id="topk"),
            pytest.param(
                lambda: attention_of(Plain("cuda", batch=1, heads=(2, 1), size=4, room=WIDTH)), id="context"
            ),
            pytest.param(
                lambda: attention_of(Plain("cuda", batch=WIDTH // 8, heads=(8, 1), size=4, room=2)),
                id="heads",
            ),
            pytest.param(lambda: CopyKv("cuda", (1, 1, WIDTH, 2), FP16, torch.uint8), id="copy"),
        ],
    )
    def test_the_widest_of_the_other_ops(self, make):
        make().verify()
