import itertools
import re
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.attention import SDPBackend

import awq_ext
import awq_ft_ext
import kernels_py
from kernels_py._cli import build_parser
from kernels_py._runtime import plans
from kernels_py._runtime.tuning import table
from kernels_py._tools.bench import (
    SUITES,
    attention,
    contenders,
    describe_plans,
    elementwise,
    experts,
    measure,
    peers,
    step,
    summary,
    tables,
)
from kernels_py._tools.harness import moe, samples, timing
from kernels_py._tools.tune import saving
from support import BF16, FP16, can_run, relative_error

CPU = torch.device("cpu")


def test_tables_line_up_and_keep_gaps(capsys):
    tables.print_table("sum", [("M=1", 1), ("a wide one", 0)], {"a": [1.5, 3.0], "b": [4.0, None]})
    assert capsys.readouterr().out.splitlines() == [
        "",
        "| sum |     M=1 | a wide one |",
        "| --- | ------: | ---------: |",
        "| a   |     1.5 |          3 |",
        "| b   |     4.0 |          - |",
    ]


def test_ratios_keep_gaps_too():
    assert tables.ratios({"a": [2.0, 4.0], "b": [2.1, None]}, ["b"], "a") == {"b": [1.05, None]}


def test_the_best_peer_is_chosen_for_each_number_of_rows():
    ours = {"gemm fp16": [2.0, 2.0, 2.0], "gemm fp16 as Ampere": [4.0] * 3, "fp16 cuBLAS": [1.0] * 3}
    times = ours | {"marlin": [6.0, 5.0, None], "humming": [4.0, None, None]}
    assert summary.comparisons(times | summary.best_peer(times)) == {
        "best 4-bit peer / gemm fp16": [2, 2.5, None],
        "gemm fp16 / fp16 cuBLAS": [2, 2, 2],
        "marlin / gemm fp16 as Ampere": [1.5, 1.25, None],
    }
    assert summary.best_peer(ours) == {}


def test_the_floor_is_memory_or_arithmetic_at_the_best_rate_of_any_contender():
    times = {"gemm fp16": [5.0, 50.0, 90.0], "marlin": [None, 50.0, 80.0]}
    assert summary.floor(times, 3.0, 2_000_000, [1, 1000, 2000]) == {"floor at 100 TFLOP/s": [3, 40, 80]}


@pytest.mark.parametrize("layout", samples.SAMPLES)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_what_bench_times_is_the_matmul_that_it_checks(device, layout, dtype):
    weights = samples.Weights(1024, 72, 128, torch.empty(0, device=device).device)
    for contender in contenders.ours(layout, dtype).values():
        tensors, bind, dense, _ = contender.prepare(weights)
        for m in 7, 9:
            x = torch.randn(m, 1024, device=device).to(contender.dtype)
            assert relative_error(bind(*tensors)(x), x.float() @ dense) < 0.01


def test_the_exl2_mix_averages_four_bits():
    q_weight, q_perm, *_, q_groups = samples.Exl2(samples.Weights(1024, 8, 128, torch.device("cpu"))).tensors
    assert q_groups[::2].tolist() == [5, 5, 4, 4, 4, 4, 3, 3]
    assert len(q_weight) == 1024 * 4 // 32
    assert (q_perm != torch.arange(1024)).any()


@pytest.mark.gpu
def test_bench_times_every_contender(cli):
    layouts = list(filter(can_run, samples.SAMPLES))
    status, out, _ = cli(
        "bench", "--shapes", "4096x4096", "--rows", 1, "--peers", "--as-ampere", "--layouts", *layouts
    )
    assert status == 0
    times, _, ratios = (dict(rows_of(part)) for part in re.split(r"ratios of|ratio to|\| layer", out)[:3])
    rows = {f"{layout} fp16" for layout in layouts}
    assert {"read floor", "gemm bf16", "gemm fp16 as Ampere", "fp16 cuBLAS", *rows} <= set(times)
    assert all(0.5 < us < 1000 for (us,) in times.values())
    assert set(ratios) == rows - {"gemm fp16"}


