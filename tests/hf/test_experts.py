"""The experts module: which formats share grouped GEMMs, under any routing, and what it launches."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoints import (
    GROUP,
    LOGIT_ERRORS,
    assert_is_twin,
    assert_same_tensors,
    assert_saves_what_it_read,
    edit_config,
    gptq,
    make_pair,
    ops_called,
    random_layer,
    read_tensors,
    token_errors,
    write_tensors,
)
from generating import padded_prompt, turn
from kernels_py import load_model
from kernels_py._formats import stacks
from kernels_py._hf.decode.explain import explain
from kernels_py._hf.decode.obstacles import RefusingHostReads
from kernels_py._hf.modules import experts as experts_module
from other_formats import KINDS, Kind, gptq_layer
from support import BF16, FP16, Recorder, assert_same, compile_whole, forbidding_syncs, relative_error

EXPERTS, TOP, WIDTH = 6, 2, 128
STEM = "model.layers.0.mlp.experts"
SILU, GELU_TANH = 1, 2


def moe(folder, kind, **options):
    return make_pair(folder, kind, "qwen3_moe", num_experts=EXPERTS, **options)


def by_rules(folder, rules, **options):
    """GPTQ in 4 bits and groups of 32, but for the layers that a pattern gives other settings."""

    def layer(name, k, n, order):
        rule = next((rule for pattern, rule in rules.items() if re.search(pattern, name)), {})
        if "bits" in rule:
            return gptq_layer(rule["bits"], 1, False, name, k, n, order)
        return random_layer("gptq", k, n, rule.get("group_size", GROUP), FP16, order)

    config = gptq(dynamic={f".*{pattern}.*": rule for pattern, rule in rules.items()})
    return moe(folder, Kind(config, layer), **options)


def uneven_layer(name, k, n, order):
    """Each layer has other sizes of groups, and its last group has no rows."""
    tensors, _ = random_layer("gptq", k, n, GROUP, FP16, order)
    g_idx = (torch.rand(k) ** 3 * (k // GROUP - 1)).long()
    shifts = torch.arange(0, 32, 4)
    codes = (tensors["qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros = ((tensors["qzeros"][..., None] >> shifts).flatten(1) + 1) & 15
    return tensors | {"g_idx": g_idx.int()}, (codes - zeros[g_idx]) * tensors["scales"][g_idx].double()


def with_other_offsets(folder):
    """One expert's are not those of any zero point."""
    pair, name = moe(folder, "awq_gemv_fast"), f"{STEM}.3.up_proj"
    packed, dense = map(read_tensors, pair)
    offsets = packed[f"{name}.qzeros"]
    moved = offsets[0] + packed[f"{name}.scales"][0] / 2
    dense[f"{name}.weight"][:, :GROUP] += (moved.float() - offsets[0].float())[:, None]
    offsets[0] = moved
    write_tensors(pair.packed, packed)
    write_tensors(pair.dense, dense)
    return pair


def leaving_dense(pattern):
    return partial(moe, kind="gptq", group_size=lambda name: None if re.search(pattern, name) else GROUP)


def with_groups_of_128(folder):
    """Its shapes are those that every main loop takes."""
    pair = moe(folder, "gptq", group_size=lambda _: 128, moe_intermediate_size=256)
    edit_config(pair.packed, quantization_config=gptq(group_size=128))
    return pair


