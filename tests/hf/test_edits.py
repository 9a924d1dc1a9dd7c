"""Whatever torch lets a user do to a module takes effect in a loaded model, or raises."""

import contextlib
import copy
import functools
import gc
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.modules import module as torch_module

from checkpoints import (
    LOGIT_ERRORS,
    assert_is_twin,
    assert_same_tensors,
    logits_of,
    make_pair,
    ops_called,
    read_tensors,
    some_tokens,
)
from kernels_py import cuda_graphs, load_model
from support import FP16, Recorder, assert_same, relative_error

BLOCK = "model.layers.0"
FUSED = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.q_norm", "self_attn.k_norm"]
FUSED += ["mlp.gate_proj", "mlp.up_proj", "mlp.act_fn"]


class Negated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return -self.inner(x)


class NegatingInPlace(Negated):
    def forward(self, x):
        return self.inner(x.data.neg_())


def wrap_forward(model, path):
    forward = model.get_submodule(path).forward
    model.get_submodule(path).forward = functools.wraps(forward)(lambda x: -forward(x))


def add_accelerate_hook(model, path):
    hooks = pytest.importorskip("accelerate.hooks")

    class Negating(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    hooks.add_hook_to_module(model.get_submodule(path), Negating())


def add_global_hook(model, path):
    target = model.get_submodule(path)
    return torch_module.register_module_forward_hook(lambda module, _, y: -y if module is target else None)


def add_global_pre_hook(model, path):
    target = model.get_submodule(path)
    return torch_module.register_module_forward_pre_hook(
        lambda module, x: -x[0] if module is target else None
    )


EDITS = {
    "replaced": lambda model, path: model.set_submodule(path, Negated(model.get_submodule(path))),
    "replaced, in place": lambda model, path: model.set_submodule(
        path, NegatingInPlace(model.get_submodule(path))
    ),
    "hook": lambda model, path: model.get_submodule(path).register_forward_hook(lambda _, __, y: -y),
    "pre-hook": lambda model, path: model.get_submodule(path).register_forward_pre_hook(lambda _, x: -x[0]),
    "pre-hook, in place": lambda model, path: model.get_submodule(path).register_forward_pre_hook(
        lambda _, x: x[0].data.neg_()
    ),
    "wrapped": wrap_forward,
    "accelerate": add_accelerate_hook,
    "global hook": add_global_hook,
    "global pre-hook": add_global_pre_hook,
}


def assert_edit_has_its_effect(model, twin, edit):
    before, results = logits_of(twin), []
    for each in model, twin:
        with edit(each) or contextlib.nullcontext(), torch.inference_mode():
            results.append(logits_of(each))
    assert relative_error(before, results[1]) > 4 * LOGIT_ERRORS[FP16]
    assert relative_error(*results) < LOGIT_ERRORS[FP16]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    torch.manual_seed(0)
    return make_pair(tmp_path_factory.mktemp("qwen3"), "awq", "qwen3")


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("path", FUSED)
def test_an_edit_within_a_fused_block(qwen3, device, path, edit):
    model = load_model(qwen3.packed, device=device)
    assert_edit_has_its_effect(model, qwen3.twin(device), lambda each: edit(each, f"{BLOCK}.{path}"))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    ("name", "path"),
    [("gemma2", "self_attn.k_proj"), ("gemma2", "mlp.gate_proj"), ("mixtral", "mlp.experts.act_fn")],
)
def test_an_edit_within_other_blocks(tmp_path, device, name, path, edit):
    pair = make_pair(tmp_path, "awq", name)
    model = load_model(pair.packed, device=device)
    assert_edit_has_its_effect(model, pair.twin(device), lambda each: edit(each, f"{BLOCK}.{path}"))


def swap_gate_and_up(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def borrow_values(model):
    model.model.layers[0].self_attn.v_proj = model.model.layers[1].self_attn.v_proj


def change_sines(_, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos, -sin)}


def negate_sines(_, args, kwargs):
    kwargs["position_embeddings"][1].neg_()


REARRANGEMENTS = {
    "swapped": swap_gate_and_up,
    "borrowed": borrow_values,
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "other sines": lambda model: model.model.layers[0].self_attn.register_forward_pre_hook(
        change_sines, with_kwargs=True
    ),
    "sines in place": lambda model: model.model.layers[0].register_forward_pre_hook(
        negate_sines, with_kwargs=True
    ),
    "half the cosines": lambda model: model.model.rotary_emb.register_forward_hook(
        lambda _, __, pair: pair[0][..., 16:].neg_() is None or None
    ),
}


@pytest.mark.parametrize("edit", REARRANGEMENTS.values(), ids=REARRANGEMENTS)
def test_a_rearranged_block(qwen3, device, edit):
    assert_edit_has_its_effect(load_model(qwen3.packed, device=device), qwen3.twin(device), edit)


