"""Whether a user has changed what calling a module does. A fused path calls no module, so it must ask."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_unedited(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call runs `kind.forward` and nothing else."""
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether its class runs transformers' code, and not a checkpoint's own or a patch."""
    return type(module).forward.__module__.startswith("transformers.")


def is_only_moved_by_accelerate(module: nn.Module) -> bool:
    """For a module whose forward is wrapped, as a device map wraps them all."""
    held = module.__dict__
    return (
        type(held.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and getattr(getattr(held["forward"], "func", None), "__module__", None) == "accelerate.hooks"
        and getattr(held.get("_old_forward"), "__func__", None) is type(module).forward
    )


def runs_foreign_code(model: nn.Module) -> bool:
    """Whether any hook or wrapped forward method is a user's. Those of these libraries only compute."""
    added: list[Any] = [
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
    ]
    for module in model.modules():
        added += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in module.__dict__ and not is_only_moved_by_accelerate(module):
            added.append(module.forward)
    return not all(_home_of(each).startswith(("kernels_py.", "transformers.", "peft.")) for each in added)


def _home_of(function: Any) -> str:
    """By its globals, since functools.wraps copies `__module__`."""
    return str(getattr(getattr(function, "func", function), "__globals__", {}).get("__name__"))
