// The units of the tensor cores' running sums of 4-bit weights times FP8 x.
//
// Other instructions take time from the tensor cores, and adding each group's sums to fp32 accumulators would
// take a third of it. Hopper keeps only 13 bits of an FP8 sum in any case. So the sums are float16, two to a
// register, and count in units of the present group's scale. At a new group they are multiplied by the ratio
// of the scales. They are *promoted* to the fp32 accumulators when the caller says so, and whenever the
// scales differ so much that a sum could overflow or lose its bits.
#pragma once

#include "decode/weight_tile.cuh"
#include "ptx/bits.cuh"

namespace awq {

// By a whole warp, in which each lane follows one of its four fragments.
template <class Scale>
class SumUnits {
 public:
  AWQ_DEVICE SumUnits(const FragmentPairs& first, int fragment)
      : own_bytes_(0x1010 + 0x2222 * fragment), present_(own_of(first)) {}

  // Decides on the next group, and needs none of the sums. At most kRows are added for each.
  template <int kRows>
  AWQ_DEVICE void enter(const FragmentPairs& scales, bool must_promote) {
    constexpr int kMostGroups =
        4096 / kRows;  // a row adds at most 448 * 15 / 2^9, so the sums stay below 54,000
    before_ = present_, present_ = own_of(scales);
    const float ratio = before_ * ptx::reciprocal(present_);
    const float groups = fmaf(groups_, fabsf(ratio), 1), least = fminf(least_, 1) * fabsf(ratio);
    promotes_ = __any_sync(kAllLanes, must_promote | !(groups <= kMostGroups && least >= 0x1p-5f));
    groups_ = promotes_ ? 1 : groups, least_ = promotes_ ? 1 : least;
    ratio_ = promotes_ ? 0 : Pair<Half>::round(ratio, ratio);
  }

  AWQ_DEVICE bool promotes() const { return promotes_; }
  // Of an operand's two fragments. After a promotion the ratios are zero.
  AWQ_DEVICE uint2 ratios(int operand) const {
    return {of(ratio_, 2 * operand), of(ratio_, 2 * operand + 1)};
  }
  AWQ_DEVICE float2 before(int operand, float factor) const {
    return {of(before_ * factor, 2 * operand), of(before_ * factor, 2 * operand + 1)};
  }

 private:
  template <class T>
  static AWQ_DEVICE T of(T value, int fragment) {
    return __shfl_sync(kAllLanes, value, fragment, kFragments);
  }

  AWQ_DEVICE float own_of(const FragmentPairs& scales) const {
    const uint32_t* each = scales.fragment;
    return Pair<Scale>::low(__byte_perm(__byte_perm(each[0], each[1], 0x5410),
                                        __byte_perm(each[2], each[3], 0x5410), own_bytes_));
  }

  uint32_t own_bytes_, ratio_ = 0;
  float present_, before_ = 0;
  float groups_ = 1, least_ = 1;  // the sum and the least of the scales in the sums, over the present one
  bool promotes_ = false;
};

}  // namespace awq