@pytest.mark.parametrize(
    "path", ["self_attn", "self_attn.q_norm", "mlp", "mlp.act_fn", "apply_rotary_pos_emb"]
)
def test_a_patch_to_transformers_code_runs(qwen3, monkeypatch, path):
    model, twin = load_model(qwen3.packed, device="cpu"), qwen3.twin()
    before, block = logits_of(twin), twin.model.layers[0]
    is_function = path == "apply_rotary_pos_emb"
    owner, name = (
        (sys.modules[type(block).__module__], path)
        if is_function
        else (type(block.get_submodule(path)), "forward")
    )
    original = getattr(owner, name)

    def negated(*args, **kwargs):
        y = original(*args, **kwargs)
        return (-y[0], y[1]) if isinstance(y, tuple) else -y

    monkeypatch.setattr(owner, name, functools.wraps(original, updated=())(negated))
    assert relative_error(before, logits_of(twin)) > 0.1
    assert relative_error(logits_of(model), logits_of(twin)) < LOGIT_ERRORS[FP16]


@pytest.mark.gpu
def test_layers_move_on_when_the_first_sibling_is_replaced(qwen3):
    model, twin = load_model(qwen3.packed, device="cpu"), qwen3.twin()
    model.model.layers[0].self_attn.q_proj = copy.deepcopy(twin.model.layers[0].self_attn.q_proj).half()
    assert_is_twin(model.cuda(), qwen3)


@pytest.mark.parametrize("path", FUSED)
def test_an_output_that_a_hook_keeps_stays_as_it_was(qwen3, device, path):
    model, kept = load_model(qwen3.packed, device=device), []
    model.get_submodule(f"{BLOCK}.{path}").register_forward_hook(lambda _, __, y: kept.extend([y, y.clone()]))
    logits_of(model)
    assert_same(*kept)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sibling_never_gives_the_result_for_an_earlier_input(qwen3, device, mode):
    attention = load_model(qwen3.packed, device=device).model.layers[0].self_attn
    with mode():
        x = torch.randn(3, 128, device=device).half()
        expected = attention.k_proj(2 * x)
        attention.q_proj(x)
        x.data.mul_(2)
        assert_same(attention.k_proj(x), expected)


MODELS = [
    ("awq", "qwen2"),
    ("act_order", "qwen2"),
    ("exl2", "llama"),
    ("compressed", "mixtral"),
    ("act_order", "mixtral"),
]


@pytest.mark.parametrize(("kind", "name"), MODELS)
def test_copying_into_the_state_dict_reaches_the_packed_layers(tmp_path, device, kind, name):
    first, second = (make_pair(tmp_path / each, kind, name) for each in "ab")
    model, source = (
        load_model(first.packed, device=device),
        load_model(second.packed, device="cpu").state_dict(),
    )
    for key, tensor in model.state_dict().items():
        tensor.copy_(source[key])
    assert_is_twin(model, second)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), read_tensors(second.packed))


@pytest.mark.parametrize(("kind", "name"), MODELS)
def test_loading_keeps_every_buffers_address(tmp_path, kind, name):
    first, second = (make_pair(tmp_path / each, kind, name) for each in "ab")
    model = load_model(first.packed, device="cpu")
    before = list(model.buffers())
    model.load_state_dict(load_model(second.packed, device="cpu").state_dict())
    assert [each.data_ptr() for each in model.buffers()] == [each.data_ptr() for each in before]
    assert_is_twin(model, second)


def capture(model):
    tokens = some_tokens("cuda")
    block, x = model.model.layers[0], model.model.embed_tokens(tokens)

    def run():
        return [block.mlp(x), *(getattr(block.self_attn, f"{each}_proj")(x) for each in "qkvo")]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = run()
    return graph, outputs, run


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "name"), MODELS[:4])
@torch.no_grad()
def test_a_graph_replays_with_weights_that_were_loaded_later(tmp_path, kind, name):
    first, second = (make_pair(tmp_path / each, kind, name) for each in "ab")
    model = load_model(first.packed, device="cuda")
    graph, outputs, run = capture(model)
    before = run()
    model.load_state_dict(load_model(second.packed, device="cpu").state_dict())
    gc.collect()
    graph.replay()
    for got, expected, old in zip(outputs, run(), before, strict=True):
        assert_same(got, expected)
        assert relative_error(got, old) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mixtral"])
