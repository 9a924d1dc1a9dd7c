import itertools
import re

import pytest
import torch
from torch.nn.attention import SDPBackend

import awq_ext
import awq_ft_ext
import kernels_py
from kernels_py._bench import contenders, measure, mixture, samples, timing
from kernels_py._cli import build_parser
from kernels_py._cli.bench import SUITES, attention, elementwise, experts, tables
from support import BF16, FP16, relative_error

CPU = torch.device("cpu")


def test_tables_add_up_and_keep_gaps(capsys):
    total = tables.add_tables([{"a": [1.0, 2.0], "b": [3.0, None]}, {"a": [0.5, 1.0], "b": [1.0, 1.0]}])
    tables.print_table("sum", [("M=1", 1), ("a wide one", 0)], total)
    assert capsys.readouterr().out.splitlines() == [
        "",
        "| sum |     M=1 | a wide one |",
        "| --- | ------: | ---------: |",
        "| a   |     1.5 |          3 |",
        "| b   |     4.0 |          - |",
    ]


def test_ratios_keep_gaps_too():
    assert tables.ratios({"a": [2.0, 4.0], "b": [2.1, None]}, ["b"], "a") == {"b": [1.05, None]}


@pytest.mark.parametrize("layout", samples.SAMPLES)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_what_bench_times_is_the_product_that_it_checks(device, layout, dtype):
    weights = samples.Weights(1024, 72, 128, torch.empty(0, device=device).device)
    for contender in contenders.ours(layout, dtype).values():
        tensors, bind, dense = contender.prepare(weights)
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
    status, out, _ = cli("bench", "--shapes", "4096x4096", "--rows", 1, "--peers")
    assert status == 0
    times, ratios = (dict(re.findall(r"\| (.+?) +\| +([\d.]+) \|", part)) for part in out.split("ratio to"))
    rows = {f"{layout} fp16" for layout in samples.SAMPLES}
    assert {"read floor", "gemm bf16", "fp16 cuBLAS", *rows} <= set(times)
    assert all(0.5 < float(us) < 1000 for us in times.values())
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
    monkeypatch.setattr(experts, "BLOCKS", [experts.Block(8, 2, [(256, 128), (128, 64)])])
    monkeypatch.setattr(experts, "TOKENS", [1, 130])
    monkeypatch.setattr(elementwise, "MANY_TOKENS", 130)
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 3)


@pytest.fixture
def run_on_cpu(small_problems, monkeypatch, capsys):
    """With clocks that make every call and then say 4 microseconds, or 2 for the read floor."""

    def device_us(calls, *_):
        for call in calls:
            call()
        return 4.0

    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(timing, "wall_us", lambda fill: 5.0 * fill().length)
    monkeypatch.setattr(measure, "read_floor_us", lambda _: 2.0)
    monkeypatch.setattr(attention, "RIVAL", SDPBackend.MATH)

    def run(suite, *options):
        SUITES[suite].prepare(build_parser().parse_args(["bench", *options]))(CPU)
        return capsys.readouterr()

    return run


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
    rows = dict(rows_of(run_on_cpu("experts").out))
    assert list(rows) == ["256x128, T=1", "256x128, T=130", "128x64, T=1", "128x64, T=130", "T=1", "T=130"]
    assert rows["256x128, T=130"] == [8, 0.1, 2, 4, 2, 4]
    # Half a byte for each weight, and two and a half for each group's scale and zero point.
    assert sizes == [
        active * k * n * (0.5 + 2.5 / 128) for k, n in [(256, 128), (128, 64)] for active in (2, 8)
    ]


def test_no_call_of_a_rotation_reads_an_earlier_ones_expert():
    stack, ids = mixture.Experts(8, samples.Weights(32, 64, 32, CPU)), torch.tensor([[5, 1], [1, 7]])
    turns = list(itertools.islice(experts.rotation(stack, ids), 7))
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


@pytest.mark.parametrize(
    ("suite", "owner", "function", "output"),
    [
        ("attention", awq_ft_ext, "single_query_attention", None),
        ("attention", kernels_py, "decode_attention", None),
        ("attention", kernels_py.KVCache, "restore", None),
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

    def wrong(*arguments):
        result = right(*arguments)
        (result if output is None else arguments[output])[0].zero_()
        return result

    monkeypatch.setattr(owner, function, wrong)
    with pytest.raises(RuntimeError, match="wrong result"):
        run_on_cpu(suite)


@pytest.mark.gpu
def test_several_suites_run_in_turn(cli, small_problems):
    status, out, _ = cli("bench", "--suite", "elementwise", "experts", "attention")
    assert status == 0
    names = [name for name, _ in rows_of(out)]
    assert names[:4] == [*elementwise.FUNCTIONS, "256x128, T=1"]
    assert names[-2:] == ["16-bit", "FP8"]
    assert out.count("| 4/2, 3, 256") == 2
