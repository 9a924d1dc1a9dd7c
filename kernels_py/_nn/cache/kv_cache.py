"""One layer's growing cache."""

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, expect_dtype, reject
from kernels_py._base.capture import is_captured
from kernels_py._nn.attention import decode_attention
from kernels_py._nn.cache import buffers
from kernels_py._nn.cache.buffers import Pair

_HEADROOM = 256  # so that the first tokens after a prompt copy nothing
_USE_DEVICE_LENGTHS = "For CUDA graphs, keep your own tensors and give decode_attention their `lengths`"


class KVCache:
    """One layer's keys and values [B, Hkv, length, D], stored as they come or, with `fp8`, as E5M2 bytes.

    The first append fixes B, Hkv, D, the dtype and the device, and reserves `capacity` positions if its
    tokens fit in them. Until then `attend`, `restore`, `keys` and `values` raise RuntimeError; appending zero
    tokens is enough.

    A cache that is too small moves to buffers of 1.5 times its old length, or 256 more than its new length if
    that is larger. Earlier views then keep the old buffers alive, and no longer follow the cache.
    """

    def __init__(self, *, fp8: bool = False, capacity: int = 0) -> None:
        if not isinstance(capacity, int) or capacity < 0:
            reject("capacity", "an integer of 0 or more", capacity)
        self._fp8, self._reserved = fp8, capacity
        self._buffers: Pair | None = None
        self._dtype = torch.float16  # of what is appended
        self._length = 0
        self._is_in_a_graph = False

    @property
    def length(self) -> int:
        return self._length

    @property
    def capacity(self) -> int:
        """The length up to which appending leaves the stored tokens where they are."""
        return self._reserved if self._buffers is None else self._buffers[0].shape[2]

    @property
    def keys(self) -> Tensor:
        """A view of what is stored: uint8 if FP8."""
        return self._stored()[0]

    @property
    def values(self) -> Tensor:
        """A view of what is stored: uint8 if FP8."""
        return self._stored()[1]

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values [B, Hkv, T, D] after the others. A refused call changes nothing."""
        buffers.expect_pair(("keys", "values"), (keys, values), FLOAT_DTYPES_AND_FP32)
        expect_dtype("values", values, [keys.dtype])
        if is_captured(keys):
            raise RuntimeError(
                "KVCache.append cannot be captured in a CUDA graph: every replay would write the same "
                f"position. {_USE_DEVICE_LENGTHS}"
            )
        if self._is_in_a_graph:
            raise RuntimeError(
                f"a CUDA graph has captured this KVCache at length {self._length}, and its replays would "
                f"miss what is appended. {_USE_DEVICE_LENGTHS}"
            )
        batch, heads, count, size = keys.shape
        held = self._buffers
        if held is None:
            capacity = self._reserved if count <= self._reserved else count + _HEADROOM
            stored_dtype = torch.uint8 if self._fp8 else keys.dtype
            held = buffers.allocate((batch, heads, capacity, size), stored_dtype, keys.device)
        else:
            expect_dtype("keys", keys, [self._dtype])
            buffers.expect_continuation("keys", keys, held[0])
        self._buffers = buffers.append(held, self._length, (keys, values), _HEADROOM)
        self._dtype = keys.dtype
        self._length += count

    def restore(self, dtype: torch.dtype | None = None) -> Pair:
        """Contiguous copies of the keys and values, by default in the dtype that was appended."""
        return buffers.restore(self._stored(), self._dtype if dtype is None else dtype)

    def attend(
        self,
        q: Tensor,
        *,
        lengths: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`decode_attention` of q over what is stored. FP8 is read as it lies."""
        return decode_attention(
            q,
            *self._stored(),
            lengths=lengths,
            alibi_slopes=alibi_slopes,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
        )

    def __repr__(self) -> str:
        return f"KVCache(fp8={self._fp8}, length={self.length}, capacity={self.capacity})"

    def _stored(self) -> Pair:
        if self._buffers is None:
            raise RuntimeError("a KVCache has no shape until its first append")
        if is_captured(self._buffers[0]):
            self._is_in_a_graph = True
        return buffers.span(self._buffers, 0, self._length)
