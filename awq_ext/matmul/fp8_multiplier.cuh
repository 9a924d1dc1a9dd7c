// Multiplies a run of stages by FP8 x, and the result by the tokens' scales. No weight is rounded.
#pragma once

#include "matmul/fp8_by_fp8.cuh"
#include "matmul/nibbles_by_fp8.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template <class C, int kFirstOperand>
using Fp8Loop = std::conditional_t<C::Layout::kTraits.number.most_bits == 4, NibblesByFp8<C, kFirstOperand>,
                                   Fp8ByFp8<C, kFirstOperand>>;

template <class C, int kFirstOperand>
class Fp8Multiplier : public Fp8Loop<C, kFirstOperand> {
  using Loop = Fp8Loop<C, kFirstOperand>;
  using RingReader<C>::lane_, RingReader<C>::matmul_, RingReader<C>::shared_;

 public:
  AWQ_DEVICE Fp8Multiplier(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp,
                           int lane)
      : Loop(matmul, shared, warp, lane), warp_(warp) {
    ptx::wait_for_previous_kernel();  // which writes the tokens' scales
  }

  // Into this warp's own shared memory, since no register is free to wait for them.
  AWQ_DEVICE void fetch_token_scales(Placement tile) const {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < C::kTokens; first += 32) {
      const int token = first + lane_;
      const float* from = matmul_.weights.token_scales + tile.token +
                          min(token + (C::kFolded ? kFirstOperand * C::kTokens : 0), tile.tokens - 1);
      ptx::copy_word_async(token_scales() + token, reinterpret_cast<const uint32_t*>(from), true);
    }
  }

  AWQ_DEVICE void add_to(Accumulators<C>& accumulators, StageRange range) {
    Loop::add_to(accumulators, range);
    if constexpr (C::kFolded) unfold(accumulators);
    ptx::wait_for_all_copies();
    __syncwarp();
    const auto* scales = reinterpret_cast<const float2*>(token_scales()) + lane_ % 4;
#pragma unroll
    for (int i = 0; i < C::kTokens / 2; i += 2) {
      const float2 given = scales[i / 4 * 4],
                   two = {given.x * Loop::kAccumulatorFactor, given.y * Loop::kAccumulatorFactor};
#pragma unroll
      for (auto& sums : accumulators.operand) sums[i] *= two.x, sums[i + 1] *= two.y;
    }
  }

 private:
  AWQ_DEVICE uint32_t* token_scales() const {
    return shared_.template fixed<uint32_t>() + warp_ * C::kTokens;
  }

  // The two warps of each 32 columns trade halves, so that each has both operands of one. A warp writes where
  // it has last read.
  AWQ_DEVICE void unfold(Accumulators<C>& accumulators) const {
    constexpr int kVectors = C::kTokens / 16, kTraded = 1 - kFirstOperand;  // in each of two rounds
    static_assert(sizeof(float4[C::kWarps][kVectors][32]) == kFoldBytes);
    auto* places = reinterpret_cast<float4(*)[kVectors][32]>(shared_.template fixed<uint32_t>() +
                                                             C::kWarps * C::kTokens);
    // FP8 x needs no interleaving, so these are free. synccheck refuses a hardware barrier in two places.
    ptx::Barrier& traded = shared_.barriers.landed[warp_ % C::kWarpsAcross];
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const int to = warp_ ^ round * C::kWarpsAcross;
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        places[to][i][lane_] = accumulators.of_block(kTraded, round * kVectors + i);
      traded.arrive(), traded.wait(round);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 v = places[to ^ C::kWarpsAcross][i][lane_];
        float* sum = accumulators.operand[kTraded] + 4 * (round * kVectors + i);
        sum[0] = v.x, sum[1] = v.y, sum[2] = v.z, sum[3] = v.w;
      }
    }
  }

  int warp_;
};

}  // namespace awq
