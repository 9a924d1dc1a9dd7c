import pytest
import torch

from calls import Lora
from support import BF16, FP16, refused


@pytest.mark.parametrize(("dtype", "is_wide"), [(FP16, True), (BF16, False)], ids=str)
@pytest.mark.parametrize("m", [1, 6])
@pytest.mark.parametrize(
    ("k", "parts"),
    [
        (0, [(5, 2)]),
        (1, [(1, 1)]),
        (77, [(9, 0), (0, 4), (300, None)]),
        (1024, [(130, 16), (7, None), (257, 4)]),
        (1032, [(3, None), (33, 129), (64, 64)]),
        (20000, [(40, 24), (17, 300)]),
    ],
)
def test_parts_side_by_side(device, dtype, is_wide, m, k, parts):
    Lora(device, m, k, parts, dtype, is_wide).verify()


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("gate", [0, 1, 2])
@pytest.mark.parametrize("ranks", [(16, 16), (None, 5), (136, None), (None, None)], ids=str)
def test_a_gate_and_its_factor(device, is_interleaved, gate, ranks):
    for m, dtype, is_wide in (1, FP16, False), (7, BF16, True):
        Lora(device, m, 200, [(131, rank) for rank in ranks], dtype, is_wide, is_interleaved, gate).verify()


def test_a_row_of_nan_stays_alone(device):
    call = Lora(device, 6, 200, [(40, 3), (8, None), (40, 16)])
    call["x"][2, 7] = torch.nan
    [result] = call.verify()
    assert result.isnan().sum(1).tolist() == [0, 0, 80, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", torch.Tensor.float, "x: expected float16 or bfloat16, got float32"),
        ("y", lambda t: t[:1], "y: expected shape [2, 12], got [1, 12]"),
        ("a0", torch.Tensor.bfloat16, "a0: expected float16 or float32, got bfloat16"),
        ("a0", lambda t: t[0], "a0: expected shape [R, K], got [8]"),
        ("a1", torch.Tensor.half, "a1: expected float32, got float16"),
        ("b0", lambda t: t.T, "b0: expected shape [7, 2], got [2, 7]"),
        ("b1", lambda _: None, "b1: expected a tensor just if a1 is one, got None"),
        ("width2", lambda _: 8, "width1 and width2: expected parts of N = 12, got [5, 8]"),
        ("gate", lambda _: 1, "width1 and width2: expected half and none of N = 12, got [5, 0]"),
    ],
)
def test_bad_arguments(device, name, spoil, message):
    call = Lora(device, 2, 8, [(7, 2), (5, 3)])
    with refused(message):
        call.run(call.fresh(**{name: spoil(call[name])}))