@pytest.mark.gpu
def test_bench_leaves_a_gap_for_a_layout_that_cannot_hold_the_layer(cli):
    arguments = "--shapes 1024x1024 --rows 1 --peers --group-size 16 --layouts exl2 gemv --dtype bfloat16"
    status, out, err = cli("bench", *arguments.split())
    assert status == 0
    assert re.search(r"exl2 bf16 +\| +- \|\n\| gemv bf16 +\| +\d", out)
    assert "exl2 was not run on 1024x1024: the group size is not a multiple of 32" in err


def rows_of(out):
    """The name and the numbers of each row that has no gap."""
    rows = re.findall(r"^\| (.+?) +((?:\| +[\d.]+ )+)\|$", out, re.MULTILINE)
    return [(name, [float(cell) for cell in cells.split("|")[1:]]) for name, cells in rows]


@pytest.fixture
def small_problems(monkeypatch):
    monkeypatch.setattr(attention, "CELLS", [attention.Cell(4, 2, 3, 256)])
    monkeypatch.setattr(attention, "APPENDED", attention.Cell(4, 2, 1, 3))
    monkeypatch.setattr(experts, "BLOCKS", [experts.Block(8, 2, [(256, 256), (128, 256)])])
    monkeypatch.setattr(experts, "TOKENS", [1, 130])
    monkeypatch.setattr(elementwise, "MANY_TOKENS", 130)
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 3)
    shape = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
    monkeypatch.setattr(step, "SHAPE", shape | {"num_attention_heads": 4, "num_key_value_heads": 2})
    monkeypatch.setattr(step, "BATCHES", (1, 3))
    monkeypatch.setattr(step, "STEPS", 2)


@pytest.fixture
def run_on_cpu(small_problems, monkeypatch, capsys):
    """With clocks that make every call and then say 4 microseconds, or 2 for the read floor."""

    def device_us(calls, *_):
        for call in calls:
            call()
        return 4.0

    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(timing, "wall_us", lambda fill: 5.0 * fill().length)
    monkeypatch.setattr(measure, "read_floor_us", lambda *_: 2.0)
    monkeypatch.setattr(timing, "captured", lambda call: call)
    monkeypatch.setattr(attention, "RIVAL", SDPBackend.MATH)

    def run(suite, *options):
        SUITES[suite].prepare(build_parser().parse_args(["bench", *options]))(CPU)
        return capsys.readouterr()

    return run


@pytest.fixture
def run_matmul(run_on_cpu, monkeypatch):
    monkeypatch.setattr(measure, "dequantize_and_copy_gb_per_s", lambda _: (1.0, 1.0))
    monkeypatch.setattr(measure, "eager_host_us", lambda _: [1.0, 1.0])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU 9000")
    small = ["--shapes", "256x64", "128x128", "--rows", "16", "1", "--layouts", "gemm"]
    return lambda *options: run_on_cpu("matmul", *small, *map(str, options))


@pytest.fixture
def machete(monkeypatch):
    """A stand-in whose schedule "wrong" is that. Lists the schedule and the weights' address of each call."""
    calls = []

    def mm(x, words, _type, _out_type, scales, offsets, size, _channel_scales, _token_scales, schedule):
        calls.append((schedule, words.data_ptr()))
        codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).flatten(0, 1)
        dense = codes * scales.float().repeat_interleave(size, 0) + offsets.repeat_interleave(size, 0)
        return x.float() @ dense * (schedule != "wrong")

    def prepack(words, *_):
        assert words.stride(0) == 1
        return words.contiguous()

    ops = SimpleNamespace(
        machete_mm=mm,
        machete_prepack_B=prepack,
        machete_supported_schedules=lambda *_: ["slow", "wrong", "fast"],
    )
    monkeypatch.setenv(peers.MACHETE_VARIABLE, "machete.so")
    monkeypatch.setattr(torch.ops, "load_library", lambda _: None)
    monkeypatch.setitem(vars(torch.ops), "gptqmodel_machete", ops)
    return calls


