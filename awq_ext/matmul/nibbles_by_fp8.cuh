// 4-bit weights times FP8 x, in the float16 sums that matmul/sum_units.cuh describes.
#pragma once

#include "decode/nibbles_as_fp8.cuh"
#include "matmul/ring_reader.cuh"
#include "matmul/sum_units.cuh"
#include "ptx/wgmma.cuh"

namespace awq {

// A warp has a *part* for each of its accumulators' operands. In a folded tile they are the two halves of the
// tokens, and share their weights.
template <class C, int kFirstOperand>
class NibblesByFp8 : public RingReader<C> {
  using Ring = RingReader<C>;
  using Ring::advance, Ring::is_releasing_lane, Ring::next_stage, Ring::release, Ring::wait_until_filled;
  using Ring::cursor_, Ring::groups_, Ring::lane_, Ring::range_;
  using Decoder = NibblesAsFp8<C::Layout::kTraits.packing.picks_bytes>;
  using Sums = uint32_t[C::kOperands][C::kTokens / 4];
  using Units = SumUnits<typename C::Scale>;

 public:
  using Ring::Ring;
  // What the accumulators still lack. With all of the decoder's factor, a token's scale could overflow.
  static constexpr float kAccumulatorFactor = Decoder::kFactor / 2;

  AWQ_DEVICE void add_to(Accumulators<C>& accumulators, StageRange range) {
    range_ = range;
    Ring::with_run_length([&](auto chunks) AWQ_INLINE { multiply<decltype(chunks)::value>(accumulators); });
  }

 private:
  static constexpr int kStagesPerPromotion = 8;  // at most

  static AWQ_HOST_DEVICE constexpr int operand_of(int part) {
    return C::kFolded ? kFirstOperand : kFirstOperand + part;
  }

  static AWQ_DEVICE void promote(Accumulators<C>& accumulators, const Sums& sums, const Units& units) {
#pragma unroll
    for (int part = 0; part < C::kOperands; ++part) {
      const float2 scales = units.before(operand_of(part), Decoder::kFactor / kAccumulatorFactor);
#pragma unroll
      for (int i = 0; i < C::kTokens / 4; i += 4)
        ptx::add_scaled(accumulators.operand[part] + 2 * i, sums[part] + i, scales);
    }
  }

  // The last promotion is the loop's own: a copy after the loop makes ptxas spill. After the last stage, what
  // is loaded ahead goes unused.
  template <int kRunChunks>
  AWQ_DEVICE void multiply(Accumulators<C>& accumulators) {
    wait_until_filled();
    const Stage<C>* ahead = &next_stage();
    Units units(ahead->weights.load_scales(0, cursor_),
                C::kFolded || C::kPaired ? 2 * kFirstOperand + lane_ % 2 : lane_ % 4);
    Decoder decoder;
    decoder.enter(ahead->weights.load_zeros(0, cursor_));
    ChunkWords words = ahead->weights.load_chunk(0, cursor_),
               weights = pinned(decoder.decode(words, kFirstOperand));
    Sums sums = {};
    uint2 ratios[C::kOperands] = {};
    int index = range_.begin;
    bool goes_on;
#pragma unroll 1
    do {
      const Stage<C>& stage = *ahead;
      const int own = advance();
      goes_on = index + 1 < range_.end;
      unroll<kChunksPerStage>([&](auto chunk) AWQ_INLINE {
        constexpr int kNext = (decltype(chunk)::value + 1) % kChunksPerStage;
        constexpr bool kBeginsRun = decltype(chunk)::value % kRunChunks == 0,
                       kEndsRun = kNext % kRunChunks == 0;
        const ChunkWords present = words;
        FragmentPairs scales;
        uint32_t zeros;
        unroll<C::kOperands>([&](auto part) AWQ_INLINE {
          if constexpr (kBeginsRun) {
#pragma unroll
            for (int i = 0; i < C::kTokens / 4; i += 4) ptx::scale_in_place(sums[part] + i, ratios[part]);
          }
          if constexpr (part > 0 && !C::kFolded) weights = pinned(decoder.decode(present, operand_of(part)));
          start_wgmma(sums[part], weights, x_of(stage, chunk, C::kFolded ? part * C::kTokens : 0));
          if constexpr (part == 0) {
            if constexpr (kNext == 0) ahead = goes_on ? &next_stage() : ahead;
            words = ahead->weights.load_chunk(kNext, cursor_);
            if constexpr (kEndsRun) {
              const int group = kNext ? groups_.within(index, kNext) : 0;
              scales = ahead->weights.load_scales(group, cursor_);
              zeros = ahead->weights.load_zeros(group, cursor_);
            }
          }
          if constexpr (chunk == 2 && part + 1 == C::kOperands) {
            if (goes_on) wait_until_filled();
          }
          if constexpr (!C::kFolded || part == 0) ptx::wgmma_wait<1>();
        });
        if constexpr (kEndsRun) decoder.enter(zeros);
        weights = pinned(decoder.decode(words, kFirstOperand));
        if constexpr (kEndsRun) {
          const bool is_due = !goes_on || unsigned(index + 1 - range_.begin) % kStagesPerPromotion == 0;
          units.template enter<kRunChunks * kChunkDepth>(scales, kNext == 0 && is_due);
#pragma unroll
          for (int part = 0; part < C::kOperands; ++part)
            ratios[part] = C::kFolded && part ? ratios[0] : units.ratios(operand_of(part));
          ptx::wgmma_wait<0>();
          if constexpr (kNext == 0) release(own, is_releasing_lane());
          if (units.promotes()) promote(accumulators, sums, units);
        }
      });
      ++index;
    } while (goes_on);
  }

  static AWQ_DEVICE uint64_t x_of(const Stage<C>& stage, int chunk, int token = 0) {
    return ptx::swizzled_operand(stage.x, token * kStageDepth + chunk * kChunkDepth);
  }

  static AWQ_DEVICE ChunkWords pinned(ChunkWords weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::pin(weights.word[i]);
    return weights;
  }

  static AWQ_DEVICE void start_wgmma(uint32_t (&sums)[C::kTokens / 4], const ChunkWords& weights,
                                     uint64_t x) {
    ptx::wgmma_fence();
    ptx::wgmma_e4m3(sums, weights.word, x);
    ptx::wgmma_commit();
  }
};

}  // namespace awq
