// What a layout gives the tensor-core loops.
//
// They compute the transposed product: weights are the A operand and tokens the narrow side. A warp owns 32
// columns, as two 16-row A operands. Each thread sees four of them, its *slots*: slots 0 and 1 are rows
// lane / 4 and lane / 4 + 8 of the first operand, slots 2 and 3 the same rows of the second. Which column a
// slot holds is the layout's choice; `gather` undoes it.
#pragma once

#include "core/numeric.cuh"

namespace awq {

inline constexpr int kSlots = 4;

// A 16-bit value for each slot, repeated in both halves of its register.
struct SlotPairs {
  uint32_t slot[kSlots];
};

// One stage of a block's packed weights in shared memory, with the means to fill and decode it.
template <class Layout, int kWarps>
struct WeightTile;

// Where vector `index` of a row of kVectors 16-byte vectors is kept, so that eight rows of one index fall
// into different banks. These are the tensor memory accelerator's 64- and 128-byte swizzles.
template <int kVectors>
AWQ_DEVICE int swizzle(int row, int index) {
  static_assert(kVectors == 4 || kVectors == 8);
  return index ^ (unsigned(row) * kVectors / 8 % kVectors);
}

}  // namespace awq
