"""A model's own forward method, and transformers' own loop with each kind of cache."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from attention_cases import fp8_codes
from checkpoints import (
    CACHE,
    GROUP,
    LOGIT_ERRORS,
    assert_is_twin,
    edit_config,
    gptq,
    make_pair,
    ops_called,
    some_tokens,
)
from kernels_py import FP8Cache, load_model
from support import FP16, Recorder, assert_same, forbidding_syncs, refused, relative_error

STEPS = 9


@torch.no_grad()
def calls_of_a_step(model):
    tokens = some_tokens(model.device)
    cache = model(tokens)[CACHE]
    with Recorder() as recorder:
        model(tokens[:, :1], **{CACHE: cache})
    return collections.Counter(ops_called(recorder))


@pytest.mark.parametrize(
    ("kind", "op"),
    [
        ("awq", "awq_gemm"),
        ("awq_gemv", "awq_gemv"),
        ("awq_gemv_fast", "awq_gemv_fast"),
        ("act_order", "gptq_gemm"),
        ("compressed", "gptq_gemm"),
    ],
)
def test_a_block_takes_four_matmuls(tmp_path, kind, op):
    model = load_model(make_pair(tmp_path, kind, "qwen2").packed, device="cpu")
    gating = {"silu_and_mul": 2} if "gemv" in kind else {}  # the others gate in the matmul
    assert calls_of_a_step(model) == {op: 8, "rms_norm": 5, "rotary_neox": 2, "decode_attention": 2} | gating


def test_siblings_with_other_row_orders_stay_apart(tmp_path, device):
    pair = make_pair(tmp_path, "act_order", shares_order=False)
    model = load_model(pair.packed, device=device)
    assert calls_of_a_step(model)["gptq_gemm"] == 14
    assert_is_twin(model, pair)


def test_siblings_with_other_group_sizes_stay_apart(tmp_path):
    pair = make_pair(tmp_path, "gptq", group_size=lambda name: 64 if "v_proj" in name else GROUP)
    edit_config(pair.packed, quantization_config=gptq(dynamic={".*v_proj": {"group_size": 64}}))
    assert calls_of_a_step(load_model(pair.packed, device="cpu"))["gptq_gemm"] == 12


def test_gemmas_look_alike_norm_and_mlp_are_left_alone(tmp_path):
    model = load_model(make_pair(tmp_path, "awq", "gemma2").packed, device="cpu")
    calls = calls_of_a_step(model)
    assert (calls["awq_gemm"], calls["rms_norm"], calls["silu_and_mul"]) == (8, 0, 0)


@pytest.mark.parametrize("kind", ["awq", "gptq", "compressed"])
def test_experts_take_two_grouped_gemms(tmp_path, kind):
    calls = calls_of_a_step(load_model(make_pair(tmp_path, kind, "mixtral").packed, device="cpu"))
    assert (calls["awq_grouped_gemm"], calls["moe_align"], calls["awq_gemm"] + calls["gptq_gemm"]) == (
        2,
        1,
        2,
    )


@torch.no_grad()
def test_joined_layers_are_right_however_they_are_called(tmp_path):
    pair = make_pair(tmp_path, "awq", "qwen2")
    ours, twin = (
        model.model.layers[0].self_attn for model in (load_model(pair.packed, device="cpu"), pair.twin())
    )
    x, other = torch.randn(2, 3, 128).half()

    def check(name, given):
        y = getattr(ours, name)(given)
        assert y.is_contiguous()
        assert relative_error(y, getattr(twin, name)(given.float())) < 1e-3
        y.zero_()

    for name, given in [("v_proj", x), ("q_proj", x), ("q_proj", x), ("k_proj", other), ("v_proj", x)]:
        check(name, given)
    check("k_proj", x.mul_(2))
    assert_same(ours.k_proj.bias.float(), twin.k_proj.bias)
    x.requires_grad_()
    ours.q_proj(x)
    with torch.enable_grad():
        assert ours.k_proj(x).mul_(2).requires_grad


def test_hooks_on_joined_layers_run(tmp_path):
    model, seen = load_model(make_pair(tmp_path).packed, device="cpu"), []
    for name in "self_attn.k_proj", "mlp.up_proj":
        model.model.layers[0].get_submodule(name).register_forward_hook(
            lambda _, __, y: seen.append(y.shape[-1])
        )
    with torch.no_grad():
        model(some_tokens())
    assert seen == [64, 256]


def test_threads_share_a_model(tmp_path, device):
    model = load_model(make_pair(tmp_path).packed, device=device)
    run = torch.no_grad()(lambda tokens: model(tokens).logits)
    prompts = some_tokens(device, 24).split(1)
    with ThreadPoolExecutor(4) as pool:
        assert_same(torch.cat(list(pool.map(run, prompts))), torch.cat(list(map(run, prompts))))


def generate(model, cache=None, **options):
    """From prompts with padding on the left, and with a hole."""
    tokens = some_tokens(model.device, 3)
    mask = torch.ones_like(tokens)
    mask[1, :5], mask[2, 3:6] = 0, 0
    result = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=STEPS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options | ({} if cache is None else {CACHE: cache}),
    )
    return result.sequences, torch.cat([mask, mask.new_ones(3, STEPS)], 1), torch.stack(result.logits, 1)


@torch.no_grad()
def error_of(pair, sequences, mask, logits):
    """The median over the steps, since a near tie in a router may send a token to other experts."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = pair.twin(mask.device)(sequences, attention_mask=mask, position_ids=positions).logits[
        :, -STEPS - 1 : -1
    ]
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(
        errors.median(1).values.max() if "moe" in str(pair.twin().config.model_type) else errors.max()
    )