CASES = {  # with the gate of each grouped GEMM
    "awq": (partial(moe, kind="awq"), [SILU, 0]),
    "groups of 128": (with_groups_of_128, [SILU, 0]),
    "bf16": (partial(moe, kind="compressed", dtype=BF16), [SILU, 0]),
    "gelu_tanh": (partial(moe, kind="awq", hidden_act="gelu_pytorch_tanh"), [GELU_TANH, 0]),
    "gelu": (partial(moe, kind="awq", hidden_act="gelu"), [0, 0]),
    "gemv": (partial(moe, kind="awq_gemv"), [SILU, 0]),
    "gemv_fast": (partial(moe, kind="awq_gemv_fast"), [SILU, 0]),
    "act-order": (partial(moe, kind="act_order"), [SILU, 0]),
    "an order for each part": (partial(moe, kind="compressed_act_order", shares_order=False), [0, 0, 0]),
    "short last group": (partial(moe, kind="gptq", moe_intermediate_size=72), [SILU, 0]),
    "act-order, short last group": (partial(moe, kind="act_order", moe_intermediate_size=72), [SILU, 0]),
    "uneven groups": (partial(moe, kind=Kind(gptq(desc_act=True), uneven_layer)), [0, 0, 0]),
    "act-order in 8 bits": (partial(moe, kind=KINDS["act_order-8"]), [SILU, 0]),
    "3 bits": (partial(moe, kind=KINDS["gptq-3"]), [SILU, 0]),
    "fp8": (partial(moe, kind=KINDS["fp8"]), [SILU, 0]),
    "nvfp4": (partial(moe, kind=KINDS["nvfp4"], moe_intermediate_size=96), [SILU, 0]),
    "gate and up differ": (partial(by_rules, rules={"up_proj": {"bits": 8}}), [0, 0, 0]),
    "experts differ": (
        partial(by_rules, rules={r"experts\.[14]\.": {"bits": 8}, r"experts\.2\.down": {"group_size": 64}}),
        [SILU, 0] * 3,
    ),
    "one is dense": (leaving_dense(r"experts\.0\.up"), [SILU, 0]),
    "one has other offsets": (with_other_offsets, [SILU, 0]),
}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    """Nobody changes these files."""
    made = {}

    def pair(case):
        if case not in made:
            torch.manual_seed(0)
            made[case] = CASES[case][0](tmp_path_factory.mktemp("experts"))
        return made[case]

    return pair


def experts_of(model):
    return model.get_submodule(STEM)


def routings():
    """The ids of each. They need not differ within a token."""
    yield torch.rand(1, EXPERTS).topk(TOP).indices
    yield torch.rand(37, EXPERTS).topk(TOP).indices
    yield torch.full((150, TOP), EXPERTS - 1)
    yield torch.zeros(17, TOP, dtype=torch.long)
    yield (torch.rand(300, EXPERTS) * torch.tensor([0, 9, 0, 1, 1, 0.5])).topk(TOP).indices
    yield torch.tensor([[1, EXPERTS], [EXPERTS, 3], [0, 2]])  # transformers' number for no expert


def inputs_for(ids, device, dtype=FP16):
    x, shares = torch.randn(len(ids), WIDTH).to(dtype), torch.rand(ids.shape) + 0.25
    return [each.to(device) for each in (x, ids, shares)]


@torch.no_grad()
def assert_is_dense(got, twin, x, ids, shares):
    """For each token, since a norm over all would hide one wrong slot."""
    x, ids, shares = x.cpu().float(), ids.cpu(), shares.cpu()
    expected = twin(x, ids.clamp(max=EXPERTS - 1), shares * (ids < EXPERTS))
    assert got.shape == expected.shape
    assert token_errors(got.cpu().float(), expected).max() < LOGIT_ERRORS[got.dtype] / 2


def gates_of(call):
    """The dispatcher leaves out a last argument that has its default."""
    with Recorder() as recorder, torch.no_grad():
        call()
    grouped = [arguments for op, arguments in recorder.calls if "grouped_gemm" in op.name()]
    return [0 if isinstance(arguments[-1], bool) else arguments[-1] for arguments in grouped]


@each_case
@torch.no_grad()
def test_it_is_its_twin_under_any_routing_and_never_waits(pair_of, device, case):
    model, twin = load_model(pair_of(case).packed, device=device), experts_of(pair_of(case).twin())
    experts = experts_of(model)
    for ids in routings():
        inputs = inputs_for(ids, device, model.dtype)
        first = experts(*inputs)
        assert_is_dense(first, twin, *inputs)
        with forbidding_syncs(device):
            second = experts(*inputs)
        assert_same(second, first)
    with RefusingHostReads(model.device):
        experts(*inputs)
    assert gates_of(partial(experts, *inputs)) == CASES[case][1]
    assert experts(*(each[:0] for each in inputs)).shape == (0, WIDTH)


@each_case
def test_it_saves_what_it_read(pair_of, device, case):
    assert_saves_what_it_read(load_model(pair_of(case).packed, device=device), pair_of(case))


@pytest.mark.gpu
@each_case
@torch.no_grad()
def test_a_graph_follows_the_routing(pair_of, case):
    model = load_model(pair_of(case).packed, device="cuda")
    experts, graph = experts_of(model), torch.cuda.CUDAGraph()
    x, ids, shares = inputs_for(torch.rand(150, EXPERTS).topk(TOP).indices, "cuda", model.dtype)
    experts(x, ids, shares)
    with torch.cuda.graph(graph):
        replayed = experts(x, ids, shares)
    for other in torch.full_like(ids, 3), torch.randint_like(ids, EXPERTS), torch.randint_like(ids, 2):
        ids.copy_(other)
        graph.replay()
        assert_same(replayed, experts(x, ids, shares))


