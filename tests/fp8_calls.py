"""The matmuls with FP8 activations: their oracle, their error bound, and a Call."""

import contextlib
from unittest import mock

import pytest
import torch

import kinds
from calls import ROUNDING, TINY, Call, assert_rounded_once
from kernels_py._nn import activations
from kernels_py._ops.matmul import awq_gemm, gptq_gemm
from kernels_py._ops.matrices import GptqMatrix
from kernels_py._ops.tiled import tiled_gemm
from number_types import power_of_two
from support import FP16, Layer, assert_same

WHERE_FASTER, ALWAYS = 1, 2
LAST_PLACE = 2.0**-13  # of the tensor cores' sums, relative to the largest term or the sum so far
# Each row of K between two promotions may lose a last place. So may the sum so far, twice in each step of 32.
# With 4-bit weights it is also rounded to float16, four places: once a step, and twice for each group.
LOST_PLACES = {"fp8": 128 + 2 * 4, "int4": 1024 + 2 * 32 + 4 * 3 * 32}
# Of the norm on Gaussian data, where losses have random signs and a sum is on average half done.
ERROR_OF_THE_SUMS = {
    "fp8": 128**0.5 * LAST_PLACE,
    "int4": ((1024 + 4**2 * 3 * 32) / 3 / 2) ** 0.5 * LAST_PLACE,
}
# Between the values of an exact row. A 7 and ten 1s, times 15 codes and 8 least scales, fit float16's 2,048.
EXACT_SPACING = 103
# Rounding errs evenly within a step, which is from 1/16 to 1/8 of the value.
LEAST_ERROR, MOST_ERROR = 2**-4 / 12**0.5, 2**-3 / 12**0.5


def number_of(layer):
    return "fp8" if layer.layout == "fp8" else "int4"


def has_fp8(device):
    """The CPU simulates it."""
    device = torch.device(device)
    return device.type == "cpu" or not Layer(128, 32, 128, device).problem(1, FP16).obstacles()["wgmma"]


def skip_without_fp8(device):
    if not has_fp8(device):
        pytest.skip("needs a Hopper GPU and code compiled for 9.0a")


def pretending_hopper(device):
    """Lets a CPU past the refusals. It then runs mode 1 in 16 bits, and simulates mode 2."""
    skip_without_fp8(device)
    if torch.device(device).type != "cpu":
        return contextlib.nullcontext()
    return mock.patch.object(activations, "obstacle_to_fp8", return_value=None)


def force_fp8(model):
    """At any number of rows, in the layers that were asked to use it. Gives their number."""
    layers = [each for each in model.modules() if getattr(each, "_mode", 0)]
    for layer in layers:
        layer._mode = ALWAYS
    return len(layers)


def modes_in(recorder):
    """Of each dense matmul's call. The dispatcher leaves out a last argument that has its default."""
    return [
        args[-1] if len(args) == len(op._schema.arguments) else 0
        for op, args in recorder.calls
        if op._schema.arguments[-1].name == "activations"
    ]


def quantized(x):
    """E4M3 codes and the rows' scales, in float64, through which fp32 arithmetic rounds alike."""
    wide = x.double()
    largest = wide.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
    scaled = (wide * (448 / largest).float().double()).float().double()
    step = power_of_two(scaled.abs().clamp(min=2.0**-6).frexp().exponent - 4)
    return ((scaled / step).round() * step).clamp(-448, 448), (largest / 448).float().double()


def simulated(layer, x):
    codes, scales = quantized(x)
    return codes * scales @ layer.dense