@pytest.mark.parametrize("winner", [None, "fast"])
def test_only_the_fastest_right_schedule_is_timed(machete, small_problems, monkeypatch, capsys, winner):
    timed = []

    def device_us(calls, *_):
        for call in calls:
            call()
        schedule, _ = machete[-1]
        timed.append((schedule, len(calls)))
        return {winner: 2.0, "wrong": 1.0}.get(schedule, 3.0)

    monkeypatch.setattr(timing, "device_us", device_us)
    timer = measure.block_timer(peers.PEERS["machete"].contender, [contenders.Layer(256, 64, 128, [4], CPU)])
    assert timer(4) == 2
    assert timed == [(None, 3), ("slow", 3), ("fast", 3), (winner, 3)]
    assert len({address for _, address in machete}) == 3
    assert "schedule wrong left out at 4x256x64" in capsys.readouterr().err


def test_marlin_gets_scales_and_zero_points_in_its_own_order(monkeypatch):
    monkeypatch.setenv(peers.MARLIN_VARIABLE, "marlin.so")
    monkeypatch.setattr(torch.ops, "load_library", lambda _: None)
    ops = SimpleNamespace(awq_marlin_repack=lambda qweight, *_: qweight)
    monkeypatch.setitem(vars(torch.ops), "gptqmodel_marlin_fp16", ops)
    layer = contenders.Layer(256, 128, 128, [1], CPU)
    layer.zeros[1, 65::8] = torch.arange(8)
    _, scales, qzeros = peers.PEERS["marlin"].contender.prepare(layer).weights
    assert torch.equal(scales[1, 72:80], layer.scales[1, 65::8])
    assert qzeros.shape == (2, 16)
    assert qzeros[1, 9] == 0x75316420


def test_a_peer_from_a_library_is_installed_once_its_variable_is_set(run_matmul, monkeypatch, tmp_path):
    monkeypatch.delenv(peers.MARLIN_VARIABLE, raising=False)
    with pytest.raises(ValueError, match="marlin is not installed: AWQ_KERNELS_BENCH_MARLIN does not name"):
        run_matmul("--peers", "marlin")
    monkeypatch.setenv(peers.MARLIN_VARIABLE, str(tmp_path / "absent.so"))
    out, err = run_matmul("--peers", "marlin")
    assert re.search(r"marlin +\| +- \| +- \|\n\| best 4-bit peer +\| +- \| +- \|", out)
    assert re.search(r"marlin failed: .*absent\.so.*No such file", err)


@pytest.mark.parametrize("loop", [None, "mma"])
def test_only_its_own_row_runs_as_ampere_and_it_keeps_the_main_loop(run_matmul, monkeypatch, loop):
    overrides, gemm = [], awq_ext.gemm_forward_cuda

    def recording(*arguments):
        overrides.append(plans.current_override())
        return gemm(*arguments)

    monkeypatch.setattr(awq_ext, "gemm_forward_cuda", recording)
    with kernels_py.force_main_loop(loop):
        out, _ = run_matmul("--peers", "--as-ampere", *(["--main-loop", loop] if loop else []))
    assert dict(rows_of(out))["gemm fp16 as Ampere"] == [8, 8]
    # At each M, four rows make one checked call and three timed ones on each of two layers.
    assert overrides == ([plans.Override(loop)] * 24 + [plans.Override(loop, as_ampere=True)] * 8) * 2


def test_the_layers_run_in_a_models_order_and_each_call_has_its_own_weights(small_problems, monkeypatch):
    seen = []

    def prepare(layer):
        return contenders.Prepared([layer.dense], lambda w: lambda x: (seen.append(w), x.float() @ w)[1])

    monkeypatch.setattr(
        timing, "device_us", lambda calls, _: (seen.clear(), [call() for call in calls], 4.0)[2]
    )
    block = [contenders.Layer(128, n, 128, [2], CPU) for n in (8, 16)]
    assert measure.block_timer(contenders.Contender(prepare), block)(2) == 8
    assert [weights.shape[1] for weights in seen] == [8, 16] * 3
    assert len({weights.data_ptr() for weights in seen}) == 6


