// Chooses each token's experts, and sorts the choices into blocks for the grouped GEMM. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

// All are contiguous, and no size is zero.
struct TopK {
  float* weights;  // [tokens, k], as are the next two
  int* ids;
  int* indices;
  const float* logits;  // [tokens, experts]
  int tokens, experts, k;
};

void launch_topk_softmax(const TopK& topk, const Device& device, Stream stream);

inline constexpr int kMaxAlignedExperts = 4096;  // two counters each in shared memory

// All are contiguous, and the outputs are long enough for any routing.
struct Alignment {
  int* sorted_slots;
  int* block_experts;
  int* count;
  const void* ids;  // [slots], of any value
  bool ids_are_64_bit;
  int slots, experts, block_size;
};

void launch_align_slots(const Alignment& alignment, const Device& device, Stream stream);

}  // namespace awq
