// FP8 weights times FP8 x. The tensor cores keep too few bits for a long sum, so theirs never spans more than
// a group or a stage. There are registers for only one such sum, so a warp's operands take turns. The tiled
// layout's words are operands as they are.
#pragma once

#include "matmul/ring_reader.cuh"
#include "ptx/wgmma.cuh"

namespace awq {

template <class C, int kFirstOperand>
class Fp8ByFp8 : public RingReader<C> {
  using Ring = RingReader<C>;
  using Ring::advance, Ring::is_releasing_after, Ring::next_stage, Ring::release, Ring::wait_until_filled;
  using Ring::cursor_, Ring::groups_, Ring::range_;

 public:
  using Ring::Ring;
  static constexpr float kAccumulatorFactor = 1;

  AWQ_DEVICE void add_to(Accumulators<C>& accumulators, StageRange range) {
    range_ = range;
    Ring::with_run_length([&](auto chunks) AWQ_INLINE { multiply<decltype(chunks)::value>(accumulators); });
  }

 private:
  template <int kRunChunks>
  AWQ_DEVICE void multiply(Accumulators<C>& accumulators) {
    float sum[C::kTokens / 2] = {};
#pragma unroll 1
    for (int index = range_.begin; index < range_.end; ++index) {
      wait_until_filled();
      const Stage<C>& stage = next_stage();
      unroll<kChunksPerStage / kRunChunks * C::kOperands>([&](auto turn) AWQ_INLINE {
        constexpr int kOwn = decltype(turn)::value % C::kOperands,
                      kFirst = decltype(turn)::value / C::kOperands * kRunChunks;
        const auto own = [](uint4 v) { return kFirstOperand + kOwn ? uint2{v.z, v.w} : uint2{v.x, v.y}; };
        uint32_t weights[kRunChunks][4];
#pragma unroll
        for (int i = 0; i < 2 * kRunChunks; ++i) {
          const uint2 two = own(stage.weights.load_piece(2 * kFirst + i, cursor_));
          weights[i / 2][i % 2 * 2] = two.x, weights[i / 2][i % 2 * 2 + 1] = two.y;
        }
        const auto scales = bit_cast<float2>(
            own(stage.weights.load_scales(kFirst ? groups_.within(index, kFirst) : 0, cursor_)));
        ptx::wgmma_fence();
        unroll<kRunChunks>([&](auto i) AWQ_INLINE {
          ptx::wgmma_e4m3<(decltype(i)::value > 0)>(
              sum, weights[i], ptx::swizzled_operand(stage.x, (kFirst + i) * kChunkDepth));
        });
        ptx::wgmma_commit();
        const bool is_releasing = is_releasing_after(scales.x + scales.y);
        ptx::wgmma_wait<0>();
        if constexpr (kOwn + 1 == C::kOperands && kFirst + kRunChunks == kChunksPerStage)
          release(advance(), is_releasing);
#pragma unroll
        for (int i = 0; i < C::kTokens / 2; i += 8)
          ptx::add_scaled(accumulators.operand[kOwn] + i, sum + i, scales);
      });
    }
  }
};

}  // namespace awq
