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
  bool writes_padding = false;  // as `slots`; otherwise the caller has
};

void launch_align_slots(const Alignment& alignment, const Device& device, Stream stream);

// Adds up each token's slots by their shares. All are contiguous, and no size is zero but `top`.
struct SlotSum {
  void* out;             // [tokens, width], as is the residual
  const void* slots;     // [tokens, top, width]
  const float* shares;   // [tokens, top]
  const void* residual;  // or null
  int tokens, top, width;
  bool normalizes;  // whether the shares are divided by their sum
};

void launch_sum_slots(const SlotSum& sum, DType dtype, const Device& device, Stream stream);

}  // namespace awq
