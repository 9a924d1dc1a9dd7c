"""Takes over the allocations that an op makes for itself: its result, its workspace and its copies."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

BAND_BYTES = 1 << 14
POISON = 0xFF  # NaN in every float format


class Allocator(TorchDispatchMode):
    """Within it, `allocate(shape, dtype, device)` serves this package's ops."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "awq_kernels":
            backend = torch.DispatchKey.CUDA if args[0].is_cuda else torch.DispatchKey.CPU
            with self:  # stays on for the op's own calls
                return op.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        if op is torch.ops.aten.empty_strided.default:  # as the bindings ask, always for contiguous memory
            return self.allocate(args[0], kwargs["dtype"], kwargs["device"])
        if op is torch.ops.aten.new_empty.default:
            return self.allocate(args[1], kwargs.get("dtype") or args[0].dtype, args[0].device)
        return op(*args, **kwargs)


class GuardBands(Allocator):
    """Every allocation is poisoned, and so is a band on each side of it."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def allocate(self, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        self.buffers.append(torch.full([size + 2 * BAND_BYTES], POISON, dtype=torch.uint8, device=device))
        return self.buffers[-1][BAND_BYTES:-BAND_BYTES].view(dtype).view(shape)

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in [buffer.data_ptr() for buffer in self.buffers]

    def assert_intact(self):
        bands = [band for buffer in self.buffers for band in (buffer[:BAND_BYTES], buffer[-BAND_BYTES:])]
        assert not bands or (torch.cat(bands) == POISON).all(), "memory beside an allocation was written"


class RunningOut(Allocator):
    """Asks torch for more than there is, once `granted` allocations have been made."""

    def __init__(self, granted):
        super().__init__()
        self.left = granted

    def allocate(self, shape, dtype, device):
        self.left -= 1
        return torch.empty(shape if self.left >= 0 else 2**50, dtype=dtype, device=device)
