"""Whether work goes into a CUDA graph."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_thread = threading.local()


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether work on it is being captured now. torch.compile guards its own graphs."""
    return (
        tensor.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
        and not vars(_thread).get("is_unnoticed")
    )


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """For a graph whose owner watches for changes itself, so that layers need refuse none."""
    _thread.is_unnoticed = True
    try:
        yield
    finally:
        _thread.is_unnoticed = False