def test_the_header_says_whether_a_tuning_table_is_in_use(table_path, monkeypatch):
    here = table.Target("GPU 9000", "cuda13.0-abc")
    layer = table.Layer.of(plans.Problem(CPU, 1, 256, 64, 128))
    monkeypatch.setattr(table.Target, "of", lambda _: here)
    assert "no tuning table" in describe_plans(CPU, None)
    saving.save(table_path, table.Row(here._replace(gpu="another"), layer, 1, "a plan", {}))
    assert "no tuning table" in describe_plans(CPU, None)
    saving.save(table_path, table.Row(here, layer, 1, "a plan", {}))
    assert f"{table_path} is in use" in describe_plans(CPU, None)
    assert "no tuning table" in describe_plans(CPU, "mma")


def test_the_chart_has_its_labels_as_text_and_is_the_same_every_time(run_matmul, machete, tmp_path):
    paths = [tmp_path / name for name in ("first.svg", "second.svg", "third.PNG")]
    for path in paths:
        run_matmul("--peers", "machete", "--chart", path)
    first, second, third = (path.read_bytes() for path in paths)
    assert first == second
    assert third.startswith(b"\x89PNG")
    texts = [text.text for text in ElementTree.fromstring(first).iterfind(".//{*}text")]
    assert {"4-bit matmul on GPU 9000", "256x64, 128x128 in turn, group 128", "16"} < set(texts)
    assert texts[-4:] == ["autoawq-kernels", "machete", "fp16 cuBLAS", "floor at 0 TFLOP/s"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--chart time.gif", "ending in .svg or .png, got 'time.gif'"),
        ("--chart absent/time.svg", "cannot write absent/time.svg: No such file"),
        ("--chart folder.svg", "cannot write folder.svg: Is a directory"),
        ("--chart time.svg --suite attention", "--suite leaves out"),
        ("--chart time.svg --layouts gemv", "--layouts leaves out"),
        ("--as-ampere --layouts gemv", "--layouts leaves out"),
        ("--as-ampere --main-loop wgmma", "switches off the wgmma"),
        ("--chart time.svg", "needs a CUDA GPU"),
        ("--chart old.svg", "needs a CUDA GPU"),
    ],
)
def test_a_refusal_comes_before_any_timing_and_changes_no_file(cli, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.svg").mkdir()
    (tmp_path / "old.svg").write_text("kept")
    status, out, err = cli("bench", "--device", "cpu", *options.split())
    assert (status, out) == (1, "")
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} == {"folder.svg", "old.svg"}
    assert (tmp_path / "old.svg").read_text() == "kept"


