import pytest
import torch

import exl_ext
import exlv2_ext
from kernels_py.compat import aphrodite
from kinds import Aphrodite, Exl2, Gptq
from packers import exl2_group_map
from support import assert_same, refused


@pytest.mark.parametrize("shape", [(40000, 8, 36000), (65536, 8, 65536)], ids=str)
def test_the_group_map_is_unsigned_and_wraps(shape):
    class EvenGroups(Aphrodite):
        draw_groups = Exl2.draw_groups

    layer = EvenGroups(*shape, "cpu", exact=True)
    x = layer.small_integers(1)
    assert_same(layer(x), layer.expected(x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: None, "expected a tensor, got None"),
        (lambda t: t.half(), "expected int16 or int32 or int64, got float16"),
        (lambda t: t[:-2], "expected shape [320], got [318]"),
        (lambda t: t.where(t != 2, 1), "expected [0, 2] for row 30, as q_groups has it, got [0, 1]"),
        (lambda t: t.roll(2), "expected [0, 32] for row 0, as q_groups has it, got [2, 1]"),
    ],
)
def test_a_group_map_that_disagrees_is_refused(device, spoil, message):
    layer = Aphrodite(160, 8, 64, device)
    assert layer.groups == [(6, 32), (3, 64), (8, 64)]
    with refused(f"q_group_map: {message}"):
        aphrodite.make_q_matrix(*layer.packed, spoil(exl2_group_map(layer.groups, device)))


def test_handles_are_exlv2_exts_and_not_exl_exts(device):
    layer = Aphrodite(160, 8, 64, device, exact=True)
    x = layer.small_integers(2)
    out = x.new_empty(2, 8)
    exlv2_ext.gemm_half_q_half(x, layer.handle, out, False)
    assert_same(out, layer.expected(x))
    with refused("handle: expected a live handle of exl_ext, got one of exlv2_ext"):
        exl_ext.q4_matmul(x, layer.handle, out)
    with refused("handle: expected a live handle of exlv2_ext, got one of exl_ext"):
        aphrodite.exl2_gemm(x, Gptq(160, 8, 32, device).handle)


@pytest.mark.parametrize("shape", [[], [160], [2, 128], [1, 2, 160]], ids=str)
def test_a_must_be_a_matrix_of_k_columns(device, shape):
    layer = Aphrodite(160, 8, 64, device)
    with refused(f"expected shape [M, 160], got {shape}"):
        layer(torch.zeros(shape, device=device).half())
