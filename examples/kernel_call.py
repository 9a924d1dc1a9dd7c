"""Multiplies by a 4-bit matrix, with a bare kernel and with a layer, on the GPU if there is one.

Run it as `python examples/kernel_call.py`.
"""

import torch

import awq_ext
import kernels_py

K, N, GROUP_SIZE = 4096, 1024, 128


def show_error(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    print(f"{name}: {(result.float() - expected).norm() / expected.norm():.3%}")


device = "cuda" if torch.cuda.is_available() else "cpu"
linear = torch.nn.Linear(K, N, bias=False, device=device).requires_grad_(False)
weight = linear.weight.T  # the kernels compute x [M, K] @ W [K, N]
x = torch.randn(16, K, device=device, dtype=torch.float16)

codes, scales, zeros = kernels_py.quantize(weight, group_size=GROUP_SIZE)
packed = kernels_py.pack(codes, scales, zeros)  # qweight, scales and qzeros, as in an AWQ checkpoint
y = awq_ext.gemm_forward_cuda(x, *packed, 8)  # takes CPU tensors too; the last argument is ignored

# A layer does those three steps, and can replace the dense one in a model.
layer = kernels_py.QuantLinear.from_linear(linear, group_size=GROUP_SIZE)

# Nearly all the error comes from rounding to 4 bits, and little from the kernel.
group = torch.arange(K, device=device) // GROUP_SIZE
rounded = (codes.float() - zeros[group]) * scales[group]
show_error("kernel against the original weights", y, x.float() @ weight)
show_error("kernel against the rounded weights", y, x.float() @ rounded)
show_error("layer against the rounded weights", layer(x), x.float() @ rounded)
