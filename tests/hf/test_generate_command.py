import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from checkpoints import CACHE, MODELS, VOCABULARY, make_pair
from kernels_py import FP8Cache, load_model
from kernels_py._ops import matmul as _ops


@pytest.mark.model
def test_a_dense_model_is_rounded_and_streams_text_through_the_op(cli, device, smollm2, monkeypatch, counts):
    calls, op = [], _ops.awq_gemm
    monkeypatch.setattr(_ops, "awq_gemm", lambda x, *packed: (calls.append(x.device.type), op(x, *packed))[1])
    prompt = "What is the capital of France?"
    status, out, err = cli(
        "generate", "--model", smollm2, "--device", device, "--prompt", prompt, "--max-new-tokens", 8
    )
    assert status == 0
    assert "Packed 210 layers to 4 bits, group size 64." in err
    assert counts["steps"] >= int(re.search(r"(\d+) tokens in", err)[1]) - 1
    assert len(calls) > 4 * 30
    assert set(calls) == {device.type}
    assert "France" in out


@pytest.mark.parametrize("options", [[], ["--fp8-cache"]], ids=str)
@pytest.mark.parametrize(("kind", "name"), [("compressed", "qwen3"), ("act_order", "mistral")])
def test_a_quantized_model_gives_its_own_text_and_the_figures(tmp_path, cli, device, kind, name, options):
    folder = add_tokenizer(make_pair(tmp_path, kind, name).packed)
    status, out, err = cli(
        "generate",
        "--model",
        folder,
        "--device",
        device,
        "--prompt",
        "w5 w6 w7",
        "--max-new-tokens",
        9,
        *options,
    )
    assert status == 0
    model = load_model(folder, device=device)
    cache = {CACHE: FP8Cache(model.config)} if options else {}
    expected = model.generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=9, **cache)[0, 3:]
    assert out.split() == [f"w{token}" for token in expected.tolist()]
    memory = "GPU memory" if device.type == "cuda" else "memory"
    assert re.search(rf"\n9 tokens in [\d.]+ s; [\d.]+ tokens/s; peak {memory} [\d.]+ GB\n$", err)


def add_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def test_it_names_what_is_wrong(cli, tmp_path):
    def refusal(folder, *arguments):
        status, _, err = cli("generate", "--model", folder, "--device", "cpu", *arguments)
        assert status == 1
        return err

    config = transformers.GPT2Config(n_embd=24, n_layer=1, n_head=2, vocab_size=VOCABULARY, n_positions=128)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder := tmp_path / "narrow")
    assert "has no tokenizer" in refusal(folder)
    add_tokenizer(folder)
    assert "K = 24 is not a multiple of the group size, 64" in refusal(folder, "--group-size", 64)
    assert "the model holds 128" in refusal(folder, "--max-new-tokens", 900)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors is truncated or damaged" in refusal(folder)
    assert "is for rounding a dense model" in refusal(
        add_tokenizer(make_pair(tmp_path).packed), "--group-size", 64
    )


def test_the_length_limit_of_a_model_with_a_text_config_is_checked(cli, tmp_path):
    text = MODELS["llama"] | {"model_type": "llama", "max_position_embeddings": 16}
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    command = "generate", "--model", add_tokenizer(tmp_path), "--device", "cpu", "--prompt", "w5 w6"
    status, _, err = cli(*command, "--max-new-tokens", 15)
    assert status == 1
    assert "come to 17 tokens; the model holds 16" in err
    assert cli(*command, "--max-new-tokens", 14)[0] == 0