def test_without_matplotlib_the_command_loads_and_refuses_a_chart(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; from kernels_py._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "bench", "--chart", tmp_path / "time.svg"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--chart needs matplotlib: pip install 'autoawq-kernels[chart]'" in result.stderr


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_attention_suites_tables(run_on_cpu, dtype):
    assert rows_of(run_on_cpu("attention", "--dtype", dtype).out) == [
        ("4/2, 3, 256", [2, 4, 4, 1, 2, 4]),
        ("4/2, 3, 256", [4, 1, 4, 1]),
        ("16-bit", [15, 150, 10]),
        ("FP8", [15, 150, 10]),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch lists its reasons
def test_the_attention_suite_leaves_gaps_where_cudnn_cannot_run(run_on_cpu, monkeypatch):
    monkeypatch.setattr(attention, "RIVAL", SDPBackend.CUDNN_ATTENTION)
    out, err = run_on_cpu("attention")
    assert re.search(r"256 +\| +2.0 \| +- \| +4.0 \| +- \| +2.00 \|", out)
    assert "cuDNN failed at 4/2, 3, 256" in err


def test_the_experts_suites_floor_reads_the_active_experts_bytes(run_on_cpu, monkeypatch):
    sizes = []
    monkeypatch.setattr(measure, "read_floor_us", lambda nbytes: (sizes.append(nbytes), 2.0)[1])
    rows = dict(rows_of(run_on_cpu("experts", "--peers").out))
    cells = ["T=1", "T=130", "T=130, skewed"]
    parts = ["256x256", "128x256", "experts"]
    assert list(rows) == [f"{part}, {cell}" for part in parts for cell in cells] + cells[:2]
    assert rows["256x256, T=130"] == [8, 0.3, 2, 4, 2, 9]
    assert rows["experts, T=1"] == [1, 8, 4]
    assert rows["experts, T=130, skewed"][0] > 2 * rows["experts, T=130"][0]
    actives = 2, 8, rows["256x256, T=130, skewed"][0]
    # Half a byte for each weight, and two and a half for each group's scale and zero point.
    assert sizes == [
        active * k * n * (0.5 + 2.5 / 128) for k, n in [(256, 256), (128, 256)] for active in actives
    ]


def test_no_call_of_a_rotation_reads_an_earlier_ones_expert():
    stack, ids = moe.Experts(8, samples.Weights(32, 64, 32, CPU)), torch.tensor([[5, 1], [1, 7]])
    turns = list(itertools.islice(moe.rotation(stack, ids), 7))
    addresses = [
        qweight[expert].data_ptr() for (qweight, *_), renamed in turns for expert in renamed.unique()
    ]
    assert len(addresses) == len(set(addresses)) == 7 * 3
    assert all(renamed[0, 1] == renamed[1, 0] for _, renamed in turns)


def test_the_elementwise_suite_counts_bytes_read_and_written(run_on_cpu):
    elements = [2 * 4096, 2 * 40 * 128, 3 * 14336]
    assert rows_of(run_on_cpu("elementwise").out) == [
        (name, [4, 4, 4, round(130 * 2 * count / 4e3), 100])
        for name, count in zip(elementwise.FUNCTIONS, elements, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_step_suite_counts_every_samples_tokens(run_on_cpu, monkeypatch, dtype):
    monkeypatch.setattr(timing, "wall_us", lambda decode: (decode(), 1000.0)[1])
    assert rows_of(run_on_cpu("step", "--dtype", dtype).out) == [
        ("gemm", [2000, 6000]),
        ("gptq", [2000, 6000]),
    ]


@pytest.mark.parametrize(
    ("suite", "owner", "function", "output"),
    [
        ("attention", awq_ft_ext, "single_query_attention", None),
        ("attention", kernels_py, "decode_attention", None),
        ("attention", kernels_py.KVCache, "restore", None),
        ("step", step, "ring_attention", None),
        ("step", kernels_py, "rms_norm", None),
        ("experts", awq_ext, "grouped_gemm_forward", None),
        ("experts", awq_ext, "topk_softmax", 0),
        ("experts", awq_ext, "moe_alig_block_size", 3),
        ("elementwise", awq_ext, "layernorm_forward_cuda", 2),
        ("elementwise", awq_ext, "rotary_embedding_neox", 2),
        ("elementwise", awq_ext, "silu_and_mul", 0),
    ],
)
def test_a_wrong_result_is_not_timed(run_on_cpu, monkeypatch, suite, owner, function, output):
    right = getattr(owner, function)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        (result if output is None else arguments[output])[0].zero_()
        return result

    monkeypatch.setattr(owner, function, wrong)
    with pytest.raises(RuntimeError, match="wrong result"):
        run_on_cpu(suite)


@pytest.mark.gpu
def test_several_suites_run_in_turn(cli, small_problems):
    status, out, _ = cli("bench", "--suite", "elementwise", "experts", "step", "attention", "--peers")
    assert status == 0
    names = [name for name, _ in rows_of(out)]
    assert names[:4] == [*elementwise.FUNCTIONS, "256x256, T=1"]
    assert names[-2:] == ["16-bit", "FP8"]
    assert out.count("| 4/2, 3, 256") == 2
