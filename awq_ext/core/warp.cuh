// A thread's place in its warp, and what lanes tell each other.
//
// A warp is 32 lanes on every GPU. A wave of 64 holds two, and nothing here lets one see the other.
#pragma once

#include "core/runtime.cuh"

namespace awq {

AWQ_DEVICE int lane_index() { return threadIdx.x % 32; }

#if AWQ_HIP
template <class T>
AWQ_DEVICE T from_lane(T value, int lane) {
  return __shfl(value, lane, 32);
}

template <class T>
AWQ_DEVICE T from_partner(T value, int flipped_bits) {
  return __shfl_xor(value, flipped_bits, 32);
}

AWQ_DEVICE uint32_t lanes_where(bool condition) { return __ballot(condition) >> (__lane_id() & 32); }

AWQ_DEVICE uint32_t lanes_with_equal(int value) {
  uint32_t lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= uint32_t(from_lane(value, lane) == value) << lane;
  return lanes;
}
#else
inline constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
AWQ_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
AWQ_DEVICE T from_partner(T value, int flipped_bits) {
  return __shfl_xor_sync(kAllLanes, value, flipped_bits);
}

AWQ_DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
AWQ_DEVICE uint32_t lanes_with_equal(int value) { return __match_any_sync(kAllLanes, value); }
#endif

// Through a shuffle, so that the compiler knows that the whole warp agrees on it.
AWQ_DEVICE int warp_index() { return from_lane(threadIdx.x / 32, 0); }

// Of the lanes up to and including this one.
AWQ_DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = from_lane(value, max(lane_index() - distance, 0));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// These combine the lanes that agree in lane % kStride, and give each the same result.
template <int kStride = 1, class T>
AWQ_DEVICE T sum_over_lanes(T value) {
#pragma unroll
  for (int bit = kStride; bit < 32; bit *= 2) value += from_partner(value, bit);
  return value;
}

template <int kStride = 1, class T>
AWQ_DEVICE T max_over_lanes(T value) {
#pragma unroll
  for (int bit = kStride; bit < 32; bit *= 2) value = max(value, from_partner(value, bit));
  return value;
}

}  // namespace awq
