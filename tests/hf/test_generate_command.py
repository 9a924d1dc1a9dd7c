import io
import os
import re
import sys

import pytest
import torch
import transformers

from checkpoints import CACHE, MODELS, VOCABULARY, make_pair
from kernels_py import FP8Cache, load_model
from kernels_py._ops import matmul as _ops
from tokenizing import CHAT_TEMPLATE, add_tokenizer, tokens_of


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


def test_a_dense_model_runs_as_stored_on_request(cli, tmp_path, device):
    pair = make_pair(tmp_path)
    command = "generate", "--model", pair.dense, "--device", device, "--prompt", "w5 w6 w7", "--as-stored"
    assert "has no tokenizer that loads" in cli(*command)[2]
    add_tokenizer(pair.dense)
    status, out, err = cli(*command, "--max-new-tokens", 9)
    expected = pair.twin(device).generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=9)[0, 3:]
    assert (status, "Packed" in err) == (0, False)
    assert out.split() == [f"w{token}" for token in expected.tolist()]
    assert "--as-stored leaves it dense" in cli(*command, "--group-size", 32)[2]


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


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    torch.manual_seed(0)
    pair = make_pair(tmp_path_factory.mktemp("chatty"), max_position_embeddings=40)
    return add_tokenizer(pair.packed, chat_template=CHAT_TEMPLATE)


@pytest.fixture
def chat(cli, chatty, monkeypatch):
    def run(typed, *options, device="cpu"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed) if isinstance(typed, str) else typed)
        return cli("generate", "--model", chatty, "--device", device, "--chat", *options)

    return run


def reply_to(model, tokens, count):
    ids = torch.tensor([tokens], device=model.device)
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()


def test_it_samples_within_the_limits_and_repeats_by_its_seed(cli, chatty, device):
    def sample(*options):
        command = "generate", "--model", chatty, "--device", device, "--prompt", "w9", "--max-new-tokens", 20
        status, out, _ = cli(*command, *options)
        assert status == 0
        return tokens_of(out)

    def ranks_of(tokens):
        ids = torch.tensor([[2, 9, 3, *tokens]], device=device)
        logits = model(ids).logits[0, 2:-1]
        return (logits > logits.gather(1, ids[0, 3:, None]) + 0.02).sum(1)

    model = load_model(chatty, device=device)
    hot = sample("--temperature", 50, "--seed", 1)
    assert hot == sample("--temperature", 50, "--seed", 1) != sample("--temperature", 50, "--seed", 2)
    assert ranks_of(hot).max() >= 50  # transformers' own default would be a top-k of 50
    assert ranks_of(sample("--temperature", 50, "--top-k", 3, "--seed", 1)).max() in (1, 2)
    assert ranks_of(sample("--top-k", 10**6, "--seed", 1)).max() > 2
    assert ranks_of(sample("--top-p", 1e-6)).max() == 0
    assert sample("--temperature", 0, "--top-k", 9) == reply_to(model, [2, 9, 3], 20)


@pytest.mark.parametrize(
    "option",
    [
        *(f"--temperature={value}" for value in (-1, "nan", "inf", "hot")),
        *(f"--top-p={value}" for value in (0, 1.5, "nan")),
        *(f"--top-k={value}" for value in (0, 2.5)),
        *(f"--seed={value}" for value in (-1, 2**64)),
    ],
)
def test_a_bad_sampling_value_is_refused_before_the_model_is_looked_for(cli, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        cli("generate", "--model", "./absent", option)
    assert f"argument {option.partition('=')[0]}: " in capsys.readouterr().err


def test_each_reply_of_a_chat_follows_from_all_the_turns_before(chat, chatty, device):
    options = "--system", "w8", "--prompt", "w10", "--max-new-tokens", 4
    status, out, err = chat("w11 w12\n \nw13", *options, device=device)
    assert (status, err.count("Cut off by --max-new-tokens")) == (0, 3)
    model, history = load_model(chatty, device=device), [1, 8]
    for turn, line in zip([[10], [11, 12], [13]], out.splitlines(), strict=True):
        history += [2, *turn, 3]
        assert tokens_of(line) == reply_to(model, history, 4)
        history += tokens_of(line)


def test_a_chat_fills_the_model_and_then_says_that_it_is_full(chat):
    status, out, err = chat("w11\nw12\n")
    assert (status, len(out.split())) == (1, 37)
    assert "Cut off by the length that the model holds" in err
    assert err.endswith("comes to 43 tokens and leaves no room for a reply; the model holds 40\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_chat_at_a_terminal_ends_at_ctrl_d(chat):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as typed:
        keys.write(b"w11\n\x04")
        status, out, err = chat(typed, "--max-new-tokens", 2)
    assert (status, len(out.split())) == (0, 2)
    assert "Ctrl-D" in err


def test_a_chat_ends_at_ctrl_c(chat):
    class Interrupted(io.StringIO):
        def readline(self):
            if line := super().readline():
                return line
            raise KeyboardInterrupt

    status, out, _ = chat(Interrupted("w11\n"), "--max-new-tokens", 2)
    assert (status, len(out.split())) == (130, 2)


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, ["--chat"], "--chat needs a chat template"),
        (None, ["--system", "w5"], "--system needs a chat template"),
        ("{{ raise_exception('no system role') }}", ["--chat", "--system", "w5"], "failed: no system role"),
        (CHAT_TEMPLATE, ["--chat", "--system", "w5 " * 40], "leaves no room for a reply"),
        (CHAT_TEMPLATE, ["--prompt", "caf\udce9"], "holds bytes that are not text"),
    ],
)
def test_a_chat_that_cannot_be_held_is_refused_before_loading(cli, tmp_path, template, options, message):
    folder = add_tokenizer(make_pair(tmp_path, max_position_embeddings=40).packed, chat_template=template)
    status, _, err = cli("generate", "--model", folder, "--device", "cpu", *options)
    assert status == 1
    assert message in err
    assert "Running in" not in err
