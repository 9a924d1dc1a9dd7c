import pytest

from vllm_runs import FOLDERS, ON_A_GPU, each_vllm


@pytest.fixture(
    scope="module", params=each_vllm(FOLDERS, "cpu") + each_vllm(ON_A_GPU, "cuda", marks=[pytest.mark.gpu])
)
def where(request):
    """A vLLM's folder, and a device."""
    return request.param
