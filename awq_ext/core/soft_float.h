// Rounds a float to bfloat16 and to E5M2, for HIP, whose own types differ from one ROCm to the next.
// To nearest, ties to even. Plain C++.
#pragma once

#include "core/common.h"

namespace awq {

inline constexpr uint32_t kFloatInfinity = 0x7f800000, kFloatMagnitude = 0x7fffffff;

AWQ_HOST_DEVICE constexpr uint32_t shift_rounding(uint32_t value, int shift) {
  return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

AWQ_HOST_DEVICE constexpr uint16_t to_bfloat16_bits(uint32_t bits) {
  return (bits & kFloatMagnitude) > kFloatInfinity ? 0x7fff : shift_rounding(bits, 16);
}

// It saturates.
AWQ_HOST_DEVICE constexpr uint8_t to_e5m2_bits(uint32_t bits) {
  constexpr uint32_t kLargest = 0x47600000, kRebias = 127 - 15;
  const uint32_t magnitude = bits & kFloatMagnitude, sign = bits >> 31 << 7;
  if (magnitude > kFloatInfinity) return 0x7f;
  if (magnitude >= kLargest) return sign | 0x7b;
  const int exponent = int(magnitude >> 23) - int(kRebias);
  if (exponent > 0) return sign | shift_rounding(magnitude - (kRebias << 23), 21);
  return exponent < -2 ? sign : sign | shift_rounding((magnitude & 0x7fffff) | 0x800000, 22 - exponent);
}

}  // namespace awq
