import pytest
import torch

from calls import INF, NAN, Activation, each_float
from support import BF16, FP16

VECTOR_WIDTHS = [8, 16, 96, 768, 1024, 1032, 2056, 11008, 14336]
RAGGED_WIDTHS = [1, 2, 3, 4, 7, 12, 25, 255, 1100, 4097]  # the second half of a row starts unaligned
VERY_WIDE = [65536, 65537, 70000, 2**18 + 8]


@each_float
@pytest.mark.parametrize(
    "widths", [VECTOR_WIDTHS, RAGGED_WIDTHS, VERY_WIDE], ids=["vector", "ragged", "wide"]
)
def test_every_width(device, dtype, widths):
    for width in widths:
        for rows in 1, 3:
            Activation(device, (rows, width), dtype).verify()


@each_float
@pytest.mark.parametrize("shape", [(70001, 8), (66000, 3), (4099, 96), (531, 2056)], ids=str)
def test_many_rows(device, dtype, shape):
    Activation(device, shape, dtype).verify()


@pytest.mark.parametrize("shape", [(96,), (2, 3, 4, 5, 16), (3, 0), (0,)], ids=str)
def test_any_rank(device, shape):
    Activation(device, shape).verify()


@each_float
@pytest.mark.parametrize("width", [256, 1])
def test_every_finite_16_bit_gate(device, dtype, width):
    """The far negative tail too, where a sigmoid made of tanh has no correct bit."""
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    gates = patterns.view(FP16 if dtype == FP16 else BF16).nan_to_num(0, 0, 0).view(-1, width)
    call = Activation(device, gates.shape, dtype)
    call["x"].uniform_(-1, 1)[:, :width] = gates
    call.verify()


@each_float
def test_nan_and_infinity_stay_in_their_elements(device, dtype):
    call = Activation(device, (2, 16), dtype)
    x = call["x"].fill_(1)
    x[0, 3], x[0, 16 + 5], x[1, 0], x[1, 16 + 15] = NAN, NAN, INF, -INF
    [out] = call.verify()
    assert (~out.isfinite()).nonzero().tolist() == [[0, 3], [0, 5], [1, 0], [1, 15]]


def test_fp16_overflows_to_infinity(device):
    call = Activation(device, (1, 8))
    call["x"].fill_(300)
    assert (call.verify()[0] == INF).all()


@each_float
@pytest.mark.parametrize("width", [256, 101])
@pytest.mark.parametrize("part", ["gate", "up", "middle", "front"])
def test_out_may_lie_in_x(device, dtype, width, part):
    rows = 10000 if device.type == "cuda" else 20  # some blocks end before others start
    call = Activation(device, (rows, width), dtype)
    x = call["x"].clone()
    parts = {
        "gate": x[:, :width],
        "up": x[:, width:],
        "middle": x[:, 8 : 8 + width],
        "front": x.flatten()[: rows * width].view(rows, width),
    }
    call.verify(x=x, out=parts[part])


def test_rows_that_overlap(device):
    call = Activation(device, (9, 64))
    for x in call["x"][:1].expand(9, -1), call["x"].as_strided((9, 128), (8, 1)):
        call.verify(x=x)
