"""Small random checkpoints in each format, written without kernels_py, and their dense twins."""

import inspect
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import packers
from support import BF16, FP16, relative_error

GROUP, VOCABULARY = 32, 96
# Releases of transformers differ in what they call it.
CACHE = (
    "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
)
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SHAPE | {"intermediate_size": 256, "num_key_value_heads": 2}
# With one block, a near tie in the router changes no other token's logits.
MOE = LLAMA | {"num_hidden_layers": 1, "num_experts_per_tok": 2, "intermediate_size": 128}
MODELS = {
    "llama": LLAMA,
    "qwen2": LLAMA | {"tie_word_embeddings": True},  # and biases
    "qwen3": LLAMA | {"head_dim": 32},
    "mistral": LLAMA | {"sliding_window": 6},
    "gemma2": LLAMA | {"head_dim": 32, "sliding_window": 6, "attn_logit_softcapping": None},
    "phi3": LLAMA,
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "gpt_neox": SHAPE | {"intermediate_size": 256},
    "falcon": SHAPE,
    "bloom": SHAPE,
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 128},
    "qwen2_moe": MOE
    | {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
}
SCALED_ACTIVATIONS = {"dense_4h_to_h": {"gpt_neox": "act", "falcon": "act", "bloom": "gelu_impl"}}


def awq(version):
    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": version}


def gptq(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False} | changes


def compressed(**changes):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | changes}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


KINDS = {
    "awq": awq("gemm"),
    "awq_gemv": awq("gemv"),
    "awq_gemv_fast": awq("gemv_fast"),
    "gptq": gptq(),
    "gptq_v2": gptq(checkpoint_format="gptq_v2"),
    "act_order": gptq(desc_act=True),
    "compressed": compressed(),
    "compressed_symmetric": compressed(symmetric=True),
    "compressed_act_order": compressed(actorder="group"),
    "exl2": {"quant_method": "exl2", "bits": 4.25, "head_bits": 6},
}
FOUR_BIT_FORMATS = [
    "awq",
    "awq_gemv",
    "awq_gemv_fast",
    "gptq",
    "gptq_v2",
    "compressed-tensors",
]  # of `convert`
SYMMETRIC_KINDS = {"awq_symmetric": awq("gemm") | {"zero_point": False}, "gptq_symmetric": gptq(sym=True)}


def random_layer(kind, k, n, group_size, dtype, order):
    """A layer's tensors, and its W [K, N] in float64."""
    if kind == "exl2":
        return random_exl2_layer(k, n, order)
    count = -(-k // group_size)
    codes, zeros = torch.randint(16, (k, n)), torch.randint(6, 10, (count, n))
    zeros[0, ::5], zeros[-1, 1::7] = 0, 15  # where the formats differ most
    if "symmetric" in kind:
        zeros.fill_(8)
    scales = ((torch.rand(count, n) + 0.5) / (5 * k**0.5)).to(dtype if "compressed" in kind else FP16)
    g_idx = (order if "act_order" in kind else torch.arange(k)) // group_size
    dense = (codes - zeros[g_idx]) * scales[g_idx].double()
    if kind == "awq_gemv_fast":
        offsets = -(scales.float() * zeros).half()
        dense = codes * scales[g_idx].double() + offsets[g_idx].double()
        return packers.gemv_fast(codes, scales, offsets)._asdict(), dense
    if kind.startswith("awq"):
        return (packers.gemv if kind == "awq_gemv" else packers.gemm)(codes, scales, zeros)._asdict(), dense
    if "compressed" not in kind:
        stored_zeros = zeros + 1 if kind == "gptq_v2" else zeros
        return packers.gptq(codes, scales, stored_zeros)._asdict() | {"g_idx": g_idx.int()}, dense
    tensors = {
        "weight_packed": packers.words(codes.T),
        "weight_scale": scales.T,
        "weight_shape": torch.tensor([n, k]),
    }
    if kind != "compressed_symmetric":
        tensors["weight_zero_point"] = packers.words(zeros).T
    if "act_order" in kind:
        tensors["weight_g_idx"] = g_idx.int()
    return tensors, dense


def random_exl2_layer(k, n, order):
    groups = [(5, 32)] + [(4, 32)] * (k // 32 - 1)
    middle = torch.tensor([2 ** (bits - 1) for bits, _ in groups]).repeat_interleave(32)[:, None]
    codes, scale_codes = (torch.rand(k, n) * 2 * middle).long(), torch.randint(10, 16, (len(groups), n))
    # Each group's weights deviate by about k^-0.5, as the other kinds' do, however wide its codes are.
    unit = ((torch.rand(len(groups)) + 1) / (160 * middle[::32, 0] * k**0.5)).half()
    packed = packers.exl2(codes, groups, scale_codes, unit, order)._asdict()
    del packed["q_perm"]
    stored = (codes - middle) * ((scale_codes + 1) ** 2 * unit.double()[:, None]).repeat_interleave(32, 0)
    return packed | {"q_scale_max": unit * 256, "q_invperm": order.argsort().int()}, stored[order.argsort()]


class Pair(NamedTuple):
    packed: Path
    dense: Path

    def twin(self, device="cpu", dtype=torch.float32):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self.dense, dtype=dtype, attn_implementation="eager", experts_implementation="eager").to(
            device
        )


def make_pair(
    folder, kind="awq", model="llama", *, dtype=FP16, group_size=None, shards=1, shares_order=True, **shape
):
    """`group_size(name)` gives a layer's, or None to leave it dense. `kind` may be an other_formats.Kind."""
    settings = (
        MODELS.get(model, LLAMA) | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None} | shape
    )
    config = transformers.AutoConfig.for_model(model, **settings)
    original = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    pair = Pair(folder / "packed", folder / "dense")
    for each in pair:
        original.save_pretrained(each)
    dense, orders = load_file(pair.dense / "model.safetensors"), {}
    for key, tensor in dense.items():
        if tensor.dim() == 1:
            dense[key] = (torch.randn(tensor.shape) / 4 + tensor * key.endswith("weight")).to(dtype)
        else:
            dense[key] = (torch.randn(tensor.shape) * tensor.shape[-1] ** -0.5).to(dtype)
    packed = dict(dense)
    for key, tensor in list(dense.items()):
        name = key.removesuffix(".weight")
        is_usual = re.search(r"\.\d+\.", name) and not name.endswith("gate")
        is_packed = is_usual or (name == "lm_head" and kind == "exl2")
        if tensor.dim() != 2 or not is_packed or (size := group_size(name) if group_size else GROUP) is None:
            continue
        k, n = tensor.shape if model == "gpt2" else tensor.T.shape
        # Calibration orders rows by their input, which siblings share.
        order = orders.setdefault((name.rpartition(".")[0], k) if shares_order else name, torch.randperm(k))
        if isinstance(kind, str):
            tensors, weights = random_layer(kind, k, n, k if size == -1 else size, dtype, order)
        else:
            tensors, weights = kind.random_layer(name, k, n, order)
        parent, _, child = name.rpartition(".")
        if str(kind).startswith("awq") and (act := SCALED_ACTIVATIONS.get(child, {}).get(model)):
            packed[f"{parent}.{act}.scales"] = scales = (torch.rand(k) + 0.5).to(dtype)
            weights /= scales[:, None]
        del packed[key]
        packed |= {f"{name}.{part}": value for part, value in tensors.items()}
        dense[key] = (weights if model == "gpt2" else weights.T).float()
    write_tensors(pair.dense, dense)
    write_tensors(pair.packed, packed, shards)
    edit_config(
        pair.packed,
        quantization_config=(KINDS | SYMMETRIC_KINDS)[kind] if isinstance(kind, str) else kind.config,
    )
    return pair


