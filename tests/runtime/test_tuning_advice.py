import warnings

import pytest

from fake_gpu import DEFAULT, PLANS, TARGET, problem
from kernels_py import find_solutions, force_solution
from kernels_py._runtime.tuning import advisor, table
from kernels_py._runtime.tuning.table import Row
from kernels_py._tools.tune.saving import save
from support import BF16, Layer, refused

NARROW, WIDE = PLANS[2], PLANS[5]  # tiles of 8 and 32 tokens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def store(gpu, table_path):
    def add(m, plan, target=TARGET):
        save(table_path, Row(target, table.Layer.of(problem(m)), m, str(plan), {}))
        advisor.install()

    return add


def served_by(plan):
    return [m for m in range(1, 200) if problem(m).plan() == plan]


def test_without_a_file_no_op_calls_back(gpu, store):
    assert gpu.advisor is None
    store(1, WIDE)
    assert gpu.advisor is not None


@pytest.mark.parametrize(
    ("m", "plan", "least"), [(1, WIDE, 1), (16, WIDE, 9), (32, WIDE, 17), (32, NARROW, 25), (100, WIDE, 97)]
)
def test_a_row_serves_down_to_half_its_m_while_the_tiles_are_as_many(store, m, plan, least):
    store(m, plan)
    assert served_by(plan) == list(range(least, m + 1))


def test_the_nearest_row_that_fits_wins(store):
    store(32, WIDE)
    store(28, NARROW)
    assert served_by(NARROW) == [25, 26, 27, 28]
    assert served_by(WIDE) == [*range(17, 25), *range(29, 33)]


@pytest.mark.parametrize(
    "change",
    [
        {"k": 256},
        {"n": 128},
        {"group_size": 64},
        {"dtype": BF16},
        {"scale_dtype": BF16},
        {"layout": "gptq"},
        {"bits": 5},
        {"experts": 8},
    ],
    ids=str,
)
def test_a_row_serves_no_other_layer(store, change):
    store(4, WIDE)
    assert (problem(4).plan(), problem(4)._replace(**change).plan()) == (WIDE, DEFAULT)


def test_other_gpus_and_builds_are_ignored_with_one_warning(store, table_path):
    store(1, WIDE, TARGET._replace(gpu="Other GPU"))
    store(2, WIDE, TARGET._replace(build="cuda12.8-00e1"))
    store(4, WIDE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert served_by(WIDE) == [3, 4]
    (warning,) = caught
    assert f"Ignoring the rows of {table_path} for another GPU or build, such as Other GPU" in str(
        warning.message
    )


def test_a_plan_that_does_not_exist_is_named(store):
    store(4, "mma, tiles of 7 x 7")
    with pytest.warns(UserWarning, match="'mma, tiles of 7 x 7' .* this build has no such plan"):
        assert problem(4).plan() == DEFAULT


def test_a_damaged_file_fails_every_matmul_until_it_is_mended(store, table_path):
    store(4, WIDE)
    sound = table_path.read_text()
    table_path.write_text(sound + "1,x\n")
    advisor.install()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"tuning\.csv, line 3: "):
            problem(4).plan()
    table_path.write_text(sound)
    assert problem(4).plan() == WIDE


def test_a_forced_solution_comes_before_the_table(gpu, store):
    store(4, WIDE)
    layer = Layer(128, 64, 128, "cpu")
    x = layer.normal(4)
    layer(x)
    assert find_solutions(layer, x=x) == [str(plan) for plan in PLANS]
    with force_solution(0):
        layer(x)
        with force_solution(None):
            layer(x)
    layer(x)
    assert gpu.ran == [WIDE, DEFAULT, PLANS[0], WIDE, WIDE]


def test_find_solutions_needs_one_problem(gpu):
    layer = Layer(128, 64, 128, "cpu")
    with refused("got one that makes 2"):
        find_solutions(lambda: [layer(layer.normal(m)) for m in (1, 2)])


def test_a_matmul_on_the_cpu_has_no_solutions():
    layer = Layer(128, 64, 128, "cpu")
    with refused("matmul on a GPU, with M > 0 and N a multiple of 8, got one that makes 0"):
        find_solutions(layer, layer.normal(1))


@pytest.mark.parametrize("index", [-1, 2**31, 1.0, "mma"])
def test_force_solution_takes_an_index(index):
    with refused(f"index: expected a position in the result of find_solutions, or None, got {index!r}"):
        force_solution(index)
