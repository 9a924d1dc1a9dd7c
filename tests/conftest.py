import contextlib
import fcntl
import gc
import os
import re

import pytest
import torch
from hypothesis import settings

# Before the package is imported: the tests run what is installed.
os.environ["AWQ_KERNELS_COMPILE"] = "0"

from fake_gpu import FakeGpu
from kernels_py._cli import main
from kernels_py._runtime.tuning import advisor, table
from support import NO_GPU_REASON, SMOLLM2, skip_unless_it_can_run

pytest.register_assert_rewrite("allocations", "attention_calls", "calls", "matmul_calls")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
SLOW_FILES = {"test_real_model.py", "test_binary.py", "test_other_tools.py"}


def pytest_collection_modifyitems(items):
    # These take longest, and would otherwise keep one worker busy after the others have finished.
    items.sort(key=lambda item: (item.path.parent.name != "serving", item.path.name not in SLOW_FILES))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=NO_GPU_REASON))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run `-m alone` without -n"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each later collection would walk through every test and library


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that awq_v2_ext refuses, where it must."""
    try:
        return (yield)
    except RuntimeError as error:
        if re.search("awq_v2_ext needs .*compute capability 8.0", str(error)):
            skip_unless_it_can_run("gemv_fast")
        raise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def using_table(path):
    """In this process and its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(table.VARIABLE, str(path))
        advisor.install()
        yield path
    advisor.install()


@pytest.fixture(scope="session", autouse=True)
def untuned(tmp_path_factory):
    """The developer's own table would change the plans under test."""
    with using_table(tmp_path_factory.mktemp("untuned") / "absent.csv"):
        yield


@pytest.fixture
def table_path(tmp_path):
    """Of a tuning table that does not exist yet. After writing it, call advisor.install()."""
    with using_table(tmp_path / "tables" / "tuning.csv") as path:
        yield path


@pytest.fixture
def gpu(table_path):
    with pytest.MonkeyPatch.context() as patch, FakeGpu(patch) as gpu:
        advisor.install()
        yield gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def roomy_gpu(tmp_path_factory):
    """Parallel workers share the GPU, so they take turns here."""
    with (tmp_path_factory.getbasetemp().parent / "roomy_gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("needs 24 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def cli(capsys):
    """Runs awq-kernels, and returns its status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model."""
    if folder := os.environ.get("AWQ_KERNELS_TEST_MODEL"):
        return folder
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return snapshot_download(
            SMOLLM2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{SMOLLM2} could not be downloaded: {error}")
