"""The kernels have no backward pass, so their callers ask whether one may follow."""

import torch


def needs_gradient(*tensors: torch.Tensor) -> bool:
    for tensor in tensors:  # on every layer's path, where any() over a generator is much slower
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False
