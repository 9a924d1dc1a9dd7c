"""load_model and the generate command with FP8 activations."""

import copy
import pickle
from unittest.mock import Mock

import pytest
import torch

from checkpoints import (
    GROUP,
    KINDS,
    LOGIT_ERRORS,
    assert_is_twin,
    assert_saves_what_it_read,
    edit_config,
    gptq,
    logits_of,
    make_pair,
    random_layer,
    read_tensors,
    some_tokens,
    write_tensors,
)
from fp8_calls import MOST_ERROR, WHERE_FASTER, force_fp8, modes_in, pretending_hopper, skip_without_fp8
from kernels_py import load_model
from kernels_py._hf.decode.explain import explain
from kernels_py._hf.load import fp8_layers
from kernels_py._nn import activations
from kernels_py._nn.collectives import ProcessGroup
from other_formats import KINDS as OTHER_KINDS
from real_text import perplexity
from support import FP16, Recorder, assert_same, relative_error
from tokenizing import add_tokenizer

SERVED = ["awq", "awq_gemv", "gptq", "act_order", "compressed_symmetric", "fp8"]
MATMULS = 2 * 4  # of two blocks, when siblings are joined
# Of seven projections, if none amplified another's. A softmax and a gate do, so the tests allow twice this.
BLOCK_ERROR = MOST_ERROR * 7**0.5


def pair_of(folder, kind, *arguments, **options):
    return make_pair(folder, OTHER_KINDS.get(kind, kind), *arguments, **options)


def with_fp8(folder, device="cpu", **options):
    with pretending_hopper(device):
        return load_model(folder, device=device, activations="fp8", **options)


def modes_of(call, *arguments, **options):
    with Recorder() as recorder:
        call(*arguments, **options)
    return modes_in(recorder)


@pytest.mark.parametrize("kind", SERVED)
def test_every_linear_layer_gets_it_and_the_checkpoint_does_not(tmp_path, device, kind):
    pair = pair_of(tmp_path, kind, "qwen2")
    model = with_fp8(pair.packed, device)
    assert "activations='fp8'" in repr(model.model.layers[0].self_attn.v_proj)
    assert modes_of(logits_of, model) == [WHERE_FASTER] * MATMULS
    assert_is_twin(model, pair)  # with so few rows
    assert_saves_what_it_read(model, pair)
    plain = logits_of(model)
    assert force_fp8(model) == MATMULS
    error = relative_error(logits_of(model), plain)
    print(f"logits change by {error:.1%}")
    assert MOST_ERROR / 4 < error < 2 * BLOCK_ERROR


@pytest.mark.parametrize("kind", ["awq_gemv", "act_order"])
def test_copies_and_new_weights_keep_it(tmp_path, kind):
    model, other = (with_fp8(pair_of(tmp_path / name, kind).packed) for name in "ab")
    model.load_state_dict(other.state_dict())
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert modes_of(logits_of, each) == [WHERE_FASTER] * MATMULS
        assert_same(logits_of(each), logits_of(other))


@pytest.mark.parametrize("kind", ["awq_gemv", "act_order", "fp8"])
def test_a_ranks_share_gets_it(tmp_path, kind, monkeypatch):
    """The second of two ranks, alone. Its sums are partial, but those of the share that 16 bits give."""
    alone = Mock(rank=1, size=2, **dict.fromkeys(["fan_out", "add_up", "gather"], lambda x: x))
    monkeypatch.setattr(ProcessGroup, "of", lambda _: alone)
    folder = pair_of(tmp_path, kind).packed
    model = with_fp8(folder, tensor_parallel=True)
    assert modes_of(logits_of, model) == [WHERE_FASTER] * MATMULS
    plain = logits_of(load_model(folder, device="cpu", tensor_parallel=True))
    assert relative_error(logits_of(model), plain) < LOGIT_ERRORS[FP16]


def test_other_number_types_keep_16_bits(tmp_path):
    model = with_fp8(pair_of(tmp_path, "mixed").packed)
    asked = {name.split(".")[-2] for name, each in model.named_modules() if getattr(each, "_mode", 0)}
    assert asked == {"q_proj", "k_proj"}


def test_experts_and_a_packed_head_keep_16_bits(tmp_path):
    folder = make_pair(tmp_path, "act_order", "mixtral").packed
    tensors, _ = random_layer("act_order", 128, 96, GROUP, FP16, torch.randperm(128))
    kept = {key: t for key, t in read_tensors(folder).items() if key != "lm_head.weight"}
    write_tensors(folder, kept | {f"lm_head.{name}": t for name, t in tensors.items()})
    edit_config(folder, quantization_config=gptq(desc_act=True, lm_head=True))
    modes = modes_of(logits_of, with_fp8(folder))
    assert modes[:2] == [WHERE_FASTER] * 2
    assert set(modes[2:]) == {0}


