from host_program import needs_compiler, run_program

pytestmark = needs_compiler


def test_attention_plans_respect_every_gpus_limits(tmp_path):
    printed = run_program(tmp_path, "attention_plan_test.cpp", "attention/plan.cpp")
    assert printed.decode() == f"{11 * 6 * 5 * 6 * 3 * 2 * 2} problems planned\n"


def test_matmul_plans_respect_every_gpus_limits(tmp_path):
    printed = run_program(
        tmp_path, "plan_test.cpp", "matmul/plan.cpp", "matmul/cost.cpp", "matmul/wgmma_cost.cpp"
    )
    assert printed.decode() == f"{11 * 9 * 14 * 2 * 13} problems planned\n"
