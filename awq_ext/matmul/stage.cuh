// Shared memory and registers as both tensor-core loops see them.
#pragma once

#include "layouts/weight_tile.cuh"
#include "matmul/schedule.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mbarrier.cuh"

namespace awq {

template <class C>
using Weights = WeightTile<typename C::Matrix, C::kWarps>;

template <class C>
inline constexpr bool kCanScaleSums =
    C::kTokens <= Weights<C>::template kMostTokensScalingSums<typename C::Value>;

// x is kept in panels 128 bytes wide, the widest that a swizzle covers.
inline constexpr int kPanelDepth = 64;
inline constexpr int kPanels = kStageDepth / kPanelDepth;

template <class C>
struct alignas(1024) Stage {
  uint4 x[kPanels][C::kTokens][8];
  Weights<C> weights;
};

template <class C, bool kScaleWeights, bool kInterleaved>
using Mode = DecodeMode<typename C::Value, typename C::Scale, kScaleWeights, kInterleaved>;

struct alignas(kBarrierBytes) Barriers {
  ptx::Barrier filled[kMaxStages], drained[kMaxStages], inbox;
  ptx::Barrier landed[kMaxStages];  // a step before `filled`, where x must be interleaved
  Route route;                      // no barrier, but there is room for it here
};

template <class C>
struct SharedMemory {
  static_assert(sizeof(Stage<C>) == C::kMostStageBytes && sizeof(Barriers) == kBarrierBytes,
                "the planner sizes shared memory from tiles.h");
  Barriers& barriers;
  char* ring;
  int stage_bytes;

  AWQ_DEVICE typename Weights<C>::Cursor cursor(int warp, int lane) const {
    return {&barriers + 1, warp, lane};
  }

  AWQ_DEVICE Stage<C>& stage(int slot) const {
    return *reinterpret_cast<Stage<C>*>(ring + slot * stage_bytes);
  }

  static AWQ_DEVICE SharedMemory get(const Plan& plan) {
    extern __shared__ __align__(1024) char memory[];
    // The shuffle stops ptxas from deriving the address again, from a slow special register, in every lap.
    auto* base =
        static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, ptx::shared_address(memory), 0)));
    return {*reinterpret_cast<Barriers*>(base), base + C::kFixedBytes,
            C::Layout::kFormat == Format::kExl2 ? plan.stage_bytes : C::kMostStageBytes};
  }
};

// Gathers x for the grouped product, by kThreads threads. Rows of padding keep whatever they held: tokens
// never mix, and those are not stored.
template <int kThreads, class C>
AWQ_DEVICE void copy_routed_activations(Stage<C>& stage, const Matmul<typename C::Layout>& matmul,
                                        const Route& route, int row, int thread) {
  static_assert(!Weights<C>::kCanInterleave);
  constexpr int kVectors = kStageDepth / 8;
  const int vector = thread % kVectors, k = row + 8 * vector;
  const auto* x = static_cast<const uint16_t*>(matmul.buffers.x) + k;
#pragma unroll 2
  for (int token = thread / kVectors; token < route.tokens; token += kThreads / kVectors) {
    if (route.y_row[token] < 0) continue;
    ptx::copy_async(&stage.x[vector / 8][token][swizzle<8>(token, vector % 8)],
                    x + route.x_row[token] * matmul.buffers.x_stride, k < matmul.problem.k);
  }
}

// One thread's share of the tile's sums, in the register order of mma and wgmma alike.
template <class C>
struct Sums {
  float operand[2][C::kTokens / 2] = {};

  // Token 8 * block + 2 * (lane % 4) + parity.
  AWQ_DEVICE float& at(int block, int slot, int parity) {
    return operand[slot / 2][4 * block + slot % 2 * 2 + parity];
  }

  AWQ_DEVICE void add_scaled(Sums& unscaled, const SlotFloats& scales) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < C::kTokens / 4; ++i)
        at(i / 2, slot, i % 2) =
            fmaf(scales.slot[slot], unscaled.at(i / 2, slot, i % 2), at(i / 2, slot, i % 2));
    }
  }
};

}  // namespace awq
