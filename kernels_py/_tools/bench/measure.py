"""The benchmark's measurements, on the current GPU. Every time is in microseconds."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

import torch

import awq_ext
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import overriding
from kernels_py._tools.bench.contenders import Contender, Layer, Prepared
from kernels_py._tools.harness import fp8, timing
from kernels_py._tools.harness.samples import Matmul

# Far above rounding and far below a wrong layout: a contender past it is not computing this result.
WRONG_ERROR = 0.02
CHECKED_ROWS = 64
RANKING_REST_SECONDS = 0.01
REST_AFTER_RANKING_SECONDS = 0.3  # longer than usual, as the load before it was


def require_close(got: torch.Tensor, expected: torch.Tensor, what: str, limit: float = WRONG_ERROR) -> None:
    error = float((got.float() - expected).norm() / expected.norm())
    if not error < limit:
        raise RuntimeError(f"wrong result {what}: relative error {error:.2g}")


class _Copies:
    """A contender's matmuls on so many copies of one layer."""

    def __init__(self, layer: Layer, prepared: Prepared, contender: Contender, count: int) -> None:
        self.layer, self.dtype = layer, contender.dtype
        self.limit = fp8.MOST_ERROR if contender.has_fp8_activations else WRONG_ERROR
        copies = [[tensor.clone() for tensor in prepared.weights] for _ in range(count)]
        self.default = [prepared.bind(*tensors) for tensors in copies]
        self.schedules = {name: [bind(*tensors) for tensors in copies] for name, bind in prepared.schedules}
        dense = layer.dense if prepared.dense is None else prepared.dense
        self.expected = {m: _checked_rows(layer.x(m, self.dtype)).float() @ dense for m in layer.rows}

    def calls(self, m: int) -> list[timing.Call]:
        """On the schedule that is fastest by itself. Raises if the default's result is wrong."""
        candidates = [self._checked(self.default, m)]
        for name, matmuls in self.schedules.items():
            try:
                candidates.append(self._checked(matmuls, m))
            except RuntimeError as error:  # a gap for the whole cell would flatter us
                print(f"schedule {name} left out at {m}x{self.layer}: {error!r}", file=sys.stderr)
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda calls: timing.device_us(calls, RANKING_REST_SECONDS))

    def _checked(self, matmuls: Sequence[Matmul], m: int) -> list[timing.Call]:
        x = self.layer.x(m, self.dtype)
        require_close(
            _checked_rows(matmuls[-1](x)), self.expected[m], f"on {self.layer} at M = {m}", self.limit
        )
        return [functools.partial(matmul, x) for matmul in matmuls]


def _checked_rows(matrix: torch.Tensor) -> torch.Tensor:
    return matrix[:: max(1, len(matrix) // CHECKED_ROWS)]


def block_timer(contender: Contender, layers: Sequence[Layer]) -> Callable[[int], float | None]:
    """Prepares the weights, and returns what times the layers in turn at one of their numbers of rows."""
    prepared = [contender.prepare(layer) for layer in layers]
    count = timing.copies_past_l2(sum(tensor.nbytes for each in prepared for tensor in each.weights))
    if has_schedules := any(each.schedules for each in prepared):  # which are ranked one layer at a time
        count = timing.copies_past_l2(min(sum(tensor.nbytes for tensor in each.weights) for each in prepared))
    block = [_Copies(*pair, contender, count) for pair in zip(layers, prepared, strict=True)]
    rest = REST_AFTER_RANKING_SECONDS if has_schedules else timing.REST_SECONDS

    def measure(m: int) -> float | None:
        if m > contender.most_rows:
            return None
        with overriding(contender.override) if contender.override else contextlib.nullcontext():
            return len(block) * timing.device_us(
                timing.in_model_order([each.calls(m) for each in block]), rest
            )

    return measure


def read_floor_us(*sizes: int) -> float:
    """Kernels that only read so many bytes each, in turn."""
    count = timing.copies_past_l2(sum(sizes))
    buffers = [torch.randint(256, (size,), dtype=torch.uint8, device="cuda") for size in sizes * count]
    sink = torch.empty(1, dtype=torch.int32, device="cuda")
    read = functools.partial(extension_of_layout["gemm"].require().read_floor, sink.device.index)
    calls = [functools.partial(read, buffer.data_ptr(), len(buffer), sink.data_ptr()) for buffer in buffers]
    return len(sizes) * timing.device_us(calls)


def copy_us(nbytes: int, device: torch.device) -> float:
    """torch's copy of as many bytes."""
    source = torch.randint(256, (nbytes,), dtype=torch.uint8, device=device)
    pairs = [(torch.empty_like(source), source.clone()) for _ in range(timing.copies_past_l2(nbytes))]
    return timing.device_us([functools.partial(to.copy_, own_source) for to, own_source in pairs])


def dequantize_and_copy_gb_per_s(layer: Layer) -> tuple[float, float]:
    """Bytes read plus written per second, by dequantize and by a copy of the dense matrix."""
    packed_bytes, dense_bytes = sum(tensor.nbytes for tensor in layer.packed), 2 * layer.k * layer.n
    # Every output is kept, or the allocator would hand each call the same one, still in L2.
    outputs: list[torch.Tensor] = []

    def dequantize(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> None:
        outputs.append(awq_ext.dequantize_weights_cuda(qweight, scales, qzeros, 0, 0, 0, False))

    count = timing.copies_past_l2(dense_bytes)
    inputs = [[tensor.clone() for tensor in layer.packed] for _ in range(count)]
    dequantize_us = timing.device_us([functools.partial(dequantize, *packed) for packed in inputs])
    outputs.clear()
    copy = copy_us(dense_bytes, layer.device)
    return (packed_bytes + dense_bytes) / dequantize_us / 1e3, 2 * dense_bytes / copy / 1e3


def eager_host_us(layer: Layer) -> list[float]:
    """CPU time of one call at M = 1: ours, then torch.matmul's."""
    x, dense = torch.randn(1, layer.k, dtype=torch.float16, device="cuda"), layer.dense.half()
    qweight, scales, qzeros = layer.packed
    return timing.host_us(
        [lambda: awq_ext.gemm_forward_cuda(x, qweight, scales, qzeros, 8), lambda: torch.matmul(x, dense)]
    )
