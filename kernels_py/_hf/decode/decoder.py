"""A model's recipe, and the lanes that it keeps between calls."""

import threading
from typing import Any

import torch

from kernels_py._hf.decode.chooser import Chooser
from kernels_py._hf.decode.lane import Lane, Size
from kernels_py._hf.decode.trial import Recipe

_KEPT_SHARE = 1 / 20  # of the GPU's memory
_KEPT_ON_THE_CPU = 2**28  # bytes
_MOST_KEPT = 16
_LEAST_CAPACITY, _LEAST_POSITIONS = 512, 1024  # of a sequence, and of a batch
_HEADROOM = 256  # new tokens that a lane has room for at first


def capacity_for(batch: int, length: int, most_new: int) -> int:
    """Few sizes, so that calls share graphs: a power of two, or from 4,096 a multiple of a quarter of one."""
    needed = max(length + min(most_new, _HEADROOM), _LEAST_CAPACITY, _LEAST_POSITIONS // batch)
    power = 1 << (needed - 1).bit_length()
    step = power if power <= 4096 else power // 8
    return -(-needed // step) * step


class Decoder:
    def __init__(self, recipe: Recipe, model: Any) -> None:
        self.recipe, self._lock, self._idle = recipe, threading.Lock(), list[Lane]()
        device, config = model.device, model.config.get_text_config(decoder=True)
        is_gpu = device.type == "cuda"
        self._cap = (
            _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory
            if is_gpu
            else _KEPT_ON_THE_CPU
        )
        # A step that may be undone must not pass the end of a table of positions.
        self.safe_length: int = recipe.reach or getattr(config, "max_position_embeddings", None) or 2**30

    def take(self, size: Size, chooser: Chooser) -> Lane:
        """For one call alone. It takes over the chooser's state."""
        with self._lock:
            index = next((i for i, lane in enumerate(self._idle) if lane.size == size), None)
            lane = None if index is None else self._idle.pop(index)
        if lane is not None:
            lane.chooser.take(chooser)
            return lane
        try:
            return self.recipe.lane(size, chooser)
        except torch.OutOfMemoryError:
            if not self.drop_lanes():
                raise
        return self.recipe.lane(size, chooser)

    def may_keep(self, lane: Lane) -> bool:
        return bool(lane.nbytes <= self._cap)

    def give_back(self, lane: Lane) -> None:
        if lane.starts.is_cuda:  # the next call may be on another stream
            torch.cuda.current_stream(lane.starts.device).synchronize()
        if not self.may_keep(lane):
            return
        with self._lock:
            self._idle.insert(0, lane)
            while len(self._idle) > _MOST_KEPT or sum(each.nbytes for each in self._idle) > self._cap:
                self._idle.pop()

    def drop_lanes(self) -> bool:
        with self._lock:
            had_any, self._idle = bool(self._idle), []
        return had_any
