"""The CPU's kernels, in every instruction set that this CPU can run. Other suites see only the widest."""

import itertools

import pytest
import torch

import kinds
from kernels_py._build.manifest import FOLDER, LAYOUTS, source_digest
from kernels_py._formats import reference
from kernels_py._ops.matmul import awq_gemm, exl2_gemm, gptq_gemm
from kernels_py._runtime import cpu
from kernels_py._tools.harness.samples import SAMPLES, Weights
from matmul_calls import Fused, assert_gated, matmul_with
from step_calls import RingStep
from support import BF16, FP16, ROOT, Layer, assert_same

pytestmark = pytest.mark.skipif(cpu.module is None, reason=cpu.ABSENCE)

EACH_DECODER = kinds.PIPELINES | kinds.TILED | kinds.only("exl2-uneven", "exl2-tiny")
# K, N and the group size: a short last block, group and strip, one group, and more columns than a task takes.
SHAPES = [(448, 200, 64), (320, 136, 128), (64, 128, 64), (384, 4232, 96), (200, 152, 40), (100, 136, 100)]


@pytest.fixture(params=cpu.instruction_sets)
def kernels(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_sets", cpu.instruction_sets[: request.param_index + 1])
    monkeypatch.setattr(cpu, "multiplies_bfloat16", False)
    monkeypatch.setattr(reference, "matmul", lambda *_: pytest.fail("plain PyTorch ran"))
    assert cpu.instruction_set_for("gemm", 128, 128, 128) == request.param


def taken_by_a_kernel(kind):
    return [shape for shape in SHAPES if kind.holds(*shape) and cpu.instruction_set_for(kind.layout, *shape)]


def test_the_binary_is_this_checkouts():
    assert cpu.module.build_info()["source_digest"] == source_digest(ROOT / FOLDER)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_a_kernel_for_usual_layers(layout):
    for k, n, group_size in (576, 192, 64), (4096, 14336, 128), (2880, 2880, 32), (4096, 1024, 4096):
        assert cpu.instruction_set_for(layout, k, n, group_size) == cpu.instruction_sets[-1]


@kinds.each_kind(EACH_DECODER)
def test_exact_sums(kernels, kind):
    for shape in taken_by_a_kernel(kind):
        layer = kind(*shape, "cpu", exact=True)
        for m in (1, 2, 9, 17, 300)[: 3 if layer.n > 1000 else None]:
            x = layer.small_integers(m)
            assert_same(layer(x), layer.expected(x))


@kinds.each_kind(EACH_DECODER)
def test_the_promised_accuracy(kernels, kind):
    for (dtype, scale_dtype), m in itertools.product([(FP16, FP16), (BF16, FP16), (BF16, BF16)], [1, 40]):
        if scale_dtype == FP16 or kind.layout != "exl2":
            call = matmul_with(kind(448, 200, 64, "cpu", scale_dtype), m, dtype)
            call.verify()


@kinds.each_kind(EACH_DECODER)
def test_each_weight_is_decoded_exactly(kernels, kind):
    layer = kind(256, 136, 64, "cpu")
    identity = torch.eye(256, dtype=BF16)
    expected = layer.dense.float().to(BF16)
    assert_same(layer(identity), expected)
    assert_same(torch.cat([layer(row[None]) for row in identity[::7]]), expected[::7])


@kinds.each_kind(kinds.only("gemm", "gemv", "decode", "gptq", "act-order"))
def test_through_torchs_dense_matmul(kernels, monkeypatch, kind):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", True)
    monkeypatch.setattr(cpu.module, "multiply", None)
    monkeypatch.setattr("kernels_py._ops.cpu_matmul._SLAB_WEIGHTS", 256 * 320 // torch.get_num_threads())
    layer = kind(320, 408, 64, "cpu")
    assert_same(layer(torch.eye(320, dtype=BF16)[200:]), layer.dense.float().to(BF16)[200:])
    call = matmul_with(layer, 32, BF16)
    call.verify()


@kinds.each_kind(kinds.only("exl2", "fp8", "nvfp4"))
def test_matrices_that_may_hold_few_distinct_weights_are_never_rounded(kernels, monkeypatch, kind):
    layer = kind(256, 256, 256, "cpu")
    x = layer.normal(64, BF16)
    expected = layer(x)
    monkeypatch.setattr(cpu, "multiplies_bfloat16", True)
    assert_same(layer(x), expected)


def test_a_bias_through_torchs_dense_matmul_is_added_before_rounding(kernels, monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", True)
    layer = Layer(256, 200, 64, "cpu", exact=True)
    x, bias = layer.small_integers(32, BF16), torch.randint(-99, 99, [200]).to(BF16)
    assert_same(awq_gemm(x, *layer.packed, bias), (x.double() @ layer.dense + bias).to(BF16))


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_16_bit_scale(kernels, dtype):
    scales = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    ones, zeros = (
        torch.full([1, 2**13], 0x11111111, dtype=torch.int32),
        torch.zeros(1, 2**13, dtype=torch.int32),
    )
    got, is_finite = awq_gemm(torch.ones(1, 1, dtype=dtype), ones, scales, zeros), scales.isfinite()
    assert torch.equal(got[is_finite], scales[is_finite])
    assert not got[~is_finite].isfinite().any()


@pytest.mark.parametrize("m", [1, 7])
def test_fusions(kernels, m):
    layer = Layer(192, 200, 64, "cpu", exact=True)
    call = Fused(layer, m)
    call.verify()
    x, bias = call["x"], call["bias"]
    for number, gate in (1, "silu"), (2, "gelu_tanh"):
        assert_gated(awq_gemm(x, *layer.packed, bias, None, number), x.double() @ layer.dense + bias, gate)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("m", [1, 300])
def test_the_output_may_overlap_each_input(kernels, monkeypatch, m, is_dense):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", is_dense)
    layer = kinds.Gptq(264, 264, 128, "cpu", exact=True)
    qweight, qzeros, scales = layer.packed
    for has_residual in False, True:
        memory = layer.small_integers(m + 2, BF16)
        x, bias, residual = memory[:m], memory[1], memory[2:] if has_residual else None
        expected = (x.double() @ layer.dense + bias + (residual if has_residual else 0)).to(BF16)
        out = memory[:m] if m == 1 else memory[1:-1]
        gptq_gemm(x, qweight, scales, qzeros, 128, None, out, bias, residual)
        assert_same(out, expected)


def test_strided_operands(kernels):
    layer = kinds.Gptq(256, 136, 128, "cpu", exact=True)
    qweight, qzeros, scales = (each.T.contiguous().T for each in layer.packed)
    x, out = layer.small_integers(5).T.contiguous().T, torch.zeros(136, 10, dtype=FP16).T[::2]
    bias, residual = torch.ones(1, dtype=FP16).expand(136), torch.arange(136).half().expand(5, -1)
    gptq_gemm(x, qweight, scales, qzeros, 128, None, out, bias, residual)
    assert torch.equal(out, (x.double() @ layer.dense + bias + residual).half())


def test_an_outlier_at_a_zero_weight_changes_nothing(kernels):
    layer = Layer(256, 136, 128, "cpu")
    x, is_zero = layer.normal(1), layer.dense[5] == 0
    x[0, 5] = 0
    without = layer(x)
    x[0, 5] = 60000
    assert is_zero.any()
    assert torch.equal(layer(x)[0, is_zero], without[0, is_zero])


@pytest.mark.parametrize("layout", SAMPLES)
def test_threads_and_flushing_subnormals_change_no_bit(kernels, layout):
    sample = SAMPLES[layout](Weights(512, 1160, 128, torch.device("cpu")))
    matmul, x, threads = (
        sample.bind_as_a_client(*sample.tensors),
        torch.randn(9, 512).half(),
        torch.get_num_threads(),
    )
    results = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            torch.set_flush_denormal(count == 3)
            results.append([matmul(x[:1]), matmul(x)])
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
    assert_same(*results)


def test_a_wrong_exl2_table_reads_nothing_outside_the_tensors(kernels):
    words, out = torch.zeros(4, 64, dtype=torch.int32), torch.empty(1, 64, dtype=FP16)
    chunks = torch.tensor([[2**31 - 1, 2**31 - 1, 99, 0], [-5, -5, -5, 0]] * 2, dtype=torch.int32)
    sources = torch.arange(128, dtype=torch.int32) * 2**23
    exl2_gemm(torch.ones(1, 128).half(), words, words[:1, :8], chunks, sources, 4, 32, 0, out)
    assert not out.any()


@pytest.mark.parametrize(("kind", "shape"), [(Layer, (64, 24, 32)), (kinds.Gemv, (96, 64, 24))])
def test_what_no_kernel_takes_is_still_right(kind, shape):
    assert cpu.instruction_set_for(kind.layout, *shape) is None
    layer = kind(*shape, "cpu", exact=True)
    assert_same(layer(x := layer.small_integers(3)), layer.expected(x))


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 80), (BF16, 64)])
@pytest.mark.parametrize("tokens", [1, 5])
def test_attention_around_the_end_of_a_ring(kernels, monkeypatch, dtype, size, tokens):
    monkeypatch.setattr("kernels_py._ops.ring_attention.attend", None)
    RingStep("cpu", dtype, [0, 98, 307], tokens=tokens, room=100, size=size, heads=(6, 2)).verify()
