"""Why a model must take transformers' own loop. A replay runs no Python, so all of it must be known code."""

from types import FunctionType
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, GenerationMixin

from kernels_py._hf.decode.snapshot import namespaces_of
from kernels_py._hf.forms.probe import UnlikeError
from kernels_py._hf.modules.edits import home_of, is_known, own_forward
from kernels_py._runtime.tapes import depends_on_values

_IDLE_HOOKS = ("kernels_py.", "transformers.utils.output_capturing")
_LARGEST_ON_THE_CPU = 2**15  # in width times blocks; a larger model's trial would cost more than it saves
_LOOP_METHODS = ("_sample", "_assisted_decoding", "_prefill", "_update_model_kwargs_for_generation")


def obstacle_in(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    config = model.config.get_text_config(decoder=True)
    size = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
    if model.device.type != "cuda" and (model.device.type != "cpu" or size > _LARGEST_ON_THE_CPU):
        return "on this device its matmuls take nearly all the time"
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in _LOOP_METHODS):
        return "it has a loop of its own"
    attention = AttentionInterface().get(config._attn_implementation)
    if attention is not None and not is_known(attention):
        return f"its attention comes from {home_of(attention)}"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a global hook is registered"
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if reason := _obstacle_in_module(module):
            return f"{path or 'the model'} {reason}"
    for namespace in namespaces_of(modules.values()):
        for name, value in namespace.items():
            if (isinstance(value, FunctionType) or name == "forward") and not is_known(value):
                return f"{name} comes from {home_of(value)}"
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        return "it lies on several devices"
    return None


def _obstacle_in_module(module: Any) -> str | None:
    if module.training:
        return "is in training mode"
    if vars(module).get("merged_adapters") and module.disable_adapters:
        return "is about to unmerge an adapter"
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    if not all(home_of(hook).startswith(_IDLE_HOOKS) for hook in hooks):
        return "has a hook"
    if (forward := own_forward(module)) is not None and not home_of(forward).startswith("kernels_py."):
        return "has a wrapped forward method"
    for name, value in vars(module).items():
        if name in ("forward", "generate", "save_pretrained") or not callable(value):
            continue
        is_an_override = hasattr(type(module), name) and not home_of(value).startswith(
            ("kernels_py.", "accelerate.")
        )
        if is_an_override or (isinstance(value, FunctionType) and not is_known(value)):
            return f"has its own {name}"
    return None


class RefusingHostReads(TorchDispatchMode):
    """A step that looks at a value on the host may branch on it, as dynamic rotary scaling does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs, outputs = (
            [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)] for tree in (args, result)
        )
        # Other ops take scalars from the host, and attention gives its seed there.
        is_a_copy = op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        devices = {t.device for t in (*inputs, *outputs) if t.dim() or is_a_copy}
        is_on_the_device = any(t.device == self._device for t in (*inputs, *outputs))
        if is_on_the_device and (len(devices) > 1 or depends_on_values(op, inputs)):
            raise UnlikeError(f"its step passes values through the host, in {op}")
        return result
