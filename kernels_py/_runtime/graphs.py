"""CUDA graphs that may be captured unasked, beside a program's other threads.

While torch captures one of its own, every thread's random numbers raise, and a failure leaves them so.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable

import torch

from kernels_py._base import capture
from kernels_py._runtime.native import extensions

_capturing = threading.Lock()


class _Pool:
    """Memory that torch's allocator gives to nothing but captures."""

    def __init__(self, index: int) -> None:
        self._key, self._uses = (index, torch.cuda.graph_pool_handle()), [0]
        weakref.finalize(self, self._release, self._key, self._uses).atexit = False

    def run(self, work: Callable[[], object]) -> None:
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        self._uses[0] += 1
        try:
            work()
        finally:
            torch._C._cuda_endAllocateToPool(*self._key)

    @staticmethod
    def _release(key: tuple[int, tuple[int, int]], uses: list[int]) -> None:
        for _ in range(uses[0]):
            torch._C._cuda_releasePool(*key)


class _Gpu:
    """Its graphs share their temporaries and cuBLAS's workspace, so they replay one after another."""

    def __init__(self, index: int) -> None:
        self.index, self.native = index, extensions["_awq_ft_ext"].require()
        self.stream = torch.cuda.ExternalStream(self.native.create_stream(index), index)
        self.replaying, self.last_stream = threading.Lock(), torch.cuda.current_stream(index)
        self._workspace_pool = _Pool(index)
        self._pool: Callable[[], _Pool | None] = lambda: None

    def pool(self) -> _Pool:
        """It ends with the last graph."""
        pool = self._pool() or _Pool(self.index)
        self._pool = weakref.ref(pool)
        return pool

    def place_workspace(self) -> None:
        """torch may drop it at any time, and its memory must not go to anything else then."""

        def multiply() -> None:
            square = torch.empty(16, 16, dtype=torch.float16, device=self.index)
            torch.addmm(square[0], square @ square, square)

        self._workspace_pool.run(multiply)


_gpu = functools.cache(_Gpu)


class Graph:
    """Of `work`, which keeps no tensor that it allocates. Capturing does not run it on the GPU."""

    def __init__(self, work: Callable[[], object], index: int) -> None:
        with _capturing:
            self._gpu = gpu = _gpu(index)
            self._pool, was_collecting = gpu.pool(), gc.isenabled()
            gc.disable()  # a finalizer's CUDA calls would be captured
            try:
                with torch.cuda.stream(gpu.stream), capture.unnoticed():
                    gpu.place_workspace()
                    self._pool.run(functools.partial(self._capture, work))
            finally:
                if was_collecting:
                    gc.enable()

    def _capture(self, work: Callable[[], object]) -> None:
        native, index = self._gpu.native, self._gpu.index
        native.begin_capture(index)
        try:
            work()
        finally:
            self._handle = native.end_capture(index)
            weakref.finalize(self, native.destroy_graph, index, self._handle).atexit = False

    def replay(self) -> None:
        gpu = self._gpu
        stream = torch.cuda.current_stream(gpu.index)
        with gpu.replaying:
            if stream != gpu.last_stream:
                stream.wait_stream(gpu.last_stream)
                gpu.last_stream = stream
            gpu.native.launch_graph(gpu.index, self._handle)
