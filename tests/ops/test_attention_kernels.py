"""The attention and copy kernels in graphs, on streams, and far into memory."""

import pytest
import torch

import awq_ft_ext
import kernels_py
from attention_cases import (
    KERNELS,
    Fp8,
    Plain,
    Ring,
    each_cache,
    each_kernel,
    fp8_codes,
    fp8_values,
    same_bits,
)
from kernels_py._ops.copy_kv import copy_kv
from support import FP16, LONG_WAIT_CYCLES

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@each_cache
@each_kernel
def test_one_graph_serves_every_step(kind, dtype, size):
    """The samples start idle, start empty, cross a tile's edge, pass the end of the cache, and jump about."""
    lengths = [-3, 0, 110, 4080, 0]
    case = kind(GPU, dtype, size=size, room=4100, lengths=lengths, alibi=True, poisoned=False)
    graph, out = captured(case.run)
    for step in range(40):
        for name in ["q", *(["k", "v"] if kind is Ring else [])]:
            getattr(case, name).normal_()
        before = case.snapshot()
        graph.replay()
        case.verify(out, before, step)
        case.lengths += 1
        case.lengths[4] = step * 1237 % 5000


@each_cache
@pytest.mark.parametrize(("dtype", "size"), [*KERNELS.values(), (FP16, 256)], ids=str)
def test_more_blocks_than_the_gpu_holds(kind, dtype, size):
    """Blocks then have fewer warps, and a context is split or not by how full the last wave would be."""
    sms = torch.cuda.get_device_properties(GPU).multi_processor_count
    for batch in sms // 2 + 6, sms + 4, 2 * sms:
        lengths = [2500 - 97 * sample % 2500 for sample in range(batch)]
        kind(GPU, dtype, size=size, heads=(3, 1), room=2500, lengths=lengths, alibi=True).check()


def assert_replays_match(chain, reset):
    """`chain(between)` calls `between` after each kernel and returns results. `reset` poisons its scratch."""
    reset()
    expected = torch.stack(chain(torch.cuda.synchronize))
    graph, results = captured(lambda: chain(lambda: None))
    matches = []
    for _ in range(20):
        reset()
        for tensor in results:
            tensor.fill_(float("nan"))
        graph.replay()
        matches.append((torch.stack(results) == expected).all())
    assert torch.stack(matches).all()


@each_kernel
@pytest.mark.parametrize("room", [30, 3000])
def test_a_step_waits_for_the_step_before(dtype, size, room):
    """Each takes its token from the last result, and reads the cache entry that the last one wrote."""
    case = Ring(GPU, dtype, size=size, heads=(4, 4), room=room, timestep=room - 8, alibi=True)
    caches = case.k_cache.clone(), case.v_cache.clone()

    def chain(between):
        results = [case.q]
        for timestep in range(room - 8, room + 4):
            token = [results[-1]] * 3
            results.append(
                awq_ft_ext.single_query_attention(*token, *caches, None, case.slopes, timestep, size)
            )
            between()
        return results[1:]

    assert_replays_match(chain, lambda: (caches[0].copy_(case.k_cache), caches[1].copy_(case.v_cache)))


@each_kernel
def test_lengths_are_read_after_the_kernel_that_writes_them(dtype, size):
    """A block's early guess at them must steer only its prefetch."""
    case = Plain(GPU, dtype, size=size, room=3000, batch=4, poisoned=False)
    sources = torch.randint(3000, (8, 2, 1, 1, 1, 4), dtype=torch.int32, device=GPU)
    lengths = torch.empty_like(sources[0])

    def chain(between):
        results = []
        for source in sources:
            copy_kv(*source.view(torch.float32), *lengths.view(torch.float32))
            between()
            results.append(
                kernels_py.decode_attention(case.q, case.keys, case.values, lengths=lengths[0].flatten())
            )
            between()
        return results

    assert_replays_match(chain, lengths.zero_)


