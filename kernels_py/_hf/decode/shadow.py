"""A private copy of a model's modules, on the same weights, in which recognised ones are fused."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from kernels_py._base.arguments import FLOAT_DTYPES
from kernels_py._hf.decode.fused import (
    FusedAttention,
    FusedBlock,
    FusedHead,
    FusedLayerNorm,
    FusedMlp,
    FusedMoe,
    FusedNorm,
)
from kernels_py._hf.decode.snapshot import Volatile
from kernels_py._hf.forms.attention import attention_form
from kernels_py._hf.forms.block import block_form
from kernels_py._hf.forms.lora import is_peft_wrapper, lora_form
from kernels_py._hf.forms.mlp import mlp_form
from kernels_py._hf.forms.moe import moe_form
from kernels_py._hf.forms.norm import may_be_a_norm, norm_form
from kernels_py._hf.forms.probe import (
    Place,
    UnlikeError,
    by_place,
    expect,
    failing_as_unlike,
    first_of,
    width_of_linear,
)
from kernels_py._hf.modules.experts import PackedExperts
from kernels_py._hf.modules.joined import groups_in, share_within
from kernels_py._hf.modules.packed import PackedModule


def shadow_of(model: nn.Module, implementation: str | None, volatile: Volatile) -> Any:
    """With that attention, no hooks, and no value in the attributes that a prompt sets."""
    configs: dict[int, Any] = {}

    def copied(module: Any) -> Any:
        if module is None or isinstance(module, PackedModule):
            return module
        twin = nn.Module.__new__(type(module))
        left_out = {"_hf_hook", "_old_forward", "_fast_path"}
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, configs)
                if implementation:
                    value._attn_implementation = implementation
            if name not in left_out and not (callable(value) and hasattr(type(module), name)):
                vars(twin)[name] = value
        vars(twin).update(dict.fromkeys(volatile.get(module, ()), _UNUSABLE))
        vars(twin).update({name: copy.copy(held) for name, held in _NO_HOOKS.items()})
        twin._buffers = dict(module._buffers)  # which a forward method may replace
        twin._modules = {name: copied(child) for name, child in module._modules.items()}
        if "forward" in vars(module) and (groups := groups_in(twin)):
            share_within(twin, groups)
        return twin

    return copied(model)


_UNUSABLE = object()  # a step may pass it on, but raises if it computes with it
_NO_HOOKS = {name: held for name, held in vars(nn.Module()).items() if name.startswith("_forward_")}


class Called(NamedTuple):
    arguments: dict[Place, Any]
    output: Any


@contextlib.contextmanager
def recording(shadow: nn.Module) -> Iterator[dict[str, Called]]:
    """Gives each module's last call, by its path."""
    calls: dict[str, Called] = {}

    def recorder(path: str) -> Any:
        return lambda _, args, kwargs, output: calls.update({path: Called(by_place(args, kwargs), output)})

    with contextlib.ExitStack() as hooks:
        for path, module in _own_modules(shadow):
            hooks.enter_context(module.register_forward_hook(recorder(path), with_kwargs=True))
        yield calls


def _own_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Children first. Packed layers are the real model's."""
    for name, child in module.named_children():
        if not isinstance(child, PackedModule):
            yield from _own_modules(child, f"{path}.{name}" if path else name)
    yield path, module


def fuse(shadow: Any, calls: dict[str, Called], has_rings: bool) -> dict[str, str]:
    """Replaces what it recognises. Gives the verdict on each module that might have been, by its path."""
    modules, verdicts, head = dict(_own_modules(shadow)), {}, shadow.get_output_embeddings()
    for path, module in modules.items():
        if path not in calls or isinstance(module, PreTrainedModel):
            continue
        try:
            with failing_as_unlike():
                replacement = _fused(module, path, calls, has_rings, module is head)
        except UnlikeError as error:
            owner = "peft's" if is_peft_wrapper(module) else "transformers'"
            verdicts[path] = f"{owner} code, since {error}"
            continue
        if replacement is not None:
            parent, _, name = path.rpartition(".")
            modules[parent]._modules[name], verdicts[path] = replacement, "fused"
    return verdicts


def _fused(
    module: Any, path: str, calls: dict[str, Called], has_rings: bool, is_head: bool
) -> nn.Module | None:
    """None for what resembles no form."""
    arguments, output = calls[path]
    x, y = next((each for each in arguments.values() if isinstance(each, Tensor)), None), first_of(output)
    if x is not None and is_peft_wrapper(module):
        lora_form(module, x.dtype)  # only for the verdict: its parent fuses it
        return None
    has_linears = sum(width_of_linear(child) is not None for child in module.children()) > 1
    takes_a_cache = any(isinstance(each, Cache) for each in arguments.values())
    experts = [name for name, child in module.named_children() if isinstance(child, PackedExperts)]
    is_a_norm = may_be_a_norm(module) and type(module) is not nn.LayerNorm  # which is one kernel already
    has_a_weight = is_a_norm or (is_head and type(module) is nn.Linear and module.bias is None)
    if (
        x is None
        or not isinstance(y, Tensor)
        or not (has_a_weight or has_linears or takes_a_cache or experts)
    ):
        return None
    dtypes = {x.dtype, y.dtype, *([module.weight.dtype] if has_a_weight else [])}
    expect(len(dtypes) == 1 and x.dtype in FLOAT_DTYPES, "it does not stay in one 16-bit type")
    if has_a_weight:
        if is_head:
            return FusedHead(module)
        norm = norm_form(module)
        return (FusedLayerNorm if norm.centers else FusedNorm)(module, norm)
    if has_linears and takes_a_cache:
        expect(has_rings, "the model has its own attention")
        return FusedAttention(module, attention_form(module, arguments), x.dtype)
    expect(output is y, "it returns more than a tensor")
    expect(len(arguments) == 1 or not (has_linears or experts), "it takes more than a tensor")
    if experts:
        form = moe_form(module, experts[0], x.shape[-1])
        expect(module.get_submodule(form.router).weight.dtype == x.dtype, "its router is of another type")
        return FusedMoe(module, form)
    if has_linears:
        return FusedMlp(module, mlp_form(module, x.shape[-1]), x.dtype)
    outputs = {name: calls[key].output for name in module._modules if (key := f"{path}.{name}") in calls}
    extras = {name: len(each) - 1 if isinstance(each, tuple) else 0 for name, each in outputs.items()}
    return FusedBlock(module, block_form(module, arguments, extras))
