"""Whether a user has changed what calling a module does. A fused path calls no module, so it must ask."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_unedited(module: nn.Module, kind: type[nn.Module], x: Tensor) -> bool:
    """Whether a call on `x` runs `kind.forward` and nothing else."""
    if type(module) is not kind or has_hooks(module) or is_patched(kind):
        return False
    return "forward" not in module.__dict__ or (own_forward(module) is None and _is_idle(module._hf_hook, x))


def _is_idle(hook: Any, x: Tensor) -> bool:
    place = hook.execution_device
    return not hook.offload and place in (None, x.device, x.device.index, str(x.device))


def is_patched(kind: type[nn.Module]) -> bool:
    forward = kind.forward
    if type(forward) is FunctionType and forward.__globals__.get("__name__") == kind.__module__:
        return False
    return not is_stock(forward)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether its class runs transformers' code, and not a checkpoint's own or a patch."""
    return is_stock(type(module).forward)


def is_stock(function: Any) -> bool:
    """Through all its decorators, some of which are torch's and the kernels package's."""
    while function is not None:
        if not _home_of(function).startswith(("transformers.", "torch.", "kernels.")):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def own_forward(module: nn.Module) -> Any:
    """What has replaced its class's forward method, or None. A device map's hook does not count."""
    held = module.__dict__
    forward = held.get("forward")
    if (
        type(held.get("_hf_hook")).__name__ != "AlignDevicesHook"
        or getattr(getattr(forward, "func", None), "__module__", None) != "accelerate.hooks"
    ):
        return forward
    inner = held["_old_forward"]
    return None if getattr(inner, "__func__", None) is type(module).forward else inner


def runs_foreign_code(model: nn.Module) -> bool:
    """Whether any hook or wrapped forward method is a user's. Those of these libraries only compute."""
    added: list[Any] = [
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
    ]
    for module in model.modules():
        added += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if (forward := own_forward(module)) is not None:
            added.append(forward)
    return not all(_home_of(each).startswith(("kernels_py.", "transformers.", "peft.")) for each in added)


def _home_of(function: Any) -> str:
    """By its globals, since functools.wraps copies `__module__`."""
    return str(getattr(getattr(function, "func", function), "__globals__", {}).get("__name__"))
