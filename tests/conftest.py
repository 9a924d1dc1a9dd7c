import os

import pytest
import torch
from hypothesis import settings

from support import NO_GPU_REASON, SMOLLM2

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=NO_GPU_REASON))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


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
