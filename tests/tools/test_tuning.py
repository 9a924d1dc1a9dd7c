import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import awq_ext
from kernels_py import find_solutions, force_main_loop, force_solution
from kernels_py._build.manifest import LAYOUTS
from kernels_py._runtime.plans import current_override
from kernels_py._runtime.tuning import advisor, table
from kernels_py._runtime.tuning.table import Layer, Row, Target
from kernels_py._tools.harness import timing
from kernels_py._tools.tune.quantized import Tuner
from kernels_py._tools.tune.saving import save
from kernels_py._tools.tune.workloads import Job, Shape
from kinds import KINDS, PIPELINES, each_kind, only
from support import BF16, FP16, assert_same, can_run

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
SHAPE, M = (2048, 2048, 128), 32
ONE_OF_EACH_MODULE = ("gemm", "decode", "gptq", "exl2")


class Tuned:
    """A layer with a row for a plan that sums in another order, so that the bits tell which ran."""

    def __init__(self, name, path):
        torch.manual_seed(0)
        self.layer = KINDS[name](*SHAPE, "cuda")
        self.x = self.layer.normal(M)
        self.problem, self.default_y = self.layer.problem(M, FP16), self.layer(self.x)
        for index, plan in enumerate(find_solutions(self.layer, self.x)):
            with force_solution(index):
                self.y = self.layer(self.x)
            if not torch.equal(self.y, self.default_y):
                self.row = Row(Target.of(GPU), Layer.of(self.problem), M, plan, {})
                save(path, self.row)
                return
        pytest.fail("every plan gives the same bits")


@pytest.fixture
def few_copies(monkeypatch):
    """These layers are so small that passing L2 would take hundreds."""
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 4)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)


@each_kind(PIPELINES | only("uneven"))
def test_every_solution_runs_by_its_index(kind):
    layer = kind(512, 96, 256, "cuda", exact=True)
    x, problem = layer.small_integers(5), layer.problem(5, FP16)
    solutions, expected = find_solutions(layer, x), layer.expected(x)
    assert len(set(solutions)) == len(solutions) > 1
    for index, solution in enumerate(solutions):
        with force_solution(index):
            assert str(problem.plan()) == solution
            assert_same(layer(x), expected, solution)
    with force_solution(len(solutions)), pytest.raises(ValueError, match=f"0 to {len(solutions) - 1}"):
        layer(x)


def test_ctrl_c_during_a_lookup_stays_an_interrupt(table_path, monkeypatch):
    tuned, signals, choose = Tuned("gemm", table_path), [signal.SIGINT], advisor.Advisor.choose

    def interrupted(self, problem):
        if signals:
            signal.raise_signal(signals.pop())
        return choose(self, problem)

    def call_and_go_on():
        tuned.layer(tuned.x)
        time.sleep(0.01)

    monkeypatch.setattr(advisor.Advisor, "choose", interrupted)
    advisor.install()
    # A shell's background job starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call_and_go_on()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same(tuned.layer(tuned.x), tuned.y)


def test_solutions_follow_a_forced_main_loop():
    layer = KINDS["gemm"](512, 96, 128, "cuda")
    with force_main_loop("simt"):
        solutions = find_solutions(layer, layer.normal(5))
        with force_solution(len(solutions) - 1):
            assert str(layer.problem(5, FP16).plan()) == solutions[-1]
    assert all(solution.startswith("simt") for solution in solutions)