@each_case
def test_gradients_reach_x_and_the_shares(pair_of, device, case):
    model, ids = load_model(pair_of(case).packed, device=device), torch.rand(20, EXPERTS).topk(TOP).indices
    x, _, shares = inputs_for(ids, "cpu", model.dtype)
    upstream, gradients = torch.randn(x.shape), []
    for each in model, pair_of(case).twin():
        own = [
            t.to(each.device, dtype, copy=True).requires_grad_()
            for t, dtype in ((x, each.dtype), (shares, None))
        ]
        y = experts_of(each)(own[0], ids.to(each.device), own[1])
        gradients.append([t.cpu() for t in torch.autograd.grad(y, own, upstream.to(y))])
    for got, expected in zip(*gradients, strict=True):
        assert relative_error(got, expected) < LOGIT_ERRORS[model.dtype]


@pytest.mark.parametrize("case", ["awq", "act-order", "experts differ", "one is dense"])
def test_the_decode_loop_takes_them(pair_of, device, counts, case):
    model = load_model(pair_of(case).packed, device=device)
    turn(model, pair_of(case).twin(device), padded_prompt(device), share=0.75)
    assert counts["steps"]


def test_the_decode_loop_gates_in_the_matmul(pair_of):
    model = load_model(pair_of("awq").packed, device="cpu")
    generate = partial(model.generate, **padded_prompt("cpu"), max_new_tokens=3)
    generate()
    with Recorder() as recorder:
        generate()
    assert "topk_softmax" in ops_called(recorder)
    assert gates_of(generate) == [SILU, 0] * 3


