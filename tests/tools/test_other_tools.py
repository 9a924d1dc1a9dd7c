"""The real `transformers serve` and `lm_eval`, under `awq-kernels run`."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
import torch

from checkpoints import make_pair
from kernels_py import load_model
from tokenizing import CHAT_TEMPLATE, add_tokenizer, tokens_of

RUN = [sys.executable, "-m", "kernels_py", "run", sys.executable]
# Its command, less the 20 seconds that it takes to index its own tasks.
LM_EVAL = """
import functools, runpy
from lm_eval.tasks import TaskManager

TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("lm_eval", run_name="__main__")
"""
NEW_TOKENS, END = 6, 95


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    pair = make_pair(tmp_path_factory.mktemp("model"), eos_token_id=END)
    return add_tokenizer(pair.packed, chat_template=CHAT_TEMPLATE, eos_token=f"w{END}")


@pytest.fixture
def offline(tmp_path):
    settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HOME": str(tmp_path / "home")}
    return {"cwd": tmp_path, "env": os.environ | settings}


def greedy(model, tokens):
    ids = torch.tensor([tokens], device=model.device)
    reply = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(tokens) :]
    return reply[reply != END].tolist()


@pytest.fixture
def serve(folder, device, offline, tmp_path):
    """Starts the server, and returns a function that streams its reply to a turn."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    session, log, servers = requests.Session(), tmp_path / "server.log", []
    session.trust_env = False  # no proxy

    def ask(turn):
        body = {"model": str(folder), "messages": [{"role": "user", "content": turn}]}
        body |= {"stream": True, "temperature": 0, "max_tokens": NEW_TOKENS}
        response = session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120)
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        assert events, response.text + log.read_text()
        assert all("choices" in event for event in events), response.text + log.read_text()
        return [choice["delta"].get("content") for event in events for choice in event["choices"]]

    def start(*options):
        command = [*RUN, "-m", "transformers.cli.transformers", "serve", folder, *options]
        command += ["--device", device.type, "--host", "127.0.0.1", "--port", str(port)]
        with log.open("w") as output:
            servers.append(
                subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **offline)
            )
        deadline = time.monotonic() + 240
        while "Uvicorn running" not in log.read_text():
            assert servers[0].poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return ask

    yield start
    for server in servers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the model may be in a child process
        server.wait()


@needs("fastapi", "openai", "uvicorn")
@pytest.mark.parametrize(
    "options",
    [[], ["--continuous-batching", "--cb-num-blocks", "16", "--cb-max-batch-tokens", "32"]],
    ids=["plain", "continuous batching"],
)
def test_transformers_serve_streams_the_greedy_reply(serve, folder, device, options):
    ask, model = serve(*options), load_model(folder, device=device)
    for turn in "w10 w11 w12", "w20":
        pieces = list(filter(None, ask(turn)))
        assert len(pieces) > 1
        assert tokens_of("".join(pieces)) == greedy(model, [2, *tokens_of(turn), 3])


@needs("lm_eval")
def test_lm_eval_gets_the_models_likelihoods_and_text(folder, device, offline, tmp_path):
    rows = [{"text": "w10 w11 w12", "choices": ["w20 w21", "w30"]}, {"text": "w40", "choices": ["w5", "w6"]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "text"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["never"], "max_gen_toks": NEW_TOKENS, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    command = [*RUN, "-c", LM_EVAL, "--model", "hf", "--model_args", f"pretrained={folder}"]
    command += ["--tasks", "choose.yaml,write.yaml", "--device", device.type]
    command += ["--log_samples", "--output_path", "results"]
    result = subprocess.run(command, capture_output=True, text=True, **offline)
    assert result.returncode == 0, result.stderr

    def answers(task):
        (path,) = tmp_path.glob(f"results/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]

    model = load_model(folder, device=device)
    for row, likelihoods, (text,) in zip(rows, answers("choose"), answers("write"), strict=True):
        context = tokens_of(row["text"])
        assert tokens_of(text) == greedy(model, context)
        for choice, (likelihood, _) in zip(row["choices"], likelihoods, strict=True):
            ids = torch.tensor([context + tokens_of(choice)], device=device)
            each = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
            assert float(likelihood) == pytest.approx(each[len(context) - 1 :].sum().item(), abs=0.02)