@torch.no_grad()
def test_weights_that_a_graph_could_not_follow_are_refused(tmp_path, name):
    first, second = make_pair(tmp_path / "a", "gptq", name), make_pair(tmp_path / "b", "act_order", name)
    model, state = (
        load_model(first.packed, device="cuda"),
        load_model(second.packed, device="cpu").state_dict(),
    )
    capture(model)
    with pytest.raises(RuntimeError, match="a CUDA graph has captured this layer"):
        model.load_state_dict({key: tensor for key, tensor in state.items() if ".mlp." in key}, strict=False)
    (fresh := copy.deepcopy(model)).load_state_dict(state)
    assert_is_twin(fresh, second)


@pytest.mark.gpu
def test_hooks_see_every_step_within_cuda_graphs(qwen3):
    model, seen = load_model(qwen3.packed, device="cuda"), []
    model.model.layers[1].register_forward_hook(lambda *_: seen.append(1))
    with cuda_graphs(model):
        model.generate(some_tokens("cuda"), max_new_tokens=9, do_sample=False, cache_implementation="static")
    assert len(seen) == 9


def test_a_packed_tensor_cannot_be_replaced_unnoticed(qwen3):
    model, key = load_model(qwen3.packed, device="cpu"), f"{BLOCK}.mlp.up_proj.scales"
    scales = 2 * model.state_dict()[key]
    with pytest.raises(RuntimeError, match="scales cannot be replaced; use load_state_dict"):
        functional_call(model, {key: scales}, some_tokens())
    with pytest.raises(RuntimeError, match="weight cannot be replaced"):
        model.model.layers[0].mlp.up_proj.weight = nn.Parameter(torch.zeros(256, 128))
    with pytest.raises(RuntimeError, match="no dense weight to read or change"):
        model.model.layers[0].mlp.up_proj.weight.data = torch.zeros(256, 128).half()
    assert_is_twin(model, qwen3)


def test_state_dict_hooks_of_a_packed_layer_run(qwen3):
    layer = load_model(qwen3.packed, device="cpu").model.layers[0].mlp.up_proj
    scales = layer.state_dict()["scales"].clone()
    layer.register_state_dict_post_hook(lambda _, state, *__: state.update(steps=state.pop("scales")))
    layer.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(scales=2 * state.pop("steps")))
    layer.load_state_dict(layer.state_dict())
    assert_same(layer.state_dict()["steps"].clone(), 2 * scales)


def test_a_changed_bias_is_saved_though_its_file_was_wider(tmp_path):
    model = load_model(make_pair(tmp_path, "compressed", "qwen2", dtype=torch.float32).packed, device="cpu")
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.fill_(3)
    attention.v_proj.bias.data = torch.full([64], 5.0)
    assert_same(attention.v_proj(torch.zeros(128)), torch.full([64], 5.0))
    assert_same(model.state_dict()[f"{BLOCK}.self_attn.k_proj.bias"].clone(), torch.full([64], 3.0))


def test_a_device_hook_with_nothing_to_move_keeps_the_block_fused(qwen3):
    hooks, model = pytest.importorskip("accelerate.hooks"), load_model(qwen3.packed, device="cpu")

    def calls():
        with Recorder() as recorder:
            logits_of(model)
        return ops_called(recorder)

    expected = calls()
    hooks.attach_execution_device_hook(model, "cpu")
    assert calls() == expected


class Halving(Negated):
    def forward(self, *args, **kwargs):
        return tuple(each.mul_(0.5) for each in self.inner(*args, **kwargs))


def negate_in_a_new_list(model):
    model.model.layers = copy.deepcopy(model.model.layers)
    return model.model.layers[0].register_forward_pre_hook(negate_sines, with_kwargs=True)


def negate_the_input_from_a_norm(model):
    attention, seen = model.model.layers[0].self_attn, []
    attention.register_forward_pre_hook(
        lambda _, __, kwargs: seen.append(kwargs["hidden_states"]), with_kwargs=True
    )
    attention.q_norm.register_forward_hook(lambda *_: seen.pop().neg_() is None or None)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.model, "rotary_emb", Halving(model.model.rotary_emb)),
        negate_in_a_new_list,
        negate_the_input_from_a_norm,
    ],
)
def test_edits_that_reach_into_a_block_from_outside(qwen3, device, edit):
    assert_edit_has_its_effect(load_model(qwen3.packed, device=device), qwen3.twin(device), edit)


def test_an_old_state_dict_cannot_undo_a_later_change(qwen3):
    model, key = load_model(qwen3.packed, device="cpu"), f"{BLOCK}.mlp.up_proj.scales"
    first, second = model.state_dict(), model.state_dict()
    for row in range(2):
        first[key][row] = 0
        model.load_state_dict(first)
    with pytest.raises(RuntimeError, match="scales has changed since this state dict was taken"):
        second[key][2] = 0
    assert model.state_dict()[key].any(1).tolist() == [False, False, True, True]
