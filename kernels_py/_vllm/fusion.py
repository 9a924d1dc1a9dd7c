"""An Inductor pass that moves a matmul's gated activation, or its residual, into its epilogue.

Besides a launch, that saves the pause around each of Inductor's kernels, which ours cannot overlap.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32
from kernels_py._formats.fusion import GATES, NO_FUSION, Fusion
from kernels_py._nn.norm import rms_norm
from kernels_py._ops import matmul as _matmul  # noqa: F401  (these define the ops)
from kernels_py._ops import tiled as _tiled  # noqa: F401

# With the number of their arguments before the epilogue's.
_MATMULS: dict[object, int] = {
    torch.ops.awq_kernels.awq_gemm.default: 4,
    torch.ops.awq_kernels.tiled_gemm.default: 8,
}
_RESHAPE = torch.ops.aten.reshape.default
_KEEP_THE_VALUES = _RESHAPE, torch.ops.prims.convert_element_type.default
_ALONG_AN_AXIS = torch.ops.aten.slice.Tensor, torch.ops.aten.cat.default
_MOST_STEPS = 40


def enable(config: Any) -> bool:
    """Gives whether the pass will see the activations, in an engine with that VllmConfig."""
    compilation = config.compilation_config
    if compilation.mode.name == "NONE" or compilation.backend != "inductor":
        return False
    # In torch's own config, since vLLM may have copied its options by now. A user's pass keeps its place.
    if inductor_config.post_grad_custom_pre_pass is None:
        inductor_config.post_grad_custom_pre_pass = FuseEpilogues()
    held = compilation.inductor_compile_config.get(
        "post_grad_custom_pre_pass", inductor_config.post_grad_custom_pre_pass
    )
    is_opaque = any(compilation.is_custom_op_enabled(op) for op in ("silu_and_mul", "gelu_and_mul"))
    return isinstance(held, FuseEpilogues) and not is_opaque and config.lora_config is None


@torch.library.custom_op("awq_kernels_vllm::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps)


_rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
_NORM = torch.ops.awq_kernels_vllm.rms_norm.default


class FuseEpilogues(CustomGraphPass):
    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

    def __call__(self, graph: fx.Graph) -> None:
        for matmul in [node for node in graph.nodes if _is_a_bare_matmul(node)]:
            if not _fuse_gate(graph, matmul):
                _fuse_residual(graph, matmul)
        graph.eliminate_dead_code()


def _is_a_bare_matmul(node: fx.Node) -> bool:
    if (count := _MATMULS.get(node.target)) is None or node.kwargs:
        return False
    return node.args[count : count + len(NO_FUSION)] in ((), NO_FUSION)


def _with_epilogue(matmul: fx.Node, residual: fx.Node | None = None, gate: int = 0) -> tuple[Any, ...]:
    """Its arguments, which may end with the mode of its activations."""
    count = _MATMULS[matmul.target]
    return *matmul.args[:count], None, residual, gate, *matmul.args[count + len(NO_FUSION) :]


def _kind(node: object) -> tuple[list[str], int, torch.dtype] | None:
    """Of a tensor's node: its rows, whatever axes of 1 it has, its width and its dtype."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or value.dim() == 0 or not isinstance(value.shape[-1], int):
        return None
    # As text, since comparing symbolic sizes would add guards.
    return [str(size) for size in value.shape[:-1] if str(size) != "1"], value.shape[-1], value.dtype


