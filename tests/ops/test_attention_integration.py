"""Attention under torch's modes, its checks of custom ops, and its compiler."""

import pytest
import torch

import awq_ft_ext
import kernels_py
from attention_cases import Ring, each_cache, each_kernel, same_bits
from support import FP16, Recorder, compile_whole, forbidding_syncs


@each_cache
@each_kernel
def test_reruns_give_the_same_bits_and_never_wait(device, kind, dtype, size):
    room, times = (5000, 50) if device.type == "cuda" else (100, 3)
    for lengths in None, [room, room // 3]:
        case = kind(device, dtype, size=size, room=room, lengths=lengths, alibi=True)
        with forbidding_syncs(device):
            outputs = torch.stack([case.run() for _ in range(times)])
        assert (outputs == case.check()).all()


@each_cache
@pytest.mark.parametrize("lengths", [None, [3, 20]])
def test_opcheck(device, kind, lengths):
    with Recorder() as recorder:
        kind(device, lengths=lengths, alibi=lengths is not None, poisoned=False).run()
    [(op, arguments)] = recorder.calls
    torch.library.opcheck(op, arguments)


def test_one_compiled_graph_serves_every_later_timestep(device):
    case = Ring(device, room=12, timestep=2, poisoned=False)
    compiled = compile_whole(awq_ft_ext.single_query_attention, device)
    for case.timestep in range(2, 20):
        before = case.snapshot()
        with torch.compiler.set_stance("fail_on_recompile" if case.timestep > 3 else "default"):
            out = compiled(*case.arguments())
        case.verify(out, before, case.timestep)


def test_a_cache_compiles_as_one_graph_while_it_grows(device):
    def step(cache, q, keys, values):
        cache.append(keys, values)
        return cache.attend(q)

    compiled, caches = (
        compile_whole(step, device),
        [kernels_py.KVCache(fp8=True, capacity=6) for _ in range(2)],
    )
    for cache in caches:
        cache.append(*torch.ones(2, 1, 2, 2, 16, dtype=FP16, device=device))
    for _ in range(16):
        tensors = [torch.randn(1, 2, *rest, 16, device=device).half() for rest in ((), (1,), (1,))]
        assert same_bits(compiled(caches[0], *tensors), step(caches[1], *tensors))
    assert caches[0].length == 18
    assert same_bits(caches[0].values, caches[1].values)


@each_cache
def test_parameters_work_and_results_never_require_a_gradient(device, kind):
    case = kind(device, lengths=[5, 31], alibi=True)
    case.change(lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()), *case.tensors())
    assert not case.check().requires_grad


@each_cache
def test_autocast_changes_nothing(device, kind):
    case = kind(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        out = case.run()
    assert same_bits(out, case.check())
