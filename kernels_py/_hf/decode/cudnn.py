"""Keeps cuDNN's attention out of `generate`."""

import threading

import torch


class _SparingCudnn:
    """Its attention plans anew for each length, which takes longer than most prompts do.

    The switch is the process's, so it stays off until the last thread has left.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        backends = torch.backends.cuda
        with self._lock:
            self._users += 1
            if backends.cudnn_sdp_enabled() and backends.mem_efficient_sdp_enabled():
                self._was_on = True
                backends.enable_cudnn_sdp(False)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._was_on:
                self._was_on = False
                torch.backends.cuda.enable_cudnn_sdp(True)


sparing_cudnn = _SparingCudnn()
