// A softmax that takes its terms in any number of parts.
#pragma once

#include <cfloat>

#include "attention/attention.h"
#include "core/elements.cuh"
#include "core/warp.cuh"
#include "ptx/bits.cuh"

namespace awq {

struct alignas(8) Softmax {
  float peak = -FLT_MAX;  // finite, so that two empty parts merge without NaN
  float total = 0;

  // Returns the factor for what was summed under the old peak.
  AWQ_DEVICE float raise_peak(float score) {
    const float old = peak;
    peak = fmaxf(peak, score);
    const float factor = ptx::exp2(old - peak);
    total *= factor;
    return factor;
  }

  AWQ_DEVICE float add(float score) {
    const float weight = ptx::exp2(score - peak);
    total += weight;
    return weight;
  }
};

// What one warp gives its block.
template <int kSize>
using Records = float[kHeadsPerBlock][record_floats(kSize)];

AWQ_DEVICE void write_softmax(float* record, int head_size, Softmax softmax) {
  *reinterpret_cast<Softmax*>(record + head_size) = softmax;
}

// Four elements of a record.
struct Partial {
  Softmax softmax;
  Vector<float> sums{};

  static AWQ_DEVICE Partial read(const float* record, int head_size, int element) {
    return {*reinterpret_cast<const Softmax*>(record + head_size), Vector<float>::load(record + element)};
  }

  AWQ_DEVICE void write(float* record, int head_size, int element) const {
    sums.store(record + element);
    if (element == 0) write_softmax(record, head_size, softmax);
  }

  AWQ_DEVICE void raise_peak(float peak) {
    const float factor = softmax.raise_peak(peak);
#pragma unroll
    for (float& sum : sums.element) sum *= factor;
  }

  template <int kCount>
  AWQ_DEVICE void merge(const Partial (&others)[kCount]) {
    float peak = softmax.peak;
#pragma unroll
    for (const Partial& other : others) peak = fmaxf(peak, other.softmax.peak);
    raise_peak(peak);
#pragma unroll
    for (const Partial& other : others) {
      const float factor = ptx::exp2(other.softmax.peak - peak);
      softmax.total += factor * other.softmax.total;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.element[i] += factor * other.sums[i];
    }
  }

  template <int kStride>
  AWQ_DEVICE void merge_over_lanes() {
    raise_peak(max_over_lanes<kStride>(softmax.peak));
    softmax.total = sum_over_lanes<kStride>(softmax.total);
#pragma unroll
    for (float& sum : sums.element) sum = sum_over_lanes<kStride>(sum);
  }

  // With no positions, the result is zero.
  template <class T>
  AWQ_DEVICE void finish(T* out) const {
    const float reciprocal = softmax.total == 0 ? 0 : __fdividef(1, softmax.total);
    Vector<T, 4>::rounding([&](int i) { return sums[i] * reciprocal; }).store(out);
  }
};

}  // namespace awq
