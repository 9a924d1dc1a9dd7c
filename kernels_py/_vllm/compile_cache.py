"""Puts what the plug-in did to a model into the key of vLLM's compile cache, which ignores plug-ins."""

import functools
import hashlib
from typing import Any

from torch import nn

from kernels_py._base import folders
from kernels_py._vllm import ENTRY_POINT


def note(config: Any, layer: nn.Module, *facts: object) -> None:
    """The traced graph depends on `facts` and on the layer's tensors. vLLM hashes additional_config."""
    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in layer.named_parameters()]
    so_far = config.additional_config.get(ENTRY_POINT) or _digest_of_the_package()
    config.additional_config[ENTRY_POINT] = hashlib.sha256(
        repr((so_far, facts, tensors)).encode()
    ).hexdigest()


@functools.cache
def _digest_of_the_package() -> str:
    """Two builds of one version may differ too."""
    sources = sorted(folders.PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
