"""What the plug-in does to a vLLM that it should leave alone, and what `awq-kernels info` says of it."""

import json

import pytest

from vllm_runs import FOLDERS, each_vllm, environment_for, finish, start

CASES = {  # with what `info` says
    "signature": "does not recognise this vLLM (TypeError: <lambda> takes layer, x)",
    "abstract": "AwqKernelsLinearMethod needs something_new",
    "import": "does not recognise this vLLM (ImportError",
    "off": "will not use these kernels: AWQ_KERNELS_VLLM is 0",
    "misspelt": "AWQ_KERNELS_VLLM is 'off', and may only be 0, 1 or unset",
}


@pytest.fixture(scope="module", params=each_vllm(FOLDERS))
def outcomes(request, tmp_path_factory):
    work = tmp_path_factory.mktemp("aside")
    environment = environment_for(*request.param, work, CUDA_VISIBLE_DEVICES="")
    finish([start("registration_run.py", [work / "out.json"], environment, work / "log")], [work / "log"])
    return json.loads((work / "out.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_it_changes_nothing_and_says_why(outcomes, name):
    outcome = outcomes[name]
    assert outcome["configs"] == []
    assert CASES[name] in outcome["verdict"]
    assert [CASES[name] in line for line in outcome["warnings"]] == [True] * (name != "off")


def test_registering_is_repeatable_and_starts_no_cuda(outcomes):
    outcome = outcomes["usual"]
    assert {"auto_awq", "auto_gptq", "compressed-tensors"} <= set(outcome["configs"])
    assert (outcome["warnings"], outcome["started_cuda"]) == ([], False)
    assert "will use these kernels for only the layers that it refuses" in outcome["verdict"]


def test_another_plug_ins_config_stays(outcomes):
    assert "gptq_marlin" not in outcomes["usual"]["configs"]


def test_info_follows_the_settings(outcomes):
    assert "for every layer that they can run, because AWQ_KERNELS_VLLM is 1" in outcomes["asked"]["verdict"]
    assert "VLLM_PLUGINS does not name awq_kernels" in outcomes["filtered"]["verdict"]