def _insert(graph: fx.Graph, target: Any, like: fx.Node, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = (value := like.meta["val"]).new_empty(value.shape)
    return node


def _reshaped(graph: fx.Graph, node: fx.Node, like: fx.Node) -> fx.Node:
    shape = [size if isinstance(size, int) else -1 for size in like.meta["val"].shape]
    return _insert(graph, _RESHAPE, like, node, shape)


def _fuse_residual(graph: fx.Graph, matmul: fx.Node) -> None:
    """vLLM's own models add in their norm, and those from transformers before it."""
    y = matmul
    while len(y.users) == 1 and (user := next(iter(y.users))).target is _RESHAPE and _kind(user) == _kind(y):
        y = user
    if len(y.users) != 1:
        return
    [user] = y.users
    is_a_norm = str(user.target) == "vllm_ir.fused_add_rms_norm.default"
    if user.kwargs or not (
        _is_plain_norm(user, 2) if is_a_norm else user.target is torch.ops.aten.add.Tensor
    ):
        return
    residual: Any = user.args[user.args[0] is y]
    if residual is y or y not in user.args[:2] or _kind(residual) != _kind(matmul):
        return
    with graph.inserting_before(user):
        total = _insert(
            graph, matmul.target, matmul, *_with_epilogue(matmul, _reshaped(graph, residual, matmul))
        )
        total = _reshaped(graph, total, y if is_a_norm else user)
        if is_a_norm:
            normed = _insert(graph, _NORM, total, total, *user.args[2:4])
            for output in user.users:
                output.replace_all_uses_with(total if output.args[1] else normed)
            return
    user.replace_all_uses_with(total)
    for norm in list(total.users):
        if (
            str(norm.target) == "vllm_ir.rms_norm.default"
            and norm.args[0] is total
            and _is_plain_norm(norm, 1)
        ):
            with graph.inserting_before(norm):
                norm.replace_all_uses_with(_insert(graph, _NORM, total, *norm.args[:3]))


def _is_plain_norm(norm: fx.Node, inputs: int) -> bool:
    weight, _eps, *variance_size = norm.args[inputs:]
    x = _kind(norm.args[0])
    return x is not None and _kind(weight) == ([], *x[1:]) and not any(variance_size) and not norm.kwargs


def _fuse_gate(graph: fx.Graph, matmul: fx.Node) -> bool:
    """Activations are known by what they compute, since each torch decomposes them in its own way."""
    if (kind := _kind(matmul)) is None:
        return False
    (rows, width, dtype), steps, live = kind, [matmul], {matmul}
    while len(live) > 1 or _kind(steps[-1]) != (rows, width // 2, dtype):
        waiting = {user for node in live for user in node.users} - set(steps)
        ready = [node for node in waiting if _works_on_each_row(node, rows, steps)]
        if not ready or len(steps) > _MOST_STEPS:
            return False
        steps.append(min(ready))
        live = {node for node in steps if not set(node.users) <= set(steps)}
    if not (gate := _gate_computed_by(steps, width)):
        return False
    with graph.inserting_before(steps[-1]):
        gated = graph.create_node("call_function", matmul.target, _with_epilogue(matmul, gate=gate))
        gated.meta["val"] = (y := matmul.meta["val"]).new_empty(y.shape[0], width // 2)
        steps[-1].replace_all_uses_with(_reshaped(graph, gated, steps[-1]))
    return True


def _works_on_each_row(node: fx.Node, rows: list[str], known: list[fx.Node]) -> bool:
    """And takes nothing but `known` nodes."""
    if (kind := _kind(node)) is None or kind[0] != rows:
        return False
    if node.target in _KEEP_THE_VALUES:
        return node.args[0] in known and kind[2] in FLOAT_DTYPES_AND_FP32
    if node.target in _ALONG_AN_AXIS:
        is_local = node.args[1:2] in ((-1,), (node.meta["val"].dim() - 1,))
    else:
        is_local = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_local and set(node.all_input_nodes) <= set(known)


def _gate_computed_by(steps: list[fx.Node], width: int) -> int:
    """Its number in GATES, or 0."""
    with unset_fake_temporarily(), _disable_current_modes():
        y = 2 * torch.randn(2, width, generator=torch.Generator().manual_seed(0), device="cpu").double()
        y[0] *= 1000  # which shows a clamp
        values: dict[fx.Node, Any] = {steps[0]: y}
        for node in steps[1:]:
            call: Any = node.target
            (first, *others), options = fx.node.map_arg((node.args, node.kwargs), values.get)
            others[:1] = [-1] if call in _ALONG_AN_AXIS else others[:1]
            values[node] = first if call in _KEEP_THE_VALUES else call(first, *others, **options)
        for gate in range(1, len(GATES)):
            if values[steps[-1]].double().allclose(Fusion(gate=gate).apply(y).double(), rtol=1e-4, atol=1e-6):
                return gate
    return 0
