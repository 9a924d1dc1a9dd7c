import copy
import io

import pytest
import torch
from torch import nn

import kinds
import linears
from kernels_py import QuantLinear, force_main_loop
from linears import (
    GROUP_SIZE,
    K,
    N,
    assert_computes,
    blank_for,
    checkpoint_of,
    each_kind,
    each_reordering_kind,
    loaded,
)
from support import BF16, FP16, assert_same, forbidding_syncs, refused, relative_error

LAYOUTS = [kind.layout for kind in kinds.LAYOUTS.values()]


@each_kind
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_loads_a_checkpoints_layer_and_keeps_leading_axes(device, kind, dtype):
    layer, linear = loaded(kind, device, dtype)
    for leading in (), (3,), (2, 5), (0, 4):
        x = torch.randint(-3, 4, (*leading, K), device=device).to(dtype)
        with forbidding_syncs(device):
            y = linear(x)
        assert_same(y, (x.double() @ layer.dense + linear.bias).to(dtype))


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_saves_what_it_loaded_and_leaves_the_checkpoint_alone(device, kind, assign):
    layer = kind(K, N, GROUP_SIZE, device, exact=True)
    state = {f"0.{name}": tensor for name, tensor in checkpoint_of(layer).items()}
    before = copy.deepcopy(state)
    model = nn.Sequential(blank_for(layer, device="meta" if assign else device))
    for _ in range(2):  # loaders that divide or sort in place go wrong the second time
        model.load_state_dict(state, assign=assign)
        assert_computes(model, layer)
        assert_same(dict(model.state_dict()), before)
    assert_same(state, before)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_layer_is_zero_and_one_on_meta_gives_shapes(device, layout):
    x = torch.ones(2, 3, K, dtype=FP16, device=device)
    assert_same(QuantLinear(K, 40, layout=layout, device=device)(x), x.new_zeros(2, 3, 40))
    with torch.device("meta"):
        linear = QuantLinear(K, 40, layout=layout)
    assert linear(x.to("meta")).shape == (2, 3, 40)
    with pytest.raises(ValueError, match="x: expected the device of"):
        linear(x)


@each_kind
def test_to_empty_and_then_load(device, kind):
    layer, linear = loaded(kind, device)
    for empty in blank_for(layer, device="meta"), copy.deepcopy(linear).to("meta"), linear:
        empty.to_empty(device=device).load_state_dict(checkpoint_of(layer))
        assert_computes(empty, layer)


@each_reordering_kind
def test_shards_load_in_either_order(kind):
    layer = kind(K, N, GROUP_SIZE, "cpu", exact=True)
    items = list(checkpoint_of(layer).items())
    for order in items, items[::-1]:
        for assign in False, True:
            linear = blank_for(layer, device="meta" if assign else "cpu")
            for item in order:
                linear.load_state_dict(dict([item]), strict=False, assign=assign)
            assert_computes(linear, layer)


@each_kind
def test_a_loader_may_assign_the_buffers_itself(device, kind):
    layer, linear = loaded(kind, device)
    for target in blank_for(layer, device="meta"), linear:
        layer = kind(K, N, GROUP_SIZE, device, exact=True)
        for name, tensor in checkpoint_of(layer).items():
            setattr(target, name, tensor)
        with torch.inference_mode():
            assert_computes(target, layer)
        assert target(layer.small_integers(1).requires_grad_()).requires_grad


@each_reordering_kind
def test_new_scales_alone_take_effect(kind):
    layer, linear = loaded(kind, "cpu")
    name = "q_scale_max" if layer.layout == "exl2" else "scales"
    setattr(linear, name, getattr(linear, name) * 2)
    layer.dense *= 2
    assert_computes(linear, layer)


def test_keys_that_a_hook_renames_are_loaded_like_any_others():
    def strip_suffixes(_module, state, *_):
        for key in list(state):
            state[key.removesuffix("_0")] = state.pop(key)

    layer = kinds.ActOrder(K, N, GROUP_SIZE, "cpu", exact=True)
    linear = blank_for(layer)
    linear.register_load_state_dict_pre_hook(strip_suffixes)
    linear.load_state_dict({f"{name}_0": tensor for name, tensor in checkpoint_of(layer).items()})
    assert_computes(linear, layer)


def test_act_order_holds_one_copy_of_the_weights(device):
    layer, linear = loaded(kinds.ActOrder, device)
    assert linear.qweight is None
    held = sum(buffer.nbytes for buffer in linear.buffers())
    assert held == sum(tensor.nbytes for tensor in checkpoint_of(layer).values()) + 4 * K


def test_gptq_layers_with_and_without_act_order_load_over_each_other():
    _, linear = loaded(kinds.Uneven, "cpu")
    for kind in kinds.Gptq, kinds.ActOrder, kinds.Uneven, kinds.Gptq:
        layer = kind(K, N, GROUP_SIZE, "cpu", exact=True)
        linear.load_state_dict(checkpoint_of(layer))
        assert_computes(linear, layer)