def test_a_new_process_follows_the_table_in_every_module_and_warns_once(table_path, tmp_path):
    names = [name for name in ONE_OF_EACH_MODULE if can_run(KINDS[name].layout)]
    cases = [Tuned(name, table_path) for name in names]
    save(table_path, cases[0].row._replace(target=Target("Another GPU", "another build")))
    script = f"""
import torch, awq_ext, awq_v2_ext, exl_ext, exlv2_ext
assert not torch.cuda.is_initialized()
from kinds import KINDS
results = []
for name in {names}:
    torch.manual_seed(0)
    layer = KINDS[name](*{SHAPE}, "cuda")
    results.append(layer(layer.normal({M})))
torch.save(results, "results.pt")
"""
    child = subprocess.run(
        [sys.executable, "-W", "always::UserWarning", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    assert child.stderr.count("for another GPU or build, such as Another GPU") == 1
    for case, y in zip(cases, torch.load(tmp_path / "results.pt"), strict=True):
        assert_same(y, case.y, case.row.layer.layout)


def test_a_thread_that_already_has_a_plan_follows_the_table(table_path, tmp_path):
    case = Tuned("gemm", tmp_path / "elsewhere.csv")
    with ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(case.layer, case.x).result(), case.default_y)
        save(table_path, case.row)
        advisor.install()
        assert_same(thread.submit(case.layer, case.x).result(), case.y)


def test_the_table_can_be_read_during_a_graph_capture(table_path):
    case, graph = Tuned("gemm", table_path), torch.cuda.CUDAGraph()
    advisor.install()
    with torch.cuda.graph(graph):
        y = case.layer(case.x)
    graph.replay()
    assert_same(y, case.y)


def test_python_is_asked_once_per_problem(table_path, monkeypatch):
    case, asked, choose = Tuned("gemm", table_path), [], advisor.Advisor.choose
    monkeypatch.setattr(advisor.Advisor, "choose", lambda self, p: (asked.append(p.m), choose(self, p))[1])
    advisor.install()
    for m in M, 1, M, 1:
        case.layer(case.x[:m])
    assert asked == [M, 1]


def test_a_damaged_table_names_its_line_and_the_context_survives(cli, table_path):
    case = Tuned("gemm", table_path)
    sound, where = table_path.read_text(), f"{table_path}, line 3: "
    table_path.write_text(sound + "1,cut short\n")
    advisor.install()
    with pytest.raises(RuntimeError, match=re.escape(where)):
        case.layer(case.x)
    status, _, err = cli("tune", "--shapes", "256x64")
    assert (status, where in err) == (1, True)
    table_path.write_text(sound)
    assert_same(case.layer(case.x), case.y)


def test_tune_stores_what_the_modules_then_use_and_skips_it_next_time(cli, table_path, few_copies):
    layouts = list(filter(can_run, LAYOUTS))
    command = "tune", "--shapes", "256x128", "--layouts", *layouts, "gptq_act_order", "--rows", 9
    status, out, err = cli(*command)
    assert status == 0, err
    assert f"{len(layouts)} problems tuned, 0 already there" in out
    assert re.search(r"default plans took \d+\.\d% longer", out)
    assert f"{len(layouts) + 1}/{len(layouts) + 1}" in err
    rows, text = table.read(table_path), table_path.read_text()
    assert [row.layer.layout for row in rows] == layouts
    assert all(0.2 < float(r.notes["tuned_us"]) <= float(r.notes["default_us"]) < 1000 for r in rows)
    advisor.install()
    assert str(KINDS["gemm"](256, 128, 128, "cuda").problem(9, FP16).plan()) == rows[0].plan

    status, out, _ = cli(*command)
    assert (status, table_path.read_text()) == (0, text)
    assert f"0 problems tuned, {len(layouts)} already there" in out


def test_experts_are_tuned(table_path, few_copies):
    tuner = Tuner(table_path, GPU)
    tuner.run([Job("gemm", Shape(256, 128, experts=8, top=2), 128, BF16, BF16)], [3])
    assert tuner.wrong == 0
    assert [(row.m, row.layer.experts, row.layer.dtype) for row in table.read(table_path)] == [
        (6, 8, "bfloat16")
    ]


def test_a_wrong_solution_is_reported_and_never_stored(cli, table_path, few_copies, monkeypatch):
    layer, right = KINDS["gemm"](256, 128, 128, "cuda"), awq_ext.gemm_forward_cuda
    solutions = find_solutions(layer, layer.normal(1))

    def right_on_the_last_solution_only(*arguments):
        y = right(*arguments)
        return y if current_override().candidate == len(solutions) - 1 else y + 1

    monkeypatch.setattr(awq_ext, "gemm_forward_cuda", right_on_the_last_solution_only)
    status, _, err = cli("tune", "--shapes", "256x128", "--rows", 1)
    assert status == 1
    assert err.count("WRONG RESULT for gemm 256x128") == len(solutions) - 1
    assert [row.plan for row in table.read(table_path)] == solutions[-1:]


def test_dense_matmuls_go_to_tunableops_file(cli, table_path):
    status, out, err = cli("tune", "--dense", "136x203", "--rows", 1, 3)
    assert status == 0, err
    settings = dict(setting.split("=", 1) for setting in shlex.split(out.splitlines()[-1]))
    file = Path(settings["PYTORCH_TUNABLEOP_FILENAME"].replace("%d", "0"))
    assert file.parent == table_path.parent
    assert "Validator,PT_VERSION" in file.read_text()
    assert len(re.findall(r"^Gemm.*_203_", file.read_text(), re.MULTILINE)) == 2
    assert not torch.cuda.tunable.is_enabled()
