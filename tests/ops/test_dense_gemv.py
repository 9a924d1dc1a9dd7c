import pytest

from step_calls import DenseGemv
from support import BF16, FP16


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("n", "k"), [(3, 0), (1, 1), (7, 77), (128, 2048), (1001, 2568), (5, 20000)])
def test_values(device, dtype, n, k, is_wide):
    DenseGemv(device, dtype, n, k, is_wide).verify()
