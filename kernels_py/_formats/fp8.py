"""E5M2 bytes: the high byte of a float16. Integer arithmetic, since not every device has float8 dtypes."""

import torch

LARGEST = 57344.0
_NAN = 0x7F
_SMALLEST_NORMAL = 2.0**-14
_SUBNORMAL_STEP = 2.0**-16
_DROPPED_BITS = 23 - 2  # of a float32's mantissa
_EXPONENT_SHIFT = (127 - 15) << 2


def encode(x: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest even, once, and saturates."""
    wide = x.float()
    magnitude = wide.abs().nan_to_num(0).clamp(max=LARGEST)
    bits = magnitude.view(torch.int32)
    just_under_half, is_odd = (1 << _DROPPED_BITS - 1) - 1, (bits >> _DROPPED_BITS) & 1
    normal = ((bits + just_under_half + is_odd) >> _DROPPED_BITS) - _EXPONENT_SHIFT
    subnormal = (magnitude / _SUBNORMAL_STEP).round()
    code = torch.where(magnitude < _SMALLEST_NORMAL, subnormal, normal).to(torch.uint8)
    return torch.where(wide.signbit(), code | 0x80, code).masked_fill(wide.isnan(), _NAN)


def decode(codes: torch.Tensor) -> torch.Tensor:
    """float16, exactly."""
    return (codes.to(torch.int16) << 8).view(torch.float16)
