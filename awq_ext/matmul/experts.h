// The grouped GEMM of an MoE. A row of y is a *slot*: one token's choice of one expert.
#pragma once

#include <algorithm>

#include "core/common.h"

namespace awq {

inline constexpr int kExpertBlock = 16;          // positions of the sorted list that share an expert
inline constexpr int kMostRoutedTokens = 64;     // in a tile that is not elastic
inline constexpr int kTileQueueBytes = 6144;     // of an elastic tile's shared memory
inline constexpr int kMostSlotsPerSweep = 4096;  // see sweep.cuh

// No routing needs more: every block holds a slot, and only an expert's last block has padding.
inline int64_t most_expert_blocks(int64_t slots, int64_t experts, int64_t block = kExpertBlock) {
  return std::min(slots, (slots + experts * (block - 1)) / block);
}

// On the device, where any of it may be out of range.
struct Routing {
  const int* slots;      // [length], sorted by expert
  const int* experts;    // one for each block of those
  const int* count;      // of the positions in use
  const float* weights;  // of the slots, or null
  int length;
  int slots_per_x_row;
};

}  // namespace awq
