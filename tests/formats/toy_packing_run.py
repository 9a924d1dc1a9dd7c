"""Adds toy_packing.py and its row, and uses it everywhere. The table is read once, so this is a process."""

import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
import transformers

import kernels_py._formats
from kernels_py._build import manifest

HERE = Path(__file__).parent


def command(*arguments):
    from kernels_py._cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "--device", "cpu"]) == 0
    return out.getvalue()


def use_in_checkpoints(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder / "dense")
    for source, target in ("dense", "awq_toy"), ("dense", "awq"), ("awq_toy", "gptq_v2"):
        command("convert", folder / source, folder / target, "--format", target)
    toy, *others = (
        kernels_py.load_model(folder / name, device="cpu") for name in ("awq_toy", "awq", "gptq_v2")
    )
    assert toy.state_dict()["model.layers.0.mlp.up_proj.qweight"].shape == (16, 256)
    tokens = torch.arange(5)[None]
    for other in others:
        torch.testing.assert_close(toy(tokens).logits, other(tokens).logits, rtol=0, atol=2**-9)


def use_in_tools():
    from kernels_py._cli import build_parser
    from kernels_py._tools import tune
    from kernels_py._tools.bench import contenders
    from kernels_py._tools.harness import timing

    assert "toy_packing" in command("info", "--layouts", "toy")
    assert "ok    toy, toy_packing (CPU)" in command("check")

    cpu, x = torch.device("cpu"), torch.eye(128).half()
    (contender,) = contenders.ours("toy", torch.float16).values()
    tensors, bind, dense, _ = contender.prepare(contenders.Layer(128, 32, 64, [1], cpu))
    assert torch.equal(bind(*tensors)(x), dense.half())

    timing.copies_past_l2 = lambda _: 1
    arguments = build_parser().parse_args(["tune", "--layouts", "toy", "--shapes", "128x32"])
    (job,) = tune.jobs_for(tune.settle(arguments), arguments)
    (trial,) = tune.workloads.prepare(job, cpu).trials(3)
    assert torch.equal(trial.matmuls[0](trial.x), trial.expected)


if __name__ == "__main__":
    kernels_py._formats.__path__.append(str(HERE))
    manifest.LAYOUTS["toy"] = manifest.Layout("toy_packing", "_awq_ext")

    values = kernels_py.quantize(torch.randn(128, 32), 64)
    assert all(
        map(torch.equal, kernels_py.unpack(*kernels_py.pack(*values, layout="toy"), layout="toy"), values)
    )
    use_in_checkpoints(Path(sys.argv[1]))
    use_in_tools()
    # This fails if it selects no test.
    sys.exit(pytest.main([str(HERE / "test_records.py"), "-k", "toy and not cuda", "-p", "no:cacheprovider"]))