def read_tensors(folder):
    return {
        key: t.clone() for file in Path(folder).glob("*.safetensors") for key, t in load_file(file).items()
    }


def write_tensors(folder, tensors, shards=1):
    """Shards take the keys in turn, so that every layer lies in several."""
    for file in folder.glob("model*"):
        file.unlink()
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = {key: names[i % shards] if shards > 1 else "model.safetensors" for i, key in enumerate(tensors)}
    for name in set(files.values()):
        own = {key: tensors[key].contiguous().clone() for key in tensors if files[key] == name}
        save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    """None removes a key."""
    config = {
        key: value
        for key, value in (read_config(folder) | changes).items()
        if key not in changes or value is not None
    }
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_tensors(got, expected):
    assert sorted(got) == sorted(expected)
    for key, tensor in expected.items():
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (got[key], tensor))), key


def some_tokens(device="cpu", batch=2, length=12):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(
        device
    )


# Of logits against the float32 twin's: 16 unit roundoffs. One wrong zero point in a layer gives 0.03.
LOGIT_ERRORS = {FP16: 2.0**-7, BF16: 2.0**-4}


@torch.no_grad()
def assert_is_twin(model, pair):
    """Over a prompt, and then over a step from the cache."""
    tokens = some_tokens(model.device)
    expected = pair.twin(model.device)(tokens).logits
    prompt = model(tokens[:, :-1], use_cache=True)
    step = model(tokens[:, -1:], **{CACHE: prompt[CACHE]})
    assert prompt.logits.dtype == model.dtype
    assert relative_error(prompt.logits, expected[:, :-1]) < LOGIT_ERRORS[model.dtype]
    assert relative_error(step.logits, expected[:, -1:]) < LOGIT_ERRORS[model.dtype]


def token_errors(logits, expected):
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


def ops_called(recorder):
    return [op.name().removeprefix("awq_kernels::") for op, _ in recorder.calls]


def assert_saves_what_it_read(model, pair):
    saved = pair.packed.parent / "saved"
    model.save_pretrained(saved, max_shard_size="200KB")
    assert_same_tensors(read_tensors(saved), read_tensors(pair.packed))
    assert read_config(saved)["quantization_config"] == read_config(pair.packed)["quantization_config"]


def logits_of(model):
    with torch.no_grad():
        return model(some_tokens(model.device)).logits