@pytest.mark.parametrize("g_idx", [{}, {"g_idx": torch.zeros(320, dtype=torch.int32)}], ids=["none", "zeros"])
def test_old_gptq_files_have_their_groups_in_order(g_idx):
    layer = kinds.Gptq(320, N, 128, "cpu", exact=True)
    state = {name: tensor for name, tensor in checkpoint_of(layer).items() if name != "g_idx"} | g_idx
    linear = blank_for(layer, device="meta")
    linear.load_state_dict(state, assign=True)
    assert_computes(linear, layer)
    assert_same({name: linear.state_dict()[name] for name in state}, state)


def test_an_act_order_layer_misses_an_absent_g_idx():
    layer, linear = loaded(kinds.ActOrder, "cpu")
    with pytest.raises(RuntimeError, match=r'Missing key.*"g_idx"'):
        linear.load_state_dict({**layer.packed._asdict(), "bias": linear.bias})


def test_exl2_drops_its_padding_columns_and_a_stored_q_perm(device):
    layer = kinds.Exl2(K, 64, 64, device, exact=True)
    state = checkpoint_of(layer)
    linear = QuantLinear(K, 35, layout="exl2", device=device)
    linear.load_state_dict(state | {"bias": state["bias"][:35], "q_perm": layer.packed.q_perm})
    for m in 1, 4:
        x = layer.small_integers(m).requires_grad_()
        y = linear(x)
        assert_same(y, (x.double() @ layer.dense + state["bias"]).half()[:, :35])
        assert y.is_contiguous()
        y.sum().backward()
        assert relative_error(x.grad, layer.dense[:, :35].sum(1).expand(m, -1)) < torch.finfo(FP16).eps


@pytest.mark.parametrize(("kind", "name"), [(kinds.ActOrder, "g_idx"), (kinds.Exl2, "q_invperm")])
def test_an_inconsistent_checkpoint_is_refused_and_never_computed_with(kind, name):
    layer, linear = loaded(kind, "cpu")
    state = checkpoint_of(layer)
    with pytest.raises(ValueError, match=f"{name}: expected"):
        linear.load_state_dict(state | {name: state[name] + 1})
    assert_computes(linear, layer)
    getattr(linear, name).add_(1)
    with pytest.raises(ValueError, match=f"{name}: expected"):
        linear(layer.small_integers(1))
    linear.load_state_dict(state)
    assert_computes(linear, layer)


@each_kind
def test_copies_compute_the_same_and_share_nothing(device, kind):
    layer, linear = loaded(kind, device)
    torch.save(linear, file := io.BytesIO())
    copies = copy.deepcopy(linear), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for buffer in linear.buffers():
        buffer.zero_()
    for each in copies:
        assert_computes(each, layer)


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_from_linear_is_close_to_the_dense_layer(device, layout):
    dense = nn.Linear(576, 192, device=device, dtype=FP16)
    x = torch.randn(9, 576, device=device, dtype=FP16)
    group_size = 128 if layout == "gptq" else 64  # which leaves GPTQ a short last group
    linear = QuantLinear.from_linear(dense, layout=layout, group_size=group_size)
    # Sixteen levels over a uniform distribution leave an error of 1/15 of its deviation.
    assert relative_error(linear(x), dense(x).detach()) == pytest.approx(1 / 15, rel=0.1)
    assert linear.bias.data_ptr() != dense.bias.data_ptr()
    assert f"layout='{layout}', group_size={group_size}" in repr(linear)


@pytest.mark.parametrize(
    ("bits", "group_size", "error"),
    [(None, 128, 1 / 15), (6, 64, 1 / 63), ([8, 3, 8], {8: 128, 3: 256}, 0.5**0.5 / 7)],
)
def test_from_linear_makes_exl2_as_close_as_its_widths_allow(device, bits, group_size, error):
    dense = nn.Linear(512, 190, device=device, dtype=FP16)
    x = torch.randn(20, 512, device=device, dtype=FP16)
    linear = QuantLinear.from_linear(dense, layout="exl2", group_size=group_size, bits=bits)
    # As above, with 2^bits - 1 levels placed evenly about zero.
    assert relative_error(linear(x), dense(x).detach()) == pytest.approx(error, rel=0.1)


@each_kind
def test_moves_and_casts_keep_the_scales_bits(device, kind):
    layer = kind(K, N, GROUP_SIZE, "cpu")
    linear, state = blank_for(layer), checkpoint_of(layer)
    linear.load_state_dict(state)
    nn.Sequential(linear).float().to(device, BF16)
    state["bias"] = state["bias"].to(BF16)
    assert_same({name: tensor.cpu() for name, tensor in linear.state_dict().items()}, state)
    x = layer.normal(8, BF16)
    on_device = x.to(device)
    with forbidding_syncs(device):
        y = linear(on_device)
    assert relative_error(y.cpu(), x.double() @ layer.dense + state["bias"]) < torch.finfo(BF16).eps


