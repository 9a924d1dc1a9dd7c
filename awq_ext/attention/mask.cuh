// Finds the run of positions that a sample's mask spans, so that padding and an unused tail are never read.
#pragma once

#include "attention/attention.h"
#include "core/warp.cuh"

namespace awq {

struct MaskSpan {
  int begin, end, count;  // of the positions that are set

  AWQ_DEVICE void join(const MaskSpan& other) {
    begin = min(begin, other.begin), end = max(end, other.end), count += other.count;
  }

  AWQ_DEVICE bool has_holes() const { return count < end - begin; }

  // By the whole block. `scratch` is shared memory with room for a span from each warp.
  static AWQ_DEVICE MaskSpan of(const uint8_t* mask, int length, MaskSpan* scratch) {
    MaskSpan span{length, 0, 0};
#pragma unroll 8
    for (int position = threadIdx.x; position < length; position += blockDim.x) {
      if (mask[position]) span.join({position, position + 1, 1});
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      const auto across = [&](int value) { return from_partner(value, distance); };
      span.join({across(span.begin), across(span.end), across(span.count)});
    }
    if (lane_index() == 0) scratch[threadIdx.x / 32] = span;
    __syncthreads();
    span = scratch[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) span.join(scratch[warp]);
    return span.count ? span : MaskSpan{};
  }
};

}  // namespace awq
