"""Runs AutoAWQ 0.2.6 on small random checkpoints, and saves what test_autoawq_fused.py judges.

It has a process of its own, because it needs an old transformers. The arguments are a device and a folder.
"""

import collections
import copy
import functools
import gc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import awq_ext
import awq_ft_ext
import packers

GROUP_SIZE, BATCH, PROMPT, NEW_TOKENS = 64, 2, 9, 24
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 384,
    "intermediate_size": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_theta": 500.0,  # not the default, so that it has to arrive
    "eos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SHAPE, num_hidden_layers=2),
    # With one layer, a near tie in the router changes no other token's logits.
    "mixtral": transformers.MixtralConfig(**SHAPE, num_hidden_layers=1, num_local_experts=8),
}
# Queries and keys of this size give scores of deviation 3, which put most weight on a few tokens.
QUERY_KEY_GAIN = 3**0.5

calls = collections.Counter()


def count_calls(module):
    def counting(name, function):
        def counted(*arguments):
            calls[name, arguments[0].device.type] += 1
            return function(*arguments)

        return counted

    for name in module.__all__:
        setattr(module, name, counting(name, getattr(module, name)))


def import_autoawq():
    # It imports this for calibration alone, and the real one brings a dozen more packages.
    sys.modules["datasets"] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("datasets", None)
    )
    sys.modules["datasets"].load_dataset = None
    import awq

    if not torch.cuda.is_available():  # or it would insist on Intel's kernels, and not fuse
        awq.models.base.get_best_device = lambda: "cuda:0"
    gc.freeze()  # it collects after every layer that it loads
    return awq


def make_checkpoint(config, folder):
    """Returns transformers' own model with the same weights, dense and in float64."""
    dense = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").double().eval()
    for name, weight in dense.named_parameters():
        deviation = 1 if "embed" in name else weight.shape[-1] ** -0.5
        weight.copy_((weight.uniform_(0.5, 1.5) if "norm" in name else weight.normal_(0, deviation)).half())
    state = {name: weight.half() for name, weight in dense.named_parameters()}
    for name, layer in dense.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear) and not name.endswith(".gate"):
            k, n = layer.in_features, layer.out_features
            codes, zeros = torch.randint(16, (k, n)), torch.randint(6, 10, (k // GROUP_SIZE, n))
            gain = QUERY_KEY_GAIN if name.endswith(("q_proj", "k_proj")) else 1
            scales = ((torch.rand(zeros.shape) + 0.5) * gain / (5 * k**0.5)).half()  # codes deviate by 5
            groups = torch.arange(k) // GROUP_SIZE
            layer.weight.copy_(((codes - zeros[groups]) * scales[groups].double()).T)
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": t for key, t in packers.gemm(codes, scales, zeros)._asdict().items()}
    config = copy.deepcopy(config)
    config.quantization_config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP_SIZE,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": ["moe.gate"],
    }
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    return dense


def generate(model, prompt):
    """The whole sequences, and the logits of each new token."""
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences.cpu(), torch.stack(output.logits, 1).cpu()


def logits_along(model, sequences, device="cpu"):
    """What `generate` should have seen, from one pass over everything."""
    return model(sequences[:, :-1].to(device)).logits[:, PROMPT - 1 :].cpu()


def in_float16(dense):
    """`half()` would round the rotary frequencies too, which loading in float16 does not."""
    model = copy.deepcopy(dense)
    for weight in model.parameters():
        weight.data = weight.half()
    return model


def run_model(load, dense, device):
    prompt = torch.randint(1, SHAPE["vocab_size"], (BATCH, PROMPT)).to(device)
    fused = load(fuse_layers=True)
    calls.clear()
    sequences, logits = generate(fused, prompt)
    result = {"calls": dict(calls), "fused": logits, "dense": logits_along(dense, sequences)}
    result["unfused"] = logits_along(load(fuse_layers=False), sequences, device)
    result["dense fp16"] = logits_along(in_float16(dense), sequences)
    if dense.config.model_type == "mixtral":
        router = dense(sequences[:, :-1], output_router_logits=True).router_logits[0]
        result["router"] = router.unflatten(0, (BATCH, -1))[:, PROMPT - 1 :]
        blocks = fused.model.model.blocks[0].moe, dense.model.layers[0].block_sparse_moe
        result["blocks"] = {tokens: run_blocks(*blocks, tokens, device) for tokens in (1, 16, 300)}
    else:
        result["faults"] = {
            fault: run_fault(load, dense, prompt, fault) for fault in ("is_neox", "rope_theta")
        }
    return result


def run_blocks(fused, dense, tokens, device):
    x = torch.randn(1, tokens, SHAPE["hidden_size"]).half()
    calls.clear()
    output, (expected, router) = fused(x.to(device)).cpu(), dense(x.double())
    return {"calls": dict(calls), "fused": output, "dense": expected, "router": router[None]}


def run_fault(load, dense, prompt, fault):
    """Tells single_query_attention of another rotary style or base than the prompt had."""
    model = load(fuse_layers=True)
    for block in model.model.model.blocks:
        setattr(block.attn, fault, {"is_neox": False, "rope_theta": 1.1 * SHAPE["rope_theta"]}[fault])
    sequences, logits = generate(model, prompt)
    return {"fused": logits, "dense": logits_along(dense, sequences)}


@torch.no_grad()
def main(device, folder):
    awq = import_autoawq()
    count_calls(awq_ext)
    count_calls(awq_ft_ext)
    results = {"versions": (awq.__version__, transformers.__version__)}
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        dense = make_checkpoint(config, folder / name)
        load = functools.partial(
            awq.AutoAWQForCausalLM.from_quantized,
            str(folder / name),
            max_seq_len=64,
            batch_size=BATCH,
            trust_remote_code=False,
            device_map={"": device},
        )
        results[name] = run_model(load, dense, device)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