class Launches(TorchDispatchMode):
    """Every op that is neither a view nor a bare allocation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name().partition("::")[2])
        return op(*args, **kwargs or {})


@torch.no_grad()
def test_nothing_comes_between_its_four_kernels(pair_of, device):
    experts = experts_of(load_model(pair_of("awq").packed, device=device))
    inputs = inputs_for(torch.rand(40, EXPERTS).topk(TOP).indices, device)
    with Launches() as launches:
        experts(*inputs)
    assert launches.names == ["moe_align", "awq_grouped_gemm", "awq_grouped_gemm", "sum_slots"]


@torch.no_grad()
def test_the_gate_follows_the_activation(pair_of, device):
    pair = pair_of("awq")
    experts, twin = experts_of(load_model(pair.packed, device=device)), experts_of(pair.twin())
    inputs = inputs_for(torch.rand(9, EXPERTS).topk(TOP).indices, device)

    def expect(gate):
        assert gates_of(partial(experts, *inputs)) == [gate, 0]
        assert_is_dense(experts(*inputs), twin, *inputs)

    with (
        experts.act_fn.register_forward_hook(lambda _, __, y: -y),
        twin.act_fn.register_forward_hook(lambda _, __, y: -y),
    ):
        expect(0)
    expect(SILU)
    experts.act_fn = twin.act_fn = nn.ReLU()
    expect(0)


def test_a_changed_setting_of_the_activation_drops_the_gate(pair_of):
    experts = experts_of(load_model(pair_of("gelu_tanh").packed, device="cpu"))
    experts.act_fn.act = torch.relu
    assert gates_of(partial(experts, *inputs_for(torch.tensor([[0, 1]]), "cpu"))) == [0, 0]


@each_case
@torch.no_grad()
def test_other_weights_load_in_place(pair_of, tmp_path, device, case):
    torch.manual_seed(1)
    model, other = load_model(pair_of(case).packed, device=device), CASES[case][0](tmp_path)
    experts, state = experts_of(model), load_model(other.packed, device="cpu").state_dict()
    addresses = [tensor.data_ptr() for tensor in experts.teams.buffers()]
    model.load_state_dict(state)
    inputs = inputs_for(torch.rand(37, EXPERTS).topk(TOP).indices, device, model.dtype)
    assert_is_dense(experts(*inputs), experts_of(other.twin()), *inputs)
    assert_same_tensors({key: tensor.cpu() for key, tensor in model.state_dict().items()}, state)
    if case != "uneven groups":  # whose padding may no longer fit
        assert [tensor.data_ptr() for tensor in experts.teams.buffers()] == addresses


@torch.no_grad()
def test_a_new_order_for_one_gate_makes_a_second_team(tmp_path, device):
    pair, key = moe(tmp_path, "gptq"), f"{STEM}.2.gate_proj"
    model, (packed, dense) = load_model(pair.packed, device=device), map(read_tensors, pair)
    tensors, weight = random_layer("act_order", WIDTH, WIDTH, GROUP, FP16, torch.randperm(WIDTH))
    changes = {f"{key}.{name}": tensor for name, tensor in tensors.items()}
    model.load_state_dict(changes, strict=False)
    write_tensors(pair.packed, packed | changes)
    write_tensors(pair.dense, dense | {f"{key}.weight": weight.T.float()})
    inputs = inputs_for(torch.rand(37, EXPERTS).topk(TOP).indices, device)
    assert_is_dense(experts_of(model)(*inputs), experts_of(pair.twin()), *inputs)
    assert gates_of(partial(experts_of(model), *inputs)) == [SILU, 0, 0, 0, 0]
    assert_saves_what_it_read(model, pair)


def test_padding_that_is_not_zero_is_saved(tmp_path):
    pair = moe(tmp_path, "awq_gemv")
    packed = read_tensors(pair.packed)
    packed[f"{STEM}.1.up_proj.scales"][:, -1] = 3
    write_tensors(pair.packed, packed)
    assert_saves_what_it_read(load_model(pair.packed, device="cpu"), pair)


@pytest.mark.parametrize("case", ["awq", "fp8"])
def test_experts_are_interleaved_in_several_passes(pair_of, monkeypatch, case):
    expected = experts_of(load_model(pair_of(case).packed, device="cpu"))
    monkeypatch.setattr(stacks, "_WEIGHTS_PER_PASS", 4 * 4 * WIDTH * 2 * WIDTH)  # of four experts, and of two
    got = experts_of(load_model(pair_of(case).packed, device="cpu"))
    assert_same_tensors(dict(got.teams.named_buffers()), dict(expected.teams.named_buffers()))


def test_more_experts_than_one_sort_takes_make_several_teams(pair_of, device, monkeypatch):
    monkeypatch.setattr(experts_module, "MAX_EXPERTS", 4)
    model = load_model(pair_of("awq").packed, device=device)
    assert [team.members for team in experts_of(model).teams] == [(0, 1, 2, 3), (4, 5)]
    assert_is_twin(model, pair_of("awq"))


@torch.no_grad()
def test_many_dense_experts_take_turns_beside_the_team(tmp_path, device):
    pair = leaving_dense(r"experts\.[015]\.")(tmp_path)
    experts, twin = experts_of(load_model(pair.packed, device=device)), experts_of(pair.twin())
    for ids in routings():
        inputs = inputs_for(ids, device)
        assert_is_dense(experts(*inputs), twin, *inputs)
    assert gates_of(partial(experts, *inputs)) == [SILU, 0]


def test_a_dense_projection_gets_its_gradient(pair_of):
    experts = experts_of(load_model(pair_of("one is dense").packed, device="cpu")).requires_grad_()
    experts(*inputs_for(torch.tensor([[0, 1]]), "cpu")).sum().backward()
    assert experts.get_parameter("0.up_proj.weight").grad.any()


@pytest.mark.parametrize("case", ["awq", "act-order", "experts differ"])
@torch.no_grad()
def test_a_copy_may_move_and_change_its_dtype(pair_of, device, case):
    experts = copy.deepcopy(experts_of(load_model(pair_of(case).packed, device="cpu"))).to(device, BF16)
    inputs = inputs_for(torch.rand(9, EXPERTS).topk(TOP).indices, device, BF16)
    assert gates_of(partial(experts, *inputs)) == CASES[case][1]
    assert_is_dense(experts(*inputs), experts_of(pair_of(case).twin()), *inputs)


@pytest.mark.parametrize("case", ["awq", "act-order", "experts differ", "one is dense"])
@torch.no_grad()
def test_it_compiles_as_one_graph(pair_of, case):
    model = load_model(pair_of(case).packed, device="cpu")
    inputs = inputs_for(torch.rand(9, EXPERTS).topk(TOP).indices, "cpu")
    assert_same(compile_whole(experts_of(model), model.device)(*inputs), experts_of(model)(*inputs))


def test_info_counts_the_layers_of_each_width(tmp_path):
    model = load_model(by_rules(tmp_path, {"down_proj": {"bits": 8}}).packed, device="cpu")
    expected = "16 of 4 bits, in the gptq layout; 6 of 8 bits, in the int8 layout"
    assert dict(explain(model))["packed layers"] == expected
