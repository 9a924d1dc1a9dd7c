"""ExLlama's fused steps, against its unfused functions and against formulas in float64."""

import math

import pytest
import torch
from torch.nn.functional import silu

from kernels_py.compat import exllama
from kinds import ActOrder, Gptq, Uneven, each_kind, only
from support import BF16, FP16, NONE, UNIT_ROUNDOFF, assert_same, forbidding_syncs, refused, relative_error

WIDTH, INNER, HEADS, HEAD_DIM, ROOM, EPSILON = 256, 384, 4, 32, 24, 1e-2
STATES, CACHES = ("query_states", "key_states", "value_states"), ("key_cache", "value_cache")
OUTPUTS = {"q4_attn": STATES + CACHES, "q4_attn_2": ("x",), "q4_mlp": ("x",)}
RANKS = {"q": 8, "k": 5, "v": 16, "o": 8, "gate": 8, "up": 16, "down": 5}

each_float = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
each_order = each_kind(only("gptq", "act-order"))
each_step = pytest.mark.parametrize("step", OUTPUTS)
each_lora = pytest.mark.parametrize("adapted", [(), RANKS, ("v", "up")], ids=["plain", "lora", "some-lora"])


class Decoder:
    """One layer, with the tensors that ExLlama's model passes."""

    def __init__(self, device, dtype=FP16, kind=Gptq, adapted=RANKS, shape=(2, 3), past_len=5, kv_heads=2):
        def normal(*sizes):
            return torch.randn(sizes, device=device).to(dtype)

        self.past_len, self.kv_heads = past_len, kv_heads
        q, kv = HEADS * HEAD_DIM, kv_heads * HEAD_DIM
        features = [(WIDTH, n) for n in (q, kv, kv)] + [(q, WIDTH), *[(WIDTH, INNER)] * 2, (INNER, WIDTH)]
        self.layers = {name: kind(k, n, 32, device) for name, (k, n) in zip(RANKS, features, strict=True)}
        self.handles = {name: layer.handle for name, layer in self.layers.items()}
        self.loras = {
            name: (normal(layer.k, RANKS[name]) / 16, normal(RANKS[name], layer.n) / 4)
            for name, layer in self.layers.items()
            if name in adapted
        }
        self.x, self.attn_output, self.weight = normal(*shape, WIDTH) / 2, normal(*shape, q), normal(WIDTH)
        angles = (6 * torch.rand(1, 1, ROOM + 8, HEAD_DIM // 2, device=device)).repeat(1, 1, 1, 2)
        self.sin, self.cos = angles.sin().to(dtype), angles.cos().to(dtype)
        self.cache = normal(shape[0] + 1, kv_heads, ROOM, HEAD_DIM)

    def arguments(self, step):
        """In order, with fresh outputs."""
        x, norm = self.x.clone(), {"rms_norm_weight": self.weight, "epsilon": EPSILON}
        if step == "q4_attn_2":
            return {"x": x, "attn_output": self.attn_output, "o_proj": self.handles["o"], **self.lora("o")}
        if step == "q4_mlp":
            names = "gate", "up", "down"
            handles = {name: self.handles[name] for name in names}
            return {"x": x.view(-1, WIDTH), **norm, **handles, **self.lora(*names)}
        widths = (self.layers[name].n for name in "qkv")
        return {
            "x": x,
            **norm,
            **{name: x.new_full((*x.shape[:2], n), 7) for name, n in zip(STATES, widths, strict=True)},
            **{f"{name}_proj": self.handles[name] for name in "qkv"},
            "sin": self.sin,
            "cos": self.cos,
            "q_len": x.shape[1],
            "past_len": self.past_len,
            "num_heads": HEADS,
            "num_kv_heads": self.kv_heads,
            "head_dim": HEAD_DIM,
            **{name: self.cache.clone() for name in CACHES},
            "max_seq_len": ROOM,
            **self.lora(*"qkv"),
        }

    def lora(self, *names):
        pairs = {name: self.loras.get(name, (NONE, NONE)) for name in names}
        size = max(self.x.numel() // WIDTH * RANKS[name] * (name in self.loras) for name in names)
        matrices = {f"{name}_{part}": pairs[name][part == "b"] for name in names for part in "ab"}
        return matrices | {"lora_temp": self.x.new_zeros(1, size) if size else NONE}

    def unfused(self, name, x):
        return exllama.ext_q4_matmul(x, self.handles[name], self.layers[name].n, *self.loras.get(name, ()))

    def exact(self, name, x):
        y = x.double() @ self.layers[name].dense
        if name in self.loras:
            y += x.double() @ self.loras[name][0].double() @ self.loras[name][1].double()
        return y

    def references(self):
        """The normalized x and the projection, unfused and in float64."""
        x = self.x.double()
        yield exllama.ext_rms_norm(self.x, self.weight, EPSILON), self.unfused
        yield x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * self.weight.double(), self.exact

    def rotated(self, states):
        if states.dtype != torch.float64:
            exllama.rope_(states, self.sin, self.cos, self.past_len, states.shape[2] // HEAD_DIM, HEAD_DIM)
            return states
        rows = slice(self.past_len, self.past_len + states.shape[1])
        turn = torch.complex(*(t[0, 0, rows, None, : HEAD_DIM // 2].double() for t in (self.cos, self.sin)))
        turned = torch.complex(*states.unflatten(2, (-1, HEAD_DIM)).chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1).flatten(2)


def run(step, arguments):
    with forbidding_syncs(arguments["x"].device):
        assert getattr(exllama, step)(*arguments.values()) is None
    return [arguments[name] for name in OUTPUTS[step]]


def assert_close(got, expected):
    """The MLP rounds about a dozen times, on a GPU the weights too, for an error of 1 to 3 roundoffs."""
    assert got.shape == expected.shape
    assert relative_error(got, expected) <= 5 * UNIT_ROUNDOFF[got.dtype]


def assert_like_a_plain_call(decoder, step, arguments):
    """On a GPU, last bits may depend on strides and alignment."""
    for name, expected in zip(OUTPUTS[step], run(step, decoder.arguments(step)), strict=True):
        assert_close(arguments[name], expected)


@each_float
@each_order
@each_lora
@pytest.mark.parametrize(
    ("shape", "past_len", "kv_heads"),
    [((1, 1), 0, 4), ((1, 1), ROOM - 1, 1), ((3, 1), 7, 2), ((2, 17), 5, 2)],
)
def test_q4_attn_projects_rotates_and_caches(device, dtype, kind, adapted, shape, past_len, kv_heads):
    decoder = Decoder(device, dtype, kind, adapted, shape, past_len, kv_heads)
    arguments = decoder.arguments("q4_attn")
    queries, keys, values, *caches = run("q4_attn", arguments)
    assert_same(arguments["x"], decoder.x)
    for normed, project in decoder.references():
        assert_close(queries, decoder.rotated(project("q", normed)))
        assert_close(keys, decoder.rotated(project("k", normed)))
        assert_close(values, project("v", normed))
    for states, cache in zip((keys, values), caches, strict=True):
        expected = decoder.cache.clone()
        for token in range(shape[1]):
            expected[: shape[0], :, past_len + token] = states[:, token].view(-1, kv_heads, HEAD_DIM)
        assert_same(cache, expected)


@each_float
@each_order
@pytest.mark.parametrize("adapted", [(), RANKS], ids=["plain", "lora"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 17)], ids=str)
def test_q4_attn_2_adds_the_output_projection(device, dtype, kind, adapted, shape):
    decoder = Decoder(device, dtype, kind, adapted, shape)
    (x,) = run("q4_attn_2", decoder.arguments("q4_attn_2"))
    for _, project in decoder.references():
        assert_close(x, decoder.x + project("o", decoder.attn_output))


@each_float
@each_order
@each_lora
@pytest.mark.parametrize("shape", [(1, 1), (2, 17)], ids=str)
def test_q4_mlp_adds_the_gated_mlp(device, dtype, kind, adapted, shape):
    decoder = Decoder(device, dtype, kind, adapted, shape)
    (x,) = run("q4_mlp", decoder.arguments("q4_mlp"))
    for normed, project in decoder.references():
        gated = silu(project("gate", normed)) * project("up", normed)
        assert_close(x.view_as(decoder.x), decoder.x + project("down", gated))


@each_float
@pytest.mark.parametrize("kind", [Gptq, ActOrder, Uneven])
def test_the_sum_is_rounded_once_even_if_x_is_the_input(device, dtype, kind):
    layer = kind(256, 256, 32, device, exact=True)
    x = layer.small_integers(5, dtype)
    expected = (x.double() + x.double() @ layer.dense).to(dtype)
    exllama.q4_attn_2(x, x, layer.handle, None, None, None)
    assert_same(x, expected)


@each_step
def test_outputs_may_have_any_strides(device, step):
    decoder = Decoder(device)
    arguments = decoder.arguments(step)
    for name in OUTPUTS[step]:
        arguments[name] = arguments[name].transpose(0, 1).contiguous().transpose(0, 1)
    run(step, arguments)
    assert_like_a_plain_call(decoder, step, arguments)


@each_step
def test_autocast_and_parameters_change_nothing(device, step):
    decoder = Decoder(device)
    expected = run(step, decoder.arguments(step))
    for tensor in decoder.weight, *sum(decoder.loras.values(), ()):
        tensor.requires_grad_()
    with torch.autocast(device.type, BF16):
        outputs = run(step, decoder.arguments(step))
    assert_same(outputs, expected)
    assert not any(output.requires_grad for output in outputs)


@each_step
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
def test_no_tokens_write_nothing(device, step, shape):
    decoder = Decoder(device, shape=shape)
    before = decoder.arguments(step)
    assert_same(run(step, decoder.arguments(step)), [before[name] for name in OUTPUTS[step]])


@each_step
def test_compiles_as_one_graph(device, step):
    decoder = Decoder(device)
    arguments = decoder.arguments(step)
    torch.compiler.reset()
    torch.compile(lambda *each: getattr(exllama, step)(*each), fullgraph=True, backend="aot_eager")(
        *arguments.values()
    )
    assert_like_a_plain_call(decoder, step, arguments)


@pytest.mark.gpu
@each_step
def test_a_captured_graph_sees_a_new_x(step):
    decoder = Decoder("cuda")
    run(step, decoder.arguments(step))  # cuBLAS cannot start up within a capture
    arguments, graph = decoder.arguments(step), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(exllama, step)(*arguments.values())
    arguments["x"].copy_(decoder.x.normal_().view_as(arguments["x"]))
    graph.replay()
    assert_like_a_plain_call(decoder, step, arguments)


def other_matrix(k, n, scale_dtype=FP16):
    return lambda _, good: Gptq(k, n, 32, good["x"].device, scale_dtype).handle


BAD = [
    ("q4_attn", "x", lambda t, _: t[0], "x: expected shape [B, 3, C], got [3, 256]"),
    ("q4_attn", "x", lambda t, _: t.float(), "x: expected float16 or bfloat16, got float32"),
    ("q4_attn", "q_len", lambda *_: 1, "x: expected shape [B, 1, C], got [2, 3, 256]"),
    ("q4_attn", "rms_norm_weight", lambda t, _: t[:8], "rms_norm_weight: expected shape [256], got [8]"),
    ("q4_attn", "epsilon", lambda *_: math.nan, "epsilon: expected 0 or more, got nan"),
    ("q4_attn", "value_states", lambda t, _: t[:1], "expected shape [2, 3, 64], got [1, 3, 64]"),
    ("q4_attn", "value_states", lambda _, good: good["key_states"], "of its own, got that of key_states"),
    ("q4_attn", "v_proj", lambda *_: 7, "v_proj: expected a live handle of exl_ext, got 7, which names none"),
    ("q4_attn", "v_proj", other_matrix(128, 64), "expected a matrix of shape [256, 64], got [128, 64]"),
    ("q4_attn", "v_proj", other_matrix(256, 64, BF16), "float16 when x is float16, got bfloat16"),
    ("q4_attn", "num_heads", lambda *_: 2, "q_proj: expected a matrix of shape [256, 64], got [256, 128]"),
    ("q4_attn", "num_kv_heads", lambda *_: 0, "k_proj: expected a matrix of shape [256, 0], got [256, 64]"),
    ("q4_attn", "head_dim", lambda *_: 3, "head_dim: expected a positive even number, got 3"),
    ("q4_attn", "sin", lambda t, _: t.float(), "sin: expected float16, got float32"),
    ("q4_attn", "cos", lambda t, _: t[0], "cos: expected shape [1, 1, 32, 32], got [1, 32, 32]"),
    ("q4_attn", "past_len", lambda *_: -1, "expected room for 3 tokens in tables of 32 rows, got -1"),
    ("q4_attn", "past_len", lambda *_: 22, "past_len: expected room for 3 tokens in a cache of 24, got 22"),
    ("q4_attn", "max_seq_len", lambda *_: 30, "key_cache: expected shape [3, 2, 30, 32], got [3, 2, 24, 32]"),
    ("q4_attn", "value_cache", lambda t, _: t[:1], "expected shape [2, 2, 24, 32], got [1, 2, 24, 32]"),
    ("q4_attn", "value_cache", lambda *_: None, "value_cache: expected a tensor, got None"),
    ("q4_attn", "value_cache", lambda t, _: t.byte(), "value_cache: expected float16, got uint8"),
    ("q4_attn", "v_a", lambda *_: NONE, "v_a and v_b: expected both or neither, got one"),
    ("q4_attn", "v_a", lambda t, _: t[:8], "v_a: expected shape [256, 16], got [8, 16]"),
    ("q4_attn", "v_b", lambda t, _: t.T, "v_b: expected shape [16, 64], got [64, 16]"),
    (
        "q4_attn_2",
        "x",
        lambda t, _: t[..., :8],
        "o_proj: expected a matrix of shape [128, 8], got [128, 256]",
    ),
    ("q4_attn_2", "x", lambda t, _: t[:1].expand_as(t), "do not share memory, got strides [0, 256, 1]"),
    ("q4_attn_2", "attn_output", lambda t, _: t[:1], "expected shape [2, 3, 128], got [1, 3, 128]"),
    ("q4_attn_2", "o_b", lambda t, _: t.bfloat16(), "o_b: expected float16, got bfloat16"),
    ("q4_mlp", "x", lambda t, _: t[0, 0], "x: expected shape [..., C], got []"),
    ("q4_mlp", "x", lambda t, _: t.to("meta"), "gate: expected the device of x (meta), got DEVICE"),
    ("q4_mlp", "rms_norm_weight", lambda t, _: t.float(), "rms_norm_weight: expected float16, got float32"),
    ("q4_mlp", "up", lambda *_: None, "up: expected an int, got NoneType"),
    (
        "q4_mlp",
        "down",
        lambda _, good: good["up"],
        "down: expected a matrix of shape [384, 256], got [256, 384]",
    ),
    ("q4_mlp", "down_a", lambda *_: 1, "down_a: expected a tensor, got int"),
    ("q4_mlp", "down_b", lambda *_: None, "down_a and down_b: expected both or neither, got one"),
]


@pytest.mark.parametrize(("step", "name", "spoil", "message"), BAD)
def test_bad_arguments_are_named_before_anything_is_written(device, step, name, spoil, message):
    decoder = Decoder(device, adapted=RANKS if name.endswith(("_a", "_b")) else ())
    good, before = decoder.arguments(step), decoder.arguments(step)
    with refused(message.replace("DEVICE", str(decoder.x.device))):
        getattr(exllama, step)(*(good | {name: spoil(good[name], good)}).values())
    assert_same(*([each[output] for output in OUTPUTS[step]] for each in (good, before)))
