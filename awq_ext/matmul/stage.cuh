// Shared memory and registers as both tensor-core loops see them.
#pragma once

#include "decode/weight_tile.cuh"
#include "matmul/schedule.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mbarrier.cuh"

namespace awq {

// Under mma, a tile that cannot interleave makes ptxas spill. FP8 codes of x come interleaved.
template <class C>
using Weights = WeightTile<typename C::Matrix, C::kWarpsAcross,
                           C::kLoop == MainLoop::kMma || C::kTileTokens <= 32 || C::kHasFp8X>;

template <class C>
inline constexpr bool kCanScaleAccumulators =
    C::kTokens <= Weights<C>::template kMostTokensScalingAccumulators<typename C::Value>;

template <class C>
inline constexpr bool kHasColumnScales = C::Layout::kTraits.scales.has_column_scales;

// x is kept in panels 128 bytes wide, the widest that a swizzle covers.
inline constexpr int kPanelDepth = 64;  // in 16-bit elements

template <class C>
struct alignas(1024) Stage {
  uint4 x[C::kPanels][C::kTileTokens][8];
  Weights<C> weights;
};

// The decoder needs more registers than most, in a tile that has the fewest.
template <class C>
inline constexpr bool kIsCrowded =
    C::Layout::kTraits.packing.crowds_wgmma && C::kColumns == 256 && C::kBlocksPerSm == 2;

template <class C>
inline constexpr bool kHasSpareRegisters =
    C::kLoop == MainLoop::kWgmma && C::kTokens <= 128 && !(kIsCrowded<C> && C::kTokens == 32);

template <class C, bool kScaleWeights, bool kInterleaved>
using Mode =
    DecodeMode<typename C::Value, typename C::Scale, kScaleWeights, kInterleaved, kHasSpareRegisters<C>>;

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

  // What Tile::fixed_bytes has after the barriers.
  template <class T>
  AWQ_DEVICE T* fixed() const {
    return reinterpret_cast<T*>(&barriers + 1);
  }

  AWQ_DEVICE typename Weights<C>::Cursor cursor(int warp, int lane) const {
    const int operand = C::kWarps > C::kWarpsAcross ? warp / C::kWarpsAcross : 0;
    return {fixed<char>() + operand * C::kCursorBytes, warp - operand * C::kWarpsAcross, lane};
  }

  AWQ_DEVICE Stage<C>& stage(int entry) const {
    return *reinterpret_cast<Stage<C>*>(ring + entry * stage_bytes);
  }

  static AWQ_DEVICE SharedMemory get(const Plan& plan) {
    extern __shared__ __align__(1024) char memory[];
    // The shuffle stops ptxas from deriving the address again, from a slow special register, in every lap.
    auto* base = static_cast<char*>(__cvta_shared_to_generic(from_lane(ptx::shared_address(memory), 0)));
    return {*reinterpret_cast<Barriers*>(base), base + C::kFixedBytes,
            C::kStageBytesVary ? plan.stage_bytes : C::kMostStageBytes};
  }
};

// Gathers x for the grouped GEMM, by kThreads threads. Rows of padding keep whatever they held: tokens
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

// One thread's share of the tile's accumulators, in the register order of mma and wgmma alike.
template <class C>
struct Accumulators {
  float operand[C::kOperands][C::kTokens / 2] = {};

  // Of eight tokens: token 2 * (lane % 4) and the next, for each of the operand's two fragments.
  AWQ_DEVICE float4 of_block(int index, int block) const {
    const float* sum = operand[index] + 4 * block;
    return {sum[0], sum[1], sum[2], sum[3]};
  }

  AWQ_DEVICE void multiply(float factor) {
#pragma unroll
    for (int i = 0; i < C::kOperands * C::kTokens / 2; ++i)
      operand[i % C::kOperands][i / C::kOperands] *= factor;
  }

  // By the fragments' four. The previous kernel may have written them.
  template <int kFirstOperand>
  AWQ_DEVICE void scale_columns(const float* from) {
    const float4 v = ptx::load_past_l1(reinterpret_cast<const float4*>(from));
    scale<kFirstOperand>(FragmentFloats{{v.x, v.y, v.z, v.w}}.times(Weights<C>::kColumnFactor));
  }

  template <int kFirstOperand>
  AWQ_DEVICE void scale(const FragmentFloats& scales) {
#pragma unroll
    for (int i = 0; i < C::kOperands * C::kTokens / 2; ++i) {
      const int index = i % C::kOperands, at = i / C::kOperands;
      operand[index][at] *= scales.fragment[2 * (kFirstOperand + index) + at / 2 % 2];
    }
  }

  // Moves every eight tokens down by so many places, so that a loop can reach them all without indexing
  // registers.
  template <int kBlocks>
  AWQ_DEVICE void shift_down() {
#pragma unroll
    for (int i = 4 * kBlocks; i < C::kTokens / 2; ++i) {
#pragma unroll
      for (auto& sums : operand) sums[i - 4 * kBlocks] = sums[i];
    }
  }

  AWQ_DEVICE void add_to_block(int index, int block, float4 addend) {
    float* sum = operand[index] + 4 * block;
    sum[0] += addend.x, sum[1] += addend.y, sum[2] += addend.z, sum[3] += addend.w;
  }

  AWQ_DEVICE void add_scaled(const Accumulators& unscaled, const FragmentFloats& scales) {
    static_assert(!C::kPaired);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < C::kTokens / 4; ++i) {
        const int at = i / 2 * 4 + fragment % 2 * 2 + i % 2;
        float& sum = operand[fragment / 2][at];
        sum = fmaf(scales.fragment[fragment], unscaled.operand[fragment / 2][at], sum);
      }
    }
  }
};

}  // namespace awq
