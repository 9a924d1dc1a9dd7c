"""The benchmark's measurements, on the current GPU. Every time is in microseconds."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

import torch

import awq_ext
from kernels_py._runtime.native import extension_of_layout
from kernels_py._runtime.plans import overriding
from kernels_py._tools.bench.contenders import Contender, Layer
from kernels_py._tools.harness import timing
from kernels_py._tools.harness.samples import Matmul

# Far above rounding and far below a wrong layout: a contender past it is not computing this result.
WRONG_ERROR = 0.02
CHECKED_ROWS = 64
RANKING_REST_SECONDS = 0.01
REST_AFTER_RANKING_SECONDS = 0.3  # longer than usual, as the load before it was


def require_close(got: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    error = float((got.float() - expected).norm() / expected.norm())
    if not error < WRONG_ERROR:
        raise RuntimeError(f"wrong result {what}: relative error {error:.2g}")


def matmul_timer(contender: Contender, layer: Layer) -> Callable[[int], float | None]:
    """Prepares the weights, and returns what times M rows on them. That raises if a result is wrong."""
    weights, bind, own_dense, schedules = contender.prepare(layer)
    dense = layer.dense if own_dense is None else own_dense
    count = timing.copies_past_l2(sum(tensor.nbytes for tensor in weights))
    copies = [[tensor.clone() for tensor in weights] for _ in range(count)]
    default = [bind(*tensors) for tensors in copies]
    forced = {name: [bind_schedule(*tensors) for tensors in copies] for name, bind_schedule in schedules}

    def measure(m: int) -> float | None:
        if m > contender.most_rows:
            return None
        x = torch.randn(m, layer.k, dtype=contender.dtype, device=layer.device)
        sample = slice(None, None, max(1, m // CHECKED_ROWS))
        expected = x[sample].float() @ dense

        def checked_calls(matmuls: Sequence[Matmul]) -> list[timing.Call]:
            require_close(matmuls[-1](x)[sample], expected, f"at M = {m}")
            return [functools.partial(matmul, x) for matmul in matmuls]

        with overriding(contender.override) if contender.override else contextlib.nullcontext():
            candidates = [checked_calls(default)]
            for name, matmuls in forced.items():
                try:
                    candidates.append(checked_calls(matmuls))
                except RuntimeError as error:  # a gap for the whole cell would flatter us
                    print(f"schedule {name} left out at {m}x{layer.k}x{layer.n}: {error!r}", file=sys.stderr)
            return _fastest_us(candidates) if forced else timing.device_us(candidates[0])

    return measure


def _fastest_us(candidates: Sequence[Sequence[timing.Call]]) -> float:
    """Ranks them on half the copies with little rest, and times the winner in full."""

    def rough_us(calls: Sequence[timing.Call]) -> float:
        return timing.device_us(calls[: max(2, len(calls) // 2)], RANKING_REST_SECONDS)

    return timing.device_us(min(candidates, key=rough_us), REST_AFTER_RANKING_SECONDS)


def read_floor_us(nbytes: int) -> float:
    """A kernel that only reads as many bytes."""
    count = timing.copies_past_l2(nbytes)
    buffers = [torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(count)]
    sink = torch.empty(1, dtype=torch.int32, device="cuda")
    read = functools.partial(extension_of_layout["gemm"].require().read_floor, sink.device.index)
    return timing.device_us([functools.partial(read, b.data_ptr(), nbytes, sink.data_ptr()) for b in buffers])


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
