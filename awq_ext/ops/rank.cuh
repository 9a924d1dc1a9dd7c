// A logit and its index as one integer.
#pragma once

#include <cfloat>

#include "core/warp.cuh"

namespace awq {

// Orders logits with NaN highest, and then by falling index. No two are equal, and none is zero or
// all ones.
using Rank = unsigned long long;

AWQ_DEVICE Rank rank_of(float logit, int index) {
  const int bits = isnan(logit) ? 0x7FC00000 : logit == 0 ? 0 : __float_as_int(logit);
  const unsigned ordered = bits < 0 ? ~bits : bits | 0x80000000;
  return Rank{ordered} << 32 | ~unsigned(index);
}

AWQ_DEVICE int index_of(Rank rank) { return ~unsigned(rank); }

AWQ_DEVICE float logit_of(Rank rank) {
  const int ordered = rank >> 32;
  return __int_as_float(ordered < 0 ? ordered & 0x7FFFFFFF : ~ordered);
}

AWQ_DEVICE Rank best_of_warp(Rank rank) {
#if __CUDA_ARCH__ >= 800
  const unsigned high = __reduce_max_sync(kAllLanes, unsigned(rank >> 32));
  return Rank{high} << 32 | __reduce_max_sync(kAllLanes, rank >> 32 == high ? unsigned(rank) : 0);
#else
  return max_over_lanes(rank);
#endif
}

}  // namespace awq
