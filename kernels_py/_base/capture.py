"""Whether work goes into a CUDA graph."""

import torch


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether work on it is being captured now. torch.compile guards its own graphs."""
    return tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
