"""The kernels' own decoders, compiled for the host, against the packed layouts. No GPU is needed."""

import functools
import io
import struct
import subprocess

import pytest
import torch

import packers
from calls import assert_rounded_once
from host_program import needs_compiler
from kernels_py import QuantLinear, pack
from kernels_py._build.manifest import FOLDER, LAYOUTS
from kernels_py._formats.numbers import Unpacked
from kernels_py._formats.registry import INT4_LAYOUTS, TILED_LAYOUTS
from number_types import BLOCKS, every_code, random_matrix
from support import BF16, FP16, ROOT

pytestmark = needs_compiler
N = 160  # a whole tile and part of one


@pytest.fixture(scope="module")
def program_of(tmp_path_factory):
    @functools.cache
    def compile_for(name):
        layout, here, program = (
            LAYOUTS[name],
            ROOT / "tests/native",
            tmp_path_factory.mktemp(name) / "program",
        )
        flags = ["-std=c++20", "-O0", "-fno-strict-aliasing", "-w", "-include", "cuda_runtime.h"]
        flags += [f"-I{here / 'host_cuda'}", f"-I{ROOT / FOLDER}", f"-DLAYOUT={layout.class_name}"]
        flags += [f'-DLAYOUT_HEADER="layouts/{layout.stem}.h"']
        subprocess.run(["c++", *flags, here / "decoder_test.cpp", "-o", program], check=True)
        return program

    return compile_for


def integers(*values):
    return struct.pack(f"{len(values)}i", *values)


def decoded(program, k, group_size, scale_dtype, tensors, *more):
    """Each decoder's name, the dtype that it rounds to, and its W."""
    given = integers(k, N, group_size, scale_dtype == BF16)
    for tensor in tensors:
        given += integers(tensor.nbytes) + tensor.contiguous().view(torch.uint8).numpy().tobytes()
    output = io.BytesIO(subprocess.check_output([program], input=given + integers(*more), timeout=120))
    results = []
    while line := output.readline():
        name, rounding = line.decode().split()
        weights = torch.frombuffer(bytearray(output.read(4 * k * N)), dtype=torch.float32).view(k, N)
        results.append((name, getattr(torch, rounding), weights))
    assert {"reader", "tile"} <= {name for name, *_ in results}
    return results


@pytest.mark.parametrize("scale_dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("k", "group_size"), [(320, 32), (256, 128)])
@pytest.mark.parametrize("name", INT4_LAYOUTS)
def test_four_bit_layouts(program_of, name, k, group_size, scale_dtype):
    codes, zeros = torch.randint(16, (k, N)), torch.randint(16, (k // group_size, N))
    # So few bits that an offset, which is a zero point times a scale, is exact.
    scales = (torch.randint(1, 128 if scale_dtype == FP16 else 16, zeros.shape) / 1024).to(scale_dtype)
    expected = ((codes.view(-1, group_size, N) - zeros[:, None]) * scales[:, None].float()).view(k, N)
    packed = pack(codes, scales, zeros, layout=name)
    tensors = packed.qweight, packed.qzeros, packed.scales
    for decoder, dtype, weights in decoded(program_of(name), k, group_size, scale_dtype, tensors):
        assert weights.equal(expected.to(dtype).float()), (decoder, dtype)


def test_exl2_of_every_width(program_of):
    groups = [(bits, rows) for bits in (8, 6, 5, 4, 3, 2) for rows in (64, 32, 32)]
    bits, rows = torch.tensor(groups).T
    k, middle = int(rows.sum()), (1 << (bits - 1)).repeat_interleave(rows)[:, None]
    codes, scale_codes = torch.randint(256, (k, N)) % (2 * middle), torch.randint(16, (len(groups), N))
    unit, order = (torch.randint(1, 256, [len(groups)]) / 2**18).half(), torch.randperm(k)
    stored = (codes - middle) * ((scale_codes + 1) ** 2 * unit.float()[:, None]).repeat_interleave(rows, 0)
    packed = packers.exl2(codes, groups, scale_codes, unit, order)
    layer = QuantLinear(k, N, False, layout="exl2")
    layer.load_state_dict(packed._asdict() | {"q_scale_max": unit * 256, "q_invperm": order.argsort().int()})
    expected, tensors = stored[order.argsort()][layer.sources], (layer.q_weight, layer.q_scale, layer.chunks)
    for decoder, dtype, weights in decoded(
        program_of("exl2"), k, 128, FP16, tensors, len(layer.q_weight), len(groups)
    ):
        assert weights.equal(expected.to(dtype).float()), (decoder, dtype)


@pytest.mark.parametrize("make", [every_code, random_matrix])
@pytest.mark.parametrize("name", TILED_LAYOUTS)
def test_tiled_layouts(program_of, name, make):
    k, group_size = 352, 64
    matrix = make(name, k, N, group_size)
    held, expected = TILED_LAYOUTS[name].encode(Unpacked(*matrix)), matrix.dense(name, group_size)
    tensors, relative = (
        [held[key] for key in ("qweight", "scales", "column_scales")],
        expected / held["column_scales"],
    )
    size = k if name in BLOCKS else group_size
    for decoder, dtype, weights in decoded(program_of(name), k, size, FP16, tensors, len(held["scales"])):
        # Only the reader applies the columns' scales. The main loops leave them to the epilogue.
        wanted = expected if decoder == "reader" else relative if name in BLOCKS else relative.to(dtype)
        if (name, make, dtype) == (
            "int8",
            random_matrix,
            BF16,
        ):  # the scale's tail times a code is rounded too
            assert_rounded_once(weights.to(dtype), relative, 2.0**-16 * relative.abs())
        else:
            assert weights.equal(wanted.float()), (decoder, dtype)
