"""Cutting packed weights, two ranks over gloo, and device maps."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from checkpoints import LOGIT_ERRORS, assert_is_twin, make_pair, random_layer, some_tokens
from kernels_py import QuantLinear, load_model
from kernels_py._formats.weights import column_share, row_share
from other_formats import KINDS as OTHER_KINDS
from support import FP16, ROOT, assert_same, can_run, relative_error

LAYOUTS = {
    "awq": "gemm",
    "awq_gemv": "gemv",
    "awq_gemv_fast": "gemv_fast",
    "gptq": "gptq",
    "act_order": "gptq",
    "exl2": "exl2",
}


def layer_of(kind, k, n, group_size, device="cpu", bias=False):
    tensors, _ = random_layer(kind, k, n, group_size, FP16, torch.randperm(k))
    layer = QuantLinear(k, n, bias, layout=LAYOUTS[kind], group_size=group_size)
    layer.load_state_dict(tensors | ({"bias": torch.randn(n).half()} if bias else {}))
    return layer.to(device)


def shares_of(layer, cut, count):
    device = next(layer.buffers()).device
    return [QuantLinear._holding(cut(layer._weights(), i, count).copied_to(device)) for i in range(count)]


def matrix_of(layer):
    return layer(torch.eye(layer.in_features, dtype=FP16, device=next(layer.buffers()).device))


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("group_size", [32, 128, 512])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_shares_hold_exactly_the_layers_weights(device, kind, group_size, count):
    layer = layer_of(kind, 512, 256, group_size, device)
    whole = matrix_of(layer)
    assert_same(torch.cat([matrix_of(share) for share in shares_of(layer, column_share, count)], 1), whole)
    if kind != "exl2":
        assert_same(torch.cat([matrix_of(share) for share in shares_of(layer, row_share, count)]), whole)


@pytest.mark.parametrize("kind", ["gptq", "act_order"])
@pytest.mark.parametrize(("k", "group_size", "count"), [(384, 128, 2), (240, 64, 3), (64, 32, 8)])
def test_gptq_rows_are_cut_through_groups(device, kind, k, group_size, count):
    layer = layer_of(kind, k, 16, group_size, device)
    assert_same(
        torch.cat([matrix_of(share) for share in shares_of(layer, row_share, count)]), matrix_of(layer)
    )


@pytest.mark.parametrize(
    ("kind", "cut", "count", "message"),
    [
        ("awq", row_share, 2, "a share of 192 would cut through a group of 128"),
        ("awq", row_share, 5, "cannot split 384 inputs 5 ways"),
        (
            "awq",
            column_share,
            8,
            "96 outputs 8 ways: the shares must be equal, and in the gemm layout a multiple of 8",
        ),
        ("awq_gemv_fast", row_share, 12, "in the gemv_fast layout a multiple of 64"),
        ("exl2", column_share, 2, "in the exl2 layout a multiple of 32"),
        ("exl2", row_share, 3, "its rows are stored permuted"),
    ],
)
def test_splits_that_a_format_cannot_hold(kind, cut, count, message):
    with pytest.raises(ValueError, match=message):
        cut(layer_of(kind, 384, 96, 128)._weights(), 0, count)


SPLIT = {
    "awq": ("awq", "qwen2", {}),
    "gemv": ("awq_gemv", "qwen3", {}),
    "gemv_fast": ("awq_gemv_fast", "llama", {"attention_bias": True, "mlp_bias": True}),
    "act_order": ("act_order", "llama", {}),
    "compressed": ("compressed_symmetric", "mistral", {}),
    "experts": ("gptq_v2", "mixtral", {}),
    "act_order_experts": ("act_order", "qwen3_moe", {}),
    "number_types": (OTHER_KINDS["mixed"], "qwen2", {}),
    "fp8_experts": (OTHER_KINDS["fp8"], "qwen3_moe", {}),
}
PARTLY_SPLIT = {
    "one_dense": ("awq", "llama", {"group_size": lambda name: None if "0.self_attn.v" in name else 32})
}
REFUSED = {
    "heads": ("awq", "llama", {"num_key_value_heads": 1}),
    "exl2": ("exl2", "llama", {}),
    "groups": ("awq", "llama", {"intermediate_size": 96}),
    "no_plan": ("awq", "bloom", {}),
}


def torchrun(*arguments, cwd):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    @functools.cache
    def run(device):
        root = tmp_path_factory.mktemp("ranks")
        cases = {
            name: case for name, case in (SPLIT | PARTLY_SPLIT | REFUSED).items() if can_run(name, device)
        }
        pairs = {
            name: make_pair(root / name, kind, model, **shape) for name, (kind, model, shape) in cases.items()
        }
        layers = layer_of("awq", 64, 128, 32, bias=True), layer_of("act_order", 128, 24, 32, bias=True)
        torch.save((*layers, torch.randn(3, 5, 64).half()), root / "layers.pt")
        torchrun(ROOT / "tests" / "hf" / "parallel_run.py", device, root, cwd=root)
        return root, pairs, [torch.load(root / f"rank-{rank}.pt") for rank in range(2)]

    return run


def test_two_ranks_give_one_processs_results(run_once, device):
    """On CUDA, both ranks share one GPU."""
    _, pairs, ranks = run_once(device.type)
    for name in (name for name in SPLIT | PARTLY_SPLIT if can_run(name, device)):
        model, tokens, (first, second) = (
            load_model(pairs[name].packed, device=device),
            some_tokens(device),
            (rank[name] for rank in ranks),
        )
        embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
        logits = model(inputs_embeds=embedded).logits
        logits.float().square().sum().backward()
        assert relative_error(first["logits"], logits.detach()) < LOGIT_ERRORS[FP16] / 2, name
        assert relative_error(first["gradient"], embedded.grad) < LOGIT_ERRORS[FP16], name
        for key in "logits", "generated", "sampled", "gradient":
            assert_same(first[key], second[key], name)


def test_each_rank_takes_half(run_once):
    _, pairs, ranks = run_once("cpu")
    for name in SPLIT:
        blocks = pairs[name].twin().model.layers.named_parameters()
        weights = sum(p.numel() for key, p in blocks if "_proj" in key and p.dim() > 1)
        assert [(rank[name]["copied"], rank[name]["vocabulary"]) for rank in ranks] == [
            (weights // 2, 48)
        ] * 2
        assert "split over ranks" in ranks[0][name]["saving"]


def test_models_that_cannot_be_split(run_once):
    for rank in run_once("cpu")[2]:
        assert rank["heads"] == "cannot split attention 2 ways: num_key_value_heads is 1"
        assert "_proj: cannot split EXL2's inputs" in rank["exl2"]
        assert "down_proj: cannot split 96 inputs 2 ways: a share of 48 would cut through" in rank["groups"]
        assert "cannot split BloomForCausalLM" in rank["no_plan"]


def test_the_parallel_layers(run_once):
    root, _, ranks = run_once("cpu")
    first, second, x = torch.load(root / "layers.pt", weights_only=False)
    inner = first(x.requires_grad_())
    y = second(inner)
    (y.sum() + inner.square().sum()).backward()
    for got_y, got_inner, got_gradient in (rank["layers"] for rank in ranks):
        assert_same(got_inner, inner.detach())
        assert relative_error(got_y, y.detach()) < 1e-3
        assert relative_error(got_gradient, x.grad) < 2e-3


@pytest.mark.model
def test_the_generate_command_under_torchrun(tmp_path, cli, smollm2):
    from transformers import AutoTokenizer

    pair = make_pair(tmp_path, vocab_size=49152)
    AutoTokenizer.from_pretrained(smollm2).save_pretrained(pair.packed)
    arguments = "generate", "--model", pair.packed, "--device", "cpu", "--max-new-tokens", 3
    result = torchrun("-m", "kernels_py", *arguments, cwd=tmp_path)
    assert result.stdout == cli(*arguments)[1]
    assert result.stderr.count("tokens/s") == 1


def block_map(**changes):
    parts = {"embed_tokens": 0, "rotary_emb": 0, "layers.0": 0, "layers.1": 0, "norm": 0}
    return {f"model.{name}": changes.get(name.replace(".", "_"), to) for name, to in parts.items()} | {
        "lm_head": changes.get("norm", 0)
    }


def test_an_automatic_device_map_counts_the_packed_weights(tmp_path):
    from transformers.integrations.accelerate import compute_module_sizes

    pair = make_pair(tmp_path)
    size = (pair.packed / "model.safetensors").stat().st_size
    model = load_model(pair.packed, device_map="auto", dtype=FP16)
    assert_is_twin(model, pair)
    assert compute_module_sizes(model, model.hf_quantizer)[0][""] == pytest.approx(size, rel=0.05)


def test_packed_layers_are_not_offloaded(tmp_path):
    with pytest.raises(ValueError, match=r"offloads model\.layers\.1\..* to the cpu"):
        load_model(make_pair(tmp_path).packed, device_map=block_map(layers_1="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "name"), [("act_order", "llama"), ("awq", "qwen3_moe")])
def test_a_device_map_with_dense_parts_on_the_cpu(tmp_path, kind, name):
    pair = make_pair(tmp_path, kind, name, num_hidden_layers=2)
    model, tokens = load_model(pair.packed, device_map=block_map(norm="cpu")), some_tokens("cuda")
    with torch.no_grad():
        assert_same(model(tokens).logits, load_model(pair.packed)(tokens).logits)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["awq", "act_order", "exl2"])
def test_a_device_map_across_gpus(tmp_path, kind):
    pair = make_pair(tmp_path, kind)
    model = load_model(pair.packed, device_map=block_map(layers_1=1, norm=1))
    assert {buffer.device.index for buffer in model.model.layers[1].buffers()} == {1}
    assert_is_twin(model, pair)