@each_kernel
@pytest.mark.parametrize("stored", [None, torch.uint8], ids=["plain", "fp8"])
def test_attention_and_copies_wait_for_each_other(dtype, size, stored):
    """The cache is rewritten straight after each read, and its first row is the last result."""
    sources = torch.randn(6, 2, 2, 4, 1500, size, device=GPU).to(dtype)
    cache = torch.empty_like(sources[0], dtype=stored)
    q = torch.randn(2, 4, size, device=GPU).to(dtype)

    def chain(between):
        results = [q]
        for source in sources:
            copy_kv(*source, *cache)
            between()
            results.append(kernels_py.decode_attention(results[-1], *cache, scale=1.0))
            between()
            copy_kv(*[results[-1][:, :, None]] * 2, *cache[:, :, :, :1])
            between()
            results.append(kernels_py.decode_attention(q, *cache, scale=1.0))
            between()
        return results[1:]

    assert_replays_match(chain, lambda: cache.view(torch.uint8).fill_(255))


def test_a_cache_grows_and_restores_on_a_side_stream():
    source = torch.randn(2, 2, 3, 400, 64, device=GPU).half()
    late, side = torch.zeros_like(source), torch.cuda.Stream()

    def fill():
        cache = kernels_py.KVCache(fp8=True)
        for piece in late.split(100, 3):
            cache.append(*piece)
        return cache.restore()

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        fill()
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        late.copy_(source)
        restored = fill()
        assert not side.query()
    side.synchronize()
    assert torch.equal(torch.stack(restored).double(), fp8_values(fp8_codes(source)))


def test_fp8_never_expands_in_memory():
    case = Fp8(GPU, size=128, batch=4, heads=(32, 8), room=8192)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    case.run()
    assert torch.cuda.max_memory_allocated() - before < case.keys.nbytes / 4


def far_apart(tensor, axis):
    """A copy whose last index along `axis` starts more than 2^31 elements in."""
    inner = tensor.select(axis, 0).contiguous()
    stride = 64 * (2**25 // (tensor.shape[axis] - 1) + 1)
    strides = list(inner.stride())
    strides.insert(axis % tensor.dim(), stride)
    buffer = tensor.new_empty(stride * (tensor.shape[axis] - 1) + inner.numel())
    return buffer.as_strided(tensor.shape, strides).copy_(tensor)


@each_cache
@pytest.mark.parametrize("size", [64, 24], ids=["tensor-cores", "portable"])
@pytest.mark.usefixtures("roomy_gpu")
def test_attention_past_2_to_the_31_elements(kind, size):
    spread = [(kind.caches, 0), (kind.caches, 1), (kind.caches, -2), (["q"], 0), (["q"], 1)]
    spread += [(["k_cache"], 2), (["k", "v"], 0), (["k", "v"], 1)] if kind is Ring else []
    for names, axis in spread:
        case = kind(GPU, size=size, batch=3, room=600)
        before = case.snapshot()
        case.change(lambda tensor, axis=axis: far_apart(tensor, axis), *names)
        out = case.run()
        case.change(torch.Tensor.contiguous, *names)
        case.verify(out, before, f"{names} along {axis}")


@pytest.mark.parametrize("size", [32, 7])
@pytest.mark.usefixtures("roomy_gpu")
def test_copies_with_offsets_past_2_to_the_31(size):
    x = torch.randn(3, 2, 5, size, device=GPU).half()
    codes = fp8_codes(x)
    for source, expected in (x, x), (x, codes), (codes, fp8_values(codes).half()):
        for axis in range(4):
            outputs = far_apart(torch.zeros_like(expected), axis), torch.zeros_like(expected)
            copy_kv(source, far_apart(source, axis), *outputs)
            assert all(same_bits(output, expected) for output in outputs), axis
            del outputs


@pytest.mark.usefixtures("roomy_gpu")
def test_a_copy_of_more_than_2_to_the_31_elements():
    block = torch.randn(1, 2, 1009, 128, device=GPU, dtype=FP16)
    source, cache = block.expand(8400, -1, -1, -1), kernels_py.KVCache(fp8=True, capacity=1009)
    assert source.numel() > 2**31
    cache.append(source, source)
    for stored in cache.keys, cache.values:
        assert torch.equal(stored, fp8_codes(block).expand_as(stored))