@each_kind
def test_a_move_that_changes_nothing_keeps_the_buffers(kind):
    layer, linear = loaded(kind, "cpu")
    buffers = dict(linear.named_buffers())
    with torch.inference_mode():
        linear.to("cpu")
    assert_computes(linear, layer)
    assert all(buffer is buffers[name] for name, buffer in linear.named_buffers())


@kinds.each_kind({name: kind for name, kind in linears.KINDS.items() if name not in kinds.TILED})
def test_bf16_scales_load_unrounded_and_need_bf16_input(kind):
    layer = kind(K, N, GROUP_SIZE, "cpu", BF16)
    state = {name: t * 2**-20 if t.dtype == BF16 else t for name, t in checkpoint_of(layer).items()}
    linear = blank_for(layer)
    linear.load_state_dict(state)
    assert_same(dict(linear.state_dict()), state)
    with refused("expected float16 when x is float16, got bfloat16"):
        linear(layer.normal(1))


@each_kind
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_the_gradient_reaches_x(device, kind, dtype):
    layer, linear = loaded(kind, device, dtype)
    x = layer.small_integers(6, dtype).view(2, 3, -1).requires_grad_()
    gradient = torch.randint(-1, 2, (2, 3, N), device=device).to(dtype)
    linear(x).backward(gradient)
    assert relative_error(x.grad, gradient.double() @ layer.dense.T) < torch.finfo(dtype).eps


@each_kind
def test_a_matrix_of_several_slabs_goes_forwards_and_backwards(kind):
    layer = kind(2048, 1184, 128, "cpu", exact=True)
    linear, state = blank_for(layer), checkpoint_of(layer)
    linear.load_state_dict(state)
    assert_computes(linear, layer)
    assert_same(dict(linear.state_dict()), state)
    x = layer.small_integers(1).requires_grad_()
    linear(x).sum().backward()
    assert relative_error(x.grad[0], layer.dense.sum(1)) < torch.finfo(FP16).eps


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, FP16], ids=str)
def test_autocast_sets_the_dtype(device, kind, dtype):
    layer, linear = loaded(kind, device, BF16)
    x = layer.small_integers(3, dtype)
    with torch.autocast(device.type, BF16):
        assert_same(linear(x), (x.double() @ layer.dense + linear.bias).to(BF16))


@each_kind
def test_compiles_as_one_graph_forwards_and_backwards(device, kind):
    torch.compiler.reset()
    layer, linear = loaded(kind, device)
    compiled = torch.compile(linear.to(device), fullgraph=True, backend="aot_eager")
    assert_computes(compiled, layer)
    x = layer.small_integers(3).requires_grad_()
    compiled(x).sum().backward()
    assert relative_error(x.grad, layer.dense.sum(1).expand(3, -1)) < torch.finfo(FP16).eps


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((128, 12), {}, "out_features: expected a positive multiple of 8, got 12"),
        ((0, 8), {}, "in_features: expected a positive number, got 0"),
        ((576, 192), {}, "group_size: expected -1 or a divisor of K = 576, got 128"),
        (
            (128, 8),
            {"layout": "marlin"},
            "gemv_fast, gptq, exl2, int8, int3, int2, fp8, mxfp4, nvfp4, got 'marlin'",
        ),
        ((100, 8), {"layout": "gemv"}, "in_features: expected a positive multiple of 8, got 100"),
        ((96, 8), {"layout": "gemv_fast"}, "in_features: expected a positive multiple of 64, got 96"),
        ((192, 8), {"layout": "gemv_fast", "group_size": 96}, "expected 32, 64 or at least 128, got 96"),
        ((128, 8), {"layout": "gptq", "group_size": 0}, "expected -1 or a positive number, got 0"),
        ((128, 8), {"group_size": {4: 32}}, "expected one number, in any layout but exl2, got {4: 32}"),
        ((2**16 + 32, 8), {"layout": "exl2"}, "in_features: expected at most 65536, got 65568"),
    ],
)
def test_refuses_a_layer_that_its_layout_cannot_hold(shape, options, message):
    with refused(message):
        QuantLinear(*shape, **options)


def test_other_refusals():
    with refused("x: expected shape [..., 128], got [2, 64]"):
        QuantLinear(128, 8)(torch.zeros(2, 64, dtype=FP16))
    with refused("bits: expected None or 4, in any layout but exl2, got 8"):
        QuantLinear.from_linear(nn.Linear(128, 8), layout="gptq", bits=8)
    with refused("one of wgmma, mma, simt, blas or None, got 'cublas'"):
        force_main_loop("cublas")


@pytest.mark.parametrize("default", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, *kinds.TILED])
def test_torchs_default_dtype_changes_nothing(layout, default):
    """vLLM and transformers set it while they load a model."""
    dense, x = torch.nn.Linear(256, 64, dtype=torch.float16), torch.randn(3, 256).half()
    expected = QuantLinear.from_linear(dense, layout=layout)(x)
    torch.set_default_dtype(default)
    try:
        assert QuantLinear.from_linear(dense, layout=layout)(x).equal(expected)
    finally:
        torch.set_default_dtype(torch.float32)
