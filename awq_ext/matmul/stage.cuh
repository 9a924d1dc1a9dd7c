// Shared memory and registers as both tensor-core loops see them.
#pragma once

#include "layouts/weight_tile.cuh"
#include "matmul/schedule.cuh"
#include "ptx/mbarrier.cuh"

namespace awq {

template <class C>
using Weights = WeightTile<typename C::Layout, C::kWarps>;

// x is kept in panels 128 bytes wide, the widest that a swizzle covers.
inline constexpr int kPanelDepth = 64;
inline constexpr int kPanels = kStageDepth / kPanelDepth;

template <class C>
struct alignas(1024) Stage {
  uint4 x[kPanels][C::kTokens][8];
  Weights<C> weights;
};

struct alignas(kBarrierBytes) Barriers {
  ptx::Barrier filled[kMaxStages], drained[kMaxStages], inbox;
};

template <class C>
struct SharedMemory {
  static_assert(sizeof(Stage<C>) == C::kStageBytes && sizeof(Barriers) == kBarrierBytes,
                "the planner sizes shared memory from tiles.h");
  Barriers& barriers;
  Stage<C>* stages;

  static AWQ_DEVICE SharedMemory get() {
    extern __shared__ __align__(1024) char memory[];
    // The shuffle stops ptxas from deriving the address again, from a slow special register, in every lap.
    auto* base =
        static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(0xffffffff, ptx::shared_address(memory), 0)));
    return {*reinterpret_cast<Barriers*>(base), reinterpret_cast<Stage<C>*>(base + kBarrierBytes)};
  }
};

// One thread's share of the tile's sums, in the register order of mma and wgmma alike.
template <class C>
struct Sums {
  float operand[2][C::kTokens / 2] = {};

  // Token 8 * block + 2 * (lane % 4) + parity.
  AWQ_DEVICE float& at(int block, int slot, int parity) {
    return operand[slot / 2][4 * block + slot % 2 * 2 + parity];
  }
};

}  // namespace awq
