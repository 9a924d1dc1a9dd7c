// For AWQ GEMV-fast scales whose padded shape fits several group sizes.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

struct GroupCounts {
  int rising[10];  // one each for groups of 32 and 64, and up to eight for larger ones
  int size = 0;
};

// Takes the first possible count that leaves only zeros as the scales' padding, and repeats the rows of
// scales and offsets to make `new_groups`, a multiple of every possible count. Rows have n 16-bit values, and
// n is a multiple of 4.
struct Regroup {
  const void *scales, *offsets;
  void *new_scales, *new_offsets;
  int n, new_groups;
  GroupCounts possible;
};

void launch_regroup(const Regroup& regroup, const Device& device, Stream stream);

}  // namespace awq
