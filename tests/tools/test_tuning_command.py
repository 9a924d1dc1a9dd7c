import json

import pytest

from checkpoints import compressed, gptq
from fake_gpu import GPU, TARGET
from kernels_py._cli import build_parser
from kernels_py._tools import info, tune
from kernels_py._tools.tune.dense import DenseShape
from support import BF16, FP16, ROOT

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "num_hidden_layers": 2,
    "vocab_size": 1001,
}
ATTENTION = ["256x384", "256x96", "384x256"]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMV"}


@pytest.fixture
def folder(tmp_path):
    def write(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return str(tmp_path)

    return write


def work_of(*options):
    arguments = build_parser().parse_args(["tune", *options])
    wanted = tune.settle(arguments)
    return list(tune.jobs_for(wanted, arguments)), list(wanted.dense)


def shapes_of(jobs):
    return [str(job.shape) for job in jobs]


def test_a_models_layers_are_tuned_joined_in_their_order_then_apart_and_its_head_as_dense(folder):
    jobs, dense = work_of("--model", folder(LLAMA))
    assert shapes_of(jobs) == ["256x576", "384x256", "256x1792", "896x256", "256x384", "256x96", "256x896"]
    assert {(job.layout, job.group_size, job.dtype) for job in jobs} == {("gemm", 128, FP16)}
    assert dense == [DenseShape(256, 1001)]
    assert work_of("--model", folder(LLAMA) + "/config.json") == (jobs, dense)


@pytest.mark.parametrize(
    ("quantization", "layout", "group_sizes"),
    [
        (AWQ, "gemv", {64}),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "gemm", {32}),
        ({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 32, "backend": "llm-awq"}, "gemv", {32}),
        (compressed(), "gptq", {32}),
        (compressed(actorder="group"), "gptq_act_order", {32}),
        (gptq(dynamic={"+:.*self_attn": {"group_size": 64}}), "gptq", {64}),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "gptq", {256, 384, 896}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, "gptq_act_order", {32}),
        ({"quant_method": "exl2", "bits": 4.25, "version": "0.2.3"}, "exl2", {128}),
    ],
)
def test_a_checkpoint_gives_its_layout_group_size_and_dtype(folder, quantization, layout, group_sizes):
    jobs, _ = work_of("--model", folder(LLAMA, quantization_config=quantization, torch_dtype="bfloat16"))
    assert {(job.layout, job.dtype, job.scale_dtype) for job in jobs} == {(layout, BF16, FP16)}
    assert {job.group_size for job in jobs} == group_sizes


def test_options_come_before_the_model(folder):
    model = folder(LLAMA, quantization_config=AWQ)
    options = "--shapes 64x8 --dense --layouts gptq exl2 --exl2-bits 3 8 --group-size 32 --dtype bfloat16"
    jobs, dense = work_of("--model", model, *options.split())
    assert list(map(str, jobs)) == ["gptq 64x8", "exl2 3-bit 64x8", "exl2 8-bit 64x8"]
    assert ({(job.group_size, job.dtype) for job in jobs}, dense) == ({(32, BF16)}, [])


@pytest.mark.parametrize("file", ["", "config.json"], ids=["folder", "file"])
def test_a_quantization_config_in_a_file_of_its_own_is_read(folder, tmp_path, file):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    jobs, _ = work_of("--model", f"{folder(LLAMA)}/{file}")
    assert {(job.layout, job.group_size) for job in jobs} == {("gptq", 32)}


def test_a_model_of_another_number_type_is_tuned_in_its_layout(folder):
    jobs, _ = work_of("--model", folder(LLAMA, quantization_config=gptq(bits=8)))
    assert {(job.layout, job.bits) for job in jobs} == {("int8", 8)}


def test_a_model_of_another_method_is_tuned_in_the_layouts_given(folder):
    model = folder(LLAMA, quantization_config={"quant_method": "hqq"})
    assert work_of("--model", model, "--layouts", "gemm") == work_of("--model", folder(LLAMA))