def test_the_fast_path_stays_and_its_prompt_gets_it(tmp_path, device, counts):
    folder = make_pair(tmp_path).packed
    model = with_fp8(folder, device)
    assert list(explain(model)) == list(explain(load_model(folder, device=device)))
    assert ("prompts and guesses", "fused") in explain(model)
    tokens = some_tokens(device, batch=1, length=1100)  # too many for a graph, which would hide the calls
    assert modes_of(model.generate, tokens, max_new_tokens=1)[:MATMULS] == [WHERE_FASTER] * MATMULS
    model.generate(tokens, max_new_tokens=4, do_sample=False)
    assert counts["steps"] >= 3


@pytest.mark.gpu
def test_a_long_prompt_runs_in_fp8(tmp_path):
    skip_without_fp8("cuda")
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 4096,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
    }
    folder = make_pair(tmp_path, group_size=lambda _: 128, **shape).packed
    edit_config(folder, quantization_config=KINDS["awq"] | {"group_size": 128})
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ours, plain = (
        model.generate(some_tokens("cuda", 4, 500), **options).logits[0]
        for model in (with_fp8(folder, "cuda"), load_model(folder, device="cuda"))
    )
    assert MOST_ERROR / 4 < relative_error(ours, plain) < 2 * BLOCK_ERROR


def test_lora_gets_it_but_trains_in_16_bits(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(with_fp8(make_pair(tmp_path).packed), config)
    assert modes_of(logits_of, model) == [WHERE_FASTER] * MATMULS
    # No gradient flows to the first matmul's input.
    assert modes_of(model, some_tokens()) == [WHERE_FASTER] + [0] * (MATMULS - 1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("awq", {}, "no layer can take FP8 activations on cpu, because it needs a Hopper GPU"),
        ("awq", {"device": None, "device_map": {"": "cpu"}}, "on cpu, because it needs a Hopper GPU"),
        ("awq", {"activations": "int8"}, "activations: expected None or 'fp8', got 'int8'"),
        ("exl2", {}, "but this model's are in the layout exl2"),
        ("nvfp4", {}, "but this model's are in the layout nvfp4"),
        ("awq_gemv_fast", {}, "`awq-kernels convert --format awq` repacks gemv_fast"),
    ],
)
def test_refusals_come_before_any_weight_is_read(tmp_path, refusal, kind, options, message):
    refusal(pair_of(tmp_path, kind).packed, message, **{"activations": "fp8"} | options)


def test_each_gpu_of_a_device_map_must_have_it(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(activations, "obstacle_to_fp8", lambda device, *_: "it is old" * (device.index == 1))
    options = {"device": None, "device_map": {"model": 0, "lm_head": "cuda:1"}, "activations": "fp8"}
    refusal(make_pair(tmp_path).packed, "on cuda:1, because it is old", **options)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert fp8_layers._devices_of("auto") == [torch.device("cuda", 0), torch.device("cuda", 1)]


@pytest.mark.gpu
def test_a_model_whose_shapes_all_miss_the_kernel_is_refused(tmp_path, refusal):
    skip_without_fp8("cuda")
    folder = make_pair(tmp_path, group_size=lambda _: 16).packed
    edit_config(folder, quantization_config=KINDS["awq"] | {"group_size": 16})
    refusal(folder, "the group size is not a multiple of 32", device="cuda", activations="fp8")


def test_the_command(tmp_path, cli, device):
    folder = add_tokenizer(make_pair(tmp_path).packed)
    command = (
        "generate",
        "--model",
        folder,
        "--prompt",
        "w5 w6",
        "--max-new-tokens",
        3,
        "--activations",
        "fp8",
    )
    status, _, err = cli(*command, "--device", "cpu")
    assert status == 1
    assert "--activations fp8 cannot run on cpu: it needs a Hopper GPU" in err
    with pretending_hopper(device), pytest.MonkeyPatch.context() as patch:
        chosen, choose = [], fp8_layers.choose
        patch.setattr(fp8_layers, "choose", lambda *given: chosen.extend(choose(*given)) or frozenset(chosen))
        status, out, err = cli(*command, "--device", device)
    assert (status, len(out.split()), len(chosen)) == (0, 3, 2 * 7)
    assert "with FP8 activations" in err


@pytest.mark.model
def test_smollm2s_perplexity_rises_by_at_most_3_percent(device, smollm2, convert):
    model = with_fp8(folder := convert(smollm2, "awq", device=device), device, dtype=FP16)
    assert force_fp8(model) == 4 * 30
    got, plain = (
        perplexity(each, folder, 2048) for each in (model, load_model(folder, device=device, dtype=FP16))
    )
    print(f"perplexity {plain:.3f}, with FP8 activations {got:.3f}, {got / plain - 1:+.2%}")
    assert plain != got < 1.03 * plain
