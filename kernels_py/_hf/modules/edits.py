"""Whether a user has changed what calling a module does. A fused path calls no module, so it must ask."""

import sys
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_LIBRARIES = {
    "accelerate",
    "huggingface_hub",
    "kernels",
    "kernels_py",
    "peft",
    "torch",
    "transformers",
    "typing_extensions",
}
_LIBRARIES |= {"causal_conv1d", "fla"}  # the recurrent layers' kernels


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
        if not home_of(function).startswith(("transformers.", "torch.", "kernels.")):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_known(function: Any) -> bool:
    """Whether it and all its decorators come from a library that models are built of, and not from a user."""
    while function is not None:
        package = home_of(function).partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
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


def home_of(function: Any) -> str:
    """By its globals, since functools.wraps copies `__module__`."""
    return str(getattr(getattr(function, "func", function), "__globals__", {}).get("__name__"))
