"""A 4-bit replacement for nn.Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernels_py import _ops
from kernels_py._arguments import FLOAT_DTYPES, reject, resolve_group_size
from kernels_py._convert import pack
from kernels_py._quantize import quantize


class _MatmulWithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *packed: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*packed)
        return _ops.awq_gemm(x, *packed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        weights = _ops.awq_dequantize(*ctx.saved_tensors)
        return gradient @ weights.to(gradient.dtype).T, None, None, None


class QuantLinear(nn.Module):
    """y = x @ W + bias, for float16 or bfloat16 x of shape [..., in_features].

    Its state dict is that of an AWQ GEMM checkpoint's layer. `dtype` is the bias's. Scales keep their own
    dtype when the module is cast. The weights are frozen; gradients flow to x.
    """

    qweight: torch.Tensor
    scales: torch.Tensor
    qzeros: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int = 128,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        super().__init__()
        if in_features <= 0:
            reject("in_features", "a positive number", in_features)
        if out_features <= 0 or out_features % 8 != 0:
            reject("out_features", "a positive multiple of 8", out_features)
        self.in_features, self.out_features = in_features, out_features
        self.group_size = resolve_group_size(group_size, in_features)
        groups, words = in_features // self.group_size, out_features // 8
        self.register_buffer("qweight", torch.zeros(in_features, words, dtype=torch.int32, device=device))
        self.register_buffer("scales", torch.zeros(groups, out_features, dtype=torch.float16, device=device))
        self.register_buffer("qzeros", torch.zeros(groups, words, dtype=torch.int32, device=device))
        self.register_buffer("bias", torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, group_size: int = 128) -> "QuantLinear":
        """Rounds a dense layer to nearest, on its own device, and leaves it as it was."""
        layer = cls(linear.in_features, linear.out_features, False, group_size=group_size, device="meta")
        layer.qweight, layer.scales, layer.qzeros = pack(*quantize(linear.weight.T, group_size))
        if linear.bias is not None:
            layer.bias = linear.bias.detach().clone()
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            reject("x", f"shape [..., {self.in_features}]", list(x.shape))
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        matmul = _MatmulWithInputGradient.apply if needs_gradient else _ops.awq_gemm
        y: torch.Tensor = matmul(x.reshape(-1, self.in_features), self.qweight, self.scales, self.qzeros)
        if self.bias is not None:
            y.add_(self.bias)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, group_size={self.group_size}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantLinear":
        def keeping_the_scales_bits(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            is_cast = tensor is self.scales and result.dtype != tensor.dtype
            return tensor.to(result.device) if is_cast else result

        super()._apply(keeping_the_scales_bits, recurse)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        scales = state_dict.get(f"{prefix}scales")
        if isinstance(scales, torch.Tensor) and scales.dtype in FLOAT_DTYPES:
            self.scales = self.scales.to(scales.dtype)  # or loading would round them
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
