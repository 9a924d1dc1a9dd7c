"""The functions of calls.py under torch's modes, its checks of custom ops, and its compiler."""

import pytest
import torch

from calls import (
    Align,
    Experts,
    Grouped,
    Mixture,
    Norm,
    Rotary,
    TopK,
    bits_of,
    copied,
    each_sample,
    skewed_ids,
)
from support import BF16, FP16, Recorder, assert_same, compile_whole, each_route, forbidding_syncs


def assert_repeats(call, times):
    first, *others = (torch.cat([*map(bits_of, call.run(call.fresh()))]) for _ in range(times))
    assert (torch.stack(others) == first).all()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda device: Norm(device, (40, 8192), torch.float32), id="norm"),
        pytest.param(lambda device: Norm(device, (2, 70001), torch.float32), id="wide-norm"),
        pytest.param(lambda device: TopK(device, 200, 512, 8), id="topk"),
        pytest.param(lambda device: Align(device, skewed_ids(3000, 8, 64), 64), id="align"),
    ],
)
def test_reruns_give_the_same_bits(device, make):
    assert_repeats(make(device), 30 if device.type == "cuda" else 3)


@each_route
def test_reruns_of_the_grouped_product_give_the_same_bits(route):
    experts = Experts(4, 2048, 64, 128, route.device, exact=False)
    with route.taken_by(experts, FP16):
        for tokens in 1, 90:
            assert_repeats(Grouped(experts, skewed_ids(tokens, 2, 4)), 30 if route.device == "cuda" else 3)


@each_sample
def test_no_call_waits_for_the_device(device, sample):
    call = sample(device)
    arguments = call.fresh()
    with forbidding_syncs(device):
        results = call.run(arguments)
    call.check(results, **call.arguments)


@each_sample
def test_opcheck(device, sample):
    call = sample(device)
    with Recorder() as recorder:
        call.run(call.fresh())
    [(op, arguments)] = recorder.calls
    assert op is getattr(torch.ops.awq_kernels, call.op).default
    torch.library.opcheck(op, [each.clone() if torch.is_tensor(each) else each for each in arguments])


@each_sample
def test_compiles_as_one_graph(device, sample):
    compiled = compile_whole(lambda function, *arguments: function(*arguments), device)
    for tokens in 2, 9, 40:
        call = sample(device, tokens)
        arguments = copied(call.arguments)
        result = compiled(call.function, *arguments.values())
        call.check([arguments[name] for name in call.written] or [result], **call.arguments)


def test_rotating_slices_of_one_projection_compiles(device):
    call = Rotary(device, (5,), (4, 2))

    def rotate(query, key):
        fused = torch.cat([query, key, key], 1)
        call.function(call["positions"], fused[:, :4], fused[:, 4:6], 64, call["cos_sin_cache"])
        return fused

    *results, value = compile_whole(rotate, device)(call["query"], call["key"]).split([4, 2, 2], 1)
    call.check(results, **call.arguments)
    assert_same(value, call["key"])


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_whole_mixture_of_experts(device, is_compiled):
    mixture = Mixture(device)
    forward = compile_whole(mixture.forward, device) if is_compiled else mixture.forward
    for tokens in 3, 50:
        x, logits = mixture.inputs(tokens)
        mixture.check(forward(x, logits), x, logits)


@each_sample
def test_parameters_are_accepted_and_results_never_require_a_gradient(device, sample):
    call = sample(device)
    arguments = copied(call.arguments, lambda t: torch.nn.Parameter(t.clone(), t.is_floating_point()))
    results = call.run(arguments | {name: call[name].clone() for name in call.written})
    assert not any(result.requires_grad for result in results)
    call.check(results, **call.arguments)


@each_sample
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_grad_modes(device, sample, mode):
    made_outside = sample(device)
    with mode():
        sample(device).verify()
        made_outside.verify(
            **{name: made_outside[name] for name in made_outside.arguments.keys() - {*made_outside.written}}
        )


@each_sample
def test_autocast_does_not_round_the_arithmetic(device, sample):
    call = sample(device)
    with torch.autocast(device.type, BF16):
        results = call.run(call.fresh())
    call.check(results, **call.arguments)