@pytest.mark.parametrize(
    "quantization",
    [
        AWQ | {"modules_to_not_convert": ["self_attn", "gate"]},
        gptq(dynamic={"-:.*self_attn": {}}),
        compressed() | {"ignore": ["lm_head", "re:.*self_attn", "LlamaRotaryEmbedding"]},
    ],
    ids=["awq", "gptq", "compressed"],
)
def test_layers_that_a_checkpoint_left_unquantized_are_dense(folder, quantization):
    jobs, dense = work_of("--model", folder(LLAMA, quantization_config=quantization))
    assert shapes_of(jobs) == ["256x1792", "896x256", "256x896"]
    assert [f"{k}x{n}" for k, n, _ in dense] == [*ATTENTION, "256x1001"]


def test_experts_are_tuned_apart_and_grouped(folder):
    jobs, _ = work_of(
        "--model", folder(LLAMA, model_type="mixtral", num_local_experts=6, num_experts_per_tok=2)
    )
    assert shapes_of(jobs)[-4:] == ["256x896", "896x256", "256x1792 (top 2 of 6)", "896x256 (top 2 of 6)"]


def test_gpt2s_transposed_layers_are_found(folder):
    jobs, _ = work_of("--model", folder({"model_type": "gpt2", "n_embd": 128, "n_head": 2, "n_layer": 1}))
    assert shapes_of(jobs) == ["128x384", "128x128", "128x512", "512x128"]


def test_a_models_layer_that_cannot_be_packed_is_left_out_aloud(folder, capsys):
    jobs, _ = work_of("--model", folder(LLAMA), "--group-size", "256")
    assert {job.shape.k for job in jobs} == {256}
    assert "Leaving out gemm 896x256: K is not a multiple of the group size, 256." in capsys.readouterr().err


@pytest.mark.model
def test_a_real_models_shapes(smollm2):
    jobs, dense = work_of("--model", smollm2, "--group-size", "64")
    assert shapes_of(jobs) == ["576x960", "576x576", "576x3072", "1536x576", "576x192", "576x1536"]
    assert dense == [DenseShape(576, 49152)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to tune: give --model, --shapes or --dense"),
        ("--shapes 128x8", "tuning needs a CUDA GPU"),
        ("--dense 100x7", "tuning needs a CUDA GPU"),
        ("--shapes 100x8", "cannot tune gemm 100x8: K is not a multiple of the group size, 128"),
        ("--shapes 128x8 --layouts exl2 --group-size 16", "the group size is not a multiple of 32"),
        ("--shapes 128x8 --group-size 0", "--group-size: expected a positive number or -1"),
        ("--shapes 128x8 --scale-dtype bfloat16", "--scale-dtype: expected float16 when --dtype is float16"),
        ("--model ./absent", "--model: ./absent does not exist"),
    ],
)
def test_bad_options_get_one_line_and_write_nothing(cli, table_path, options, message):
    status, _, err = cli("tune", "--device", "cpu", *options.split())
    assert (status, err.count("\n")) == (1, 1)
    assert message in err
    assert not table_path.parent.exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 5}}, "5-bit weights are not"),
        (LLAMA | {"quantization_config": gptq(checkpoint_format="marlin")}, "'marlin' is not supported"),
        (LLAMA | {"quantization_config": gptq(group_size=0)}, "expected -1 or a positive group_size"),
        (LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "give --layouts"),
        (LLAMA | {"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "vit"}, "vit is not a causal language model; give --shapes"),
        ({}, "model_type"),
    ],
)
def test_a_model_that_cannot_be_tuned_says_why(cli, folder, config, message):
    status, _, err = cli("tune", "--model", folder(config))
    assert status == 1
    assert message in err


def test_info_says_what_the_table_holds(gpu, table_path):
    assert info._tuning_table(GPU) == f"none; `awq-kernels tune` writes {table_path}"
    table_path.parent.mkdir()
    text = (ROOT / "tests/data/tuning-format-1.csv").read_text()
    table_path.write_text(text.replace("Example GPU,cuda13.0-1234567890e12345", ",".join(TARGET)))
    assert info._tuning_table(GPU) == f"{table_path}: 2 rows for this GPU and build, 1 ignored"
    table_path.write_text(text + "1,x\n")
    assert info._tuning_table(GPU).startswith(f"will raise: the tuning table {table_path}, line 5: ")
