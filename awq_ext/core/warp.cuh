// A thread's place in its warp, and sums and maxima over lanes.
#pragma once

#include "core/common.h"

namespace awq {

inline constexpr unsigned kAllLanes = 0xffffffff;

// Through a shuffle, so that the compiler knows that the whole warp agrees on it.
AWQ_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
AWQ_DEVICE int lane_index() { return threadIdx.x % 32; }

// These combine the lanes that agree in lane % kStride, and give each the same result.
template <int kStride = 1, class T>
AWQ_DEVICE T sum_over_lanes(T value) {
#pragma unroll
  for (int bit = kStride; bit < 32; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kStride = 1, class T>
AWQ_DEVICE T max_over_lanes(T value) {
#pragma unroll
  for (int bit = kStride; bit < 32; bit *= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

}  // namespace awq