def slack_of_the_sums(layer, x):
    """Around `simulated`, before the last rounding.

    A subnormal operand aligns as the least normal one would: 2^-6 for FP8, and 8 for a 4-bit integer.
    """
    codes, scales = quantized(x)
    least = 2.0**-6 * layer.scales_of_rows if layer.layout == "fp8" else 8 * layer.scales[layer.group_of_row]
    aligned = codes.abs().clamp(min=2.0**-6) * scales @ layer.dense.abs().maximum(least.double())
    # Each run of 32 rows or more is scaled and added in fp32. Then come the splits and the last scales.
    in_fp32 = (layer.k / 16 + 32) * ROUNDING
    lost = LOST_PLACES[number_of(layer)] * LAST_PLACE if x.is_cuda else layer.k * ROUNDING
    return (in_fp32 + lost) * aligned + TINY


def assert_within_the_bound(y, layer, x):
    """Both of the simulation, and of the true product as docs/reference/api.md states it."""
    assert y.dtype == x.dtype
    slack = slack_of_the_sums(layer, x)
    assert_rounded_once(y, simulated(layer, x), slack)
    # Half a step: 2^-4 of a normal code, or 2^-10. Three roundings in fp32 come on top.
    of_x = (2.0**-4 * x.double().abs()).maximum(2.0**-10 * quantized(x)[1]) + 4 * ROUNDING * x.double().abs()
    assert_rounded_once(y, x.double() @ layer.dense, of_x @ layer.dense.abs() + slack)


def exact_rows(layer, m, dtype=FP16):
    """Small integers with a 7 in each row, times a power of two for each. Nothing rounds their sums."""
    x, rows = layer.small_integers(m, dtype), torch.arange(m, device=layer.dense.device)
    if number_of(layer) == "int4":
        x = x.sign() * ((torch.arange(layer.k, device=x.device) - rows[:, None]) % EXACT_SPACING == 0)
    x[rows, rows * 37 % layer.k] = (7 - 14 * (rows % 2)).to(dtype)
    return x * power_of_two(rows % 3 - 1).to(dtype)[:, None]


class Fp8Weights(kinds.TILED["fp8"]):
    def holding(self, matrix):
        groups = torch.arange(self.k, device=matrix.scales.device) // self.group_size
        self.scales_of_rows = matrix.scales.double()[groups]
        return super().holding(matrix)


KINDS = {"gemm": Layer, "gptq": kinds.Gptq, "act-order": kinds.ActOrder, "fp8": Fp8Weights}


def op_of(layer):
    """(x, mode, bias, residual, gate) -> y"""
    if layer.layout == "gptq":
        qweight, qzeros, scales = layer.packed
        w = GptqMatrix(qweight, scales, qzeros, layer.group_of_row.int())

    def multiply(x, mode=ALWAYS, bias=None, residual=None, gate=0):
        options = bias, residual, gate, mode
        if layer.layout == "gemm":
            return awq_gemm(x, *layer.packed, *options)
        if layer.layout != "gptq":
            return tiled_gemm(x, *layer.packed, *layer.sizes().values(), None, *options)
        out = x.new_full((len(x), layer.n // 2 if gate else layer.n), torch.nan)
        gptq_gemm(x, w.qweight, w.scales, w.qzeros, w.group_size, w.sources, out, *options)
        return out

    return multiply


class Fp8Matmul(Call):
    """On a Layer of the gemm layout, or on Fp8Weights."""

    unchecked = "number", "k", "group_size"  # another may be valid, but not for the GPU's FP8 kernel

    def __init__(self, layer, m, dtype=FP16):
        skip_without_fp8(layer.device)
        self.layer, self.is_tiled = layer, layer.layout != "gemm"
        self.function = tiled_gemm if self.is_tiled else awq_gemm
        x = exact_rows(layer, m, dtype) if layer.exact else layer.normal(m, dtype)
        self.arguments = {"x": x, **layer.packed._asdict(), **(layer.sizes() if self.is_tiled else {})}

    def positional(self, arguments):
        return *arguments.values(), *[None] * self.is_tiled, None, None, 0, ALWAYS

    def check(self, results, x, **_):
        if self.layer.exact:
            assert_same(results[0], self.layer.expected(x))
        else:
            assert_within_the_bound(results[0], self.layer, x)