def compiling(device):
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    if device.type == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    return config


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_moe"])
def test_generate(tmp_path, device, name, cache):
    pair = make_pair(tmp_path, "awq", name)
    result = generate(
        load_model(pair.packed, device=device), cache_implementation=cache, disable_compile=True
    )
    assert error_of(pair, *result) < LOGIT_ERRORS[FP16]


@pytest.mark.parametrize(
    ("kind", "name"), [("awq", "qwen2"), ("act_order", "llama"), ("exl2", "llama"), ("gptq", "qwen3_moe")]
)
def test_generate_compiles_into_one_graph(tmp_path, device, kind, name):
    pair, counters = make_pair(tmp_path, kind, name), torch._dynamo.utils.counters
    model, config = load_model(pair.packed, device=device), compiling(device)
    counters.clear()
    for _ in range(2):
        result = generate(model, cache_implementation="static", compile_config=config)
        assert error_of(pair, *result) < LOGIT_ERRORS[FP16]
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.parametrize(
    "rope",
    [{"rope_type": "linear", "factor": 3.0}, {"rope_type": "yarn", "factor": 4.0}],
    ids=["linear", "yarn"],
)
def test_scaled_rotary_embeddings(tmp_path, device, rope):
    pair = make_pair(tmp_path, rope_parameters=rope | {"rope_theta": 50.0})
    assert_is_twin(load_model(pair.packed, device=device), pair)


@pytest.mark.gpu
@torch.no_grad()
def test_an_moes_step_never_waits_for_the_gpu(tmp_path):
    experts = load_model(make_pair(tmp_path, "gptq", "mixtral").packed, device="cuda").model.layers[0].mlp
    x = torch.randn(2, 5, 128, device="cuda").half()
    with forbidding_syncs("cuda"):
        assert experts(x).shape == x.shape


class RoundingCache(transformers.DynamicCache):
    """What FP8Cache should equal: a 16-bit cache of values that were rounded by a table."""

    def update(self, keys, values, *args, **kwargs):
        rounded = (fp8_codes(each).view(torch.float8_e5m2).to(each.dtype) for each in (keys, values))
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize("length", [None, 40], ids=["growing", "fixed"])
@pytest.mark.parametrize("name", ["llama", "mistral", "falcon"])
def test_the_fp8_cache(tmp_path, device, name, length):
    # With one block, both caches round the very same keys.
    model = load_model(make_pair(tmp_path, "awq", name, num_hidden_layers=1).packed, device=device)
    cache = FP8Cache(model.config, length)
    with Recorder() as recorder:
        got = generate(model, cache=cache, disable_compile=True)
    expected = generate(model, cache=RoundingCache(config=model.config))
    assert_same(got[0], expected[0])
    assert relative_error(got[2], expected[2]) < LOGIT_ERRORS[FP16] / 4
    assert {layer.keys.dtype for layer in cache.layers} == {torch.uint8}
    read = [args[1].dtype for op, args in recorder.calls if "decode_attention" in op.name()]
    assert read == [torch.uint8] * (0 if name == "falcon" else STEPS - 1)


def test_the_fp8_cache_compiles(tmp_path, device):
    model = load_model(make_pair(tmp_path, num_hidden_layers=1).packed, device=device)
    expected = generate(model, cache=FP8Cache(model.config))
    got = generate(model, cache=FP8Cache(model.config, 32), compile_config=compiling(device))
    # The compiled rotary rounds differently, which moves a few keys by an FP8 step.
    assert relative_error(got[2][:, :2], expected[2][:, :2]) < 0.03


def test_the_fp8_cache_in_beam_search(tmp_path):
    model = load_model(make_pair(tmp_path, num_hidden_layers=1).packed, device="cpu")
    got, expected = (
        model.generate(some_tokens(), max_new_tokens=5, num_beams=3, **{CACHE: cache})
        for cache in (FP8Cache(model.config), RoundingCache(config=model.config))
    )
    assert_same(got, expected)


def test_what_the_fp8_cache_refuses():
    with refused("max_cache_len: expected a positive integer or None, got 0"):
        FP8Cache(transformers.LlamaConfig(), 0)
    with refused("config: expected a decoder-only model's config, got T5Config"):
        FP8Cache(transformers.T5Config())
    with pytest.raises(ValueError, match="a model that caches only keys and values"):
        FP8Cache(transformers.Qwen3NextConfig())
    keys = torch.zeros(1, 1, 1, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="passes no gradient"):
        FP8Cache(transformers.LlamaConfig()).update(keys, keys, 0)
