// Decodes a run of stages, and multiplies them by 16-bit x with wgmma.
#pragma once

#include "core/unroll.cuh"
#include "matmul/producer.cuh"
#include "matmul/ring_reader.cuh"
#include "ptx/wgmma.cuh"

namespace awq {

template <class C>
AWQ_DEVICE void pin(Accumulators<C>& accumulators) {
#pragma unroll
  for (int i = 0; i < C::kOperands * C::kTokens / 2; ++i)
    ptx::pin(accumulators.operand[i % C::kOperands][i / C::kOperands]);
}

// Starts the wgmmas for the stage's `step`th sixteen rows, and waits for all before them. Letting more
// run makes ptxas serialize every one.
template <int kFirstOperand, class C>
AWQ_DEVICE void start_step(Accumulators<C>& accumulators, bool add, Operands weights, const Stage<C>& stage,
                           int step) {
  constexpr int kStepsPerPanel = kPanelDepth / 16;
  const int offset = step / kStepsPerPanel * sizeof(stage.x[0]) + step % kStepsPerPanel * 32;
  const uint64_t x = ptx::swizzled_operand(stage.x, offset);
#pragma unroll
  for (int i = 0; i < 4 * C::kOperands; ++i) ptx::pin(weights.a[kFirstOperand + i / 4][i % 4]);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < C::kOperands; ++i) {
    add ? ptx::wgmma<typename C::Value, true>(accumulators.operand[i], weights.a[kFirstOperand + i], x)
        : ptx::wgmma<typename C::Value, false>(accumulators.operand[i], weights.a[kFirstOperand + i], x);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

// With few tokens that is no more work than scaling the weights, and much less for fp16 scales in bf16.
template <class C>
inline constexpr bool kScalesEachChunk =
    kCanScaleAccumulators<C> && Weights<C>::kGroupFollowsStep && C::kTokens <= (kIsCrowded<C> ? 8 : 16);

// How many quantization groups a stage may touch. Tiles that are short of registers cannot leave that to
// their tile loop, and have a loop for each case.
enum class Groups { kOne, kSeveral, kEither };

// The compiler drops the decoding of an operand that a paired warp leaves to the other.
template <class C, Groups kGroups, int kFirstOperand>
class Multiplier : public RingReader<C> {
  using Ring = RingReader<C>;
  using Ring::advance, Ring::is_releasing_after, Ring::is_releasing_lane, Ring::next_stage, Ring::release,
      Ring::wait_until_filled;
  using Ring::cursor_, Ring::groups_, Ring::matmul_, Ring::range_;

 public:
  using Ring::Ring;

  AWQ_DEVICE void add_to(Accumulators<C>& accumulators, StageRange range) {
    range_ = range;
    if (kGroups == Groups::kOne || (kGroups == Groups::kEither && groups_per_stage(matmul_.problem) == 1)) {
      multiply<true>(accumulators);
    } else {
      multiply<false>(accumulators);
    }
  }

 private:
  template <bool kOneGroup>
  AWQ_DEVICE void multiply(Accumulators<C>& accumulators) {
    if constexpr (kOneGroup ? kCanScaleAccumulators<C> : kScalesEachChunk<C>) {
      multiply_scaling_accumulators<kOneGroup ? kChunksPerStage : 1>(accumulators);
    } else if constexpr (kOneGroup && Weights<C>::kMayScaleLast) {
      matmul_.problem.group_size >= matmul_.problem.k ? multiply_scaling_last(accumulators)
                                                      : multiply_scaling_weights<true>(accumulators);
    } else {
      multiply_scaling_weights<kOneGroup>(accumulators);
    }
  }

  template <bool kScaleWeights, class Use>
  AWQ_DEVICE void with_decoder(const Stage<C>& stage, Use use) const {
    stage.weights.template with_decoder<Mode<C, kScaleWeights, kProducerInterleaves<C>>>(cursor_, use);
  }

  // Calls multiply(index, stop) on a filled stage, until that has moved `index` to the end. Testing for a
  // refill in an inner loop is slow, so none goes past `stop`.
  template <class Multiply>
  AWQ_DEVICE void for_each_run(Multiply multiply) {
    int index = range_.begin;
    do {
      const int stop = cursor_.refill(matmul_.weights, groups_.first(index), range_.end);
#pragma unroll 1
      do {
        cursor_.move_to(groups_.first(index));
        wait_until_filled();
        multiply(index, stop);
      } while (index < stop);
    } while (index < range_.end);
  }

  // Starts loading the next step's codes as soon as this one's registers are free.
  template <class Decoder, int kStep>
  static AWQ_DEVICE Operands decode_and_load(Decoder& decoder, Constant<kStep> step) {
    const Operands weights = decoder.decode(step);
    if constexpr (kStep + 1 < kStepsPerStage) decoder.load(Constant<kStep + 1>{});
    return weights;
  }

  // Each run of chunks has one group, and its accumulators are scaled under the wgmmas of the next.
  template <int kRunChunks, int kRuns = kChunksPerStage / kRunChunks, class Decoder>
  AWQ_DEVICE void multiply_stage(Accumulators<C>& accumulators, Accumulators<C>* unscaled, Decoder& decoder,
                                 const int* groups) {
    constexpr int kRunSteps = kRunChunks * kStepsPerChunk;
    const Stage<C>& stage = next_stage();
    FragmentFloats scales;
    decoder.enter(0);
    decoder.load(Constant<0>{});
    unroll<kStepsPerStage>([&](auto step) AWQ_INLINE {
      constexpr int kRun = step / kRunSteps;
      constexpr bool kBegins = step % kRunSteps == 0, kEnds = (step + 1) % kRunSteps == 0;
      const Operands weights = decode_and_load(decoder, step);
      if constexpr (kEnds) scales = decoder.accumulator_scales(groups[kRun]);
      if constexpr (kEnds && kRun + 1 < kRuns) decoder.enter(groups[kRun + 1]);
      if constexpr (kBegins) pin(unscaled[kRun % 2]);
      start_step<kFirstOperand>(unscaled[kRun % 2], !kBegins, weights, stage, step);
      if constexpr (kBegins && kRun > 0) {
        pin(unscaled[(kRun - 1) % 2]);
        accumulators.add_scaled(unscaled[(kRun - 1) % 2], scales);
      }
    });
    const bool is_releasing = is_releasing_after(scales);
    ptx::wgmma_wait<0>();
    pin(unscaled[(kRuns - 1) % 2]);
    release(advance(), is_releasing);
    accumulators.add_scaled(unscaled[(kRuns - 1) % 2], scales);
  }

  template <int kRunChunks>
  AWQ_DEVICE void multiply_scaling_accumulators(Accumulators<C>& accumulators) {
    constexpr int kRuns = kChunksPerStage / kRunChunks;
    Accumulators<C> unscaled[kRuns == 1 ? 1 : 2];
    float factor = 1;
    for_each_run([&](int& index, int stop) AWQ_INLINE {
      int groups[kRuns] = {};
#pragma unroll
      for (int run = 1; run < kRuns; ++run) groups[run] = groups_.within(index, run * kRunChunks);
      // Groups of 32 and 64 lie alike in every stage.
      const int end = kRuns > 1 && matmul_.problem.group_size <= kStageDepth / 2 ? stop : 0;
#pragma unroll 1
      while (true) {
        with_decoder<false>(next_stage(), [&](auto decoder) AWQ_INLINE {
          multiply_stage<kRunChunks>(accumulators, unscaled, decoder, groups);
          factor = decoder.kAccumulatorFactor;
        });
        if (++index >= end || kRuns == 1) break;
        cursor_.move_to(groups_.first(index));
        wait_until_filled();
      }
    });
    accumulators.multiply(factor);
  }

  // Waiting for a stage and loading its first codes takes longer than the last step's wgmmas. So both happen
  // within the stage before, for as long as one decoder serves. Small tiles lack the registers to do that for
  // a choice of decoders.
  template <bool kOneGroup, class Decoder>
  AWQ_DEVICE void multiply_run(Accumulators<C>& accumulators, Decoder& decoder, int& index, int stop,
                               int& previous) {
    constexpr bool kChangesGroup = !kOneGroup && Weights<C>::kGroupFollowsStep;
    constexpr bool kCrossesStages =
        Weights<C>::kGroupFollowsStep || Weights<C>::kCrossesStages || C::kBlocksPerSm == 1;
    decoder.enter(0);
    decoder.load(Constant<0>{});
    bool goes_on;
#pragma unroll 1
    do {
      const Stage<C>& stage = next_stage();
      unroll<kStepsPerStage>([&](auto step) AWQ_INLINE {
        const Operands weights = decode_and_load(decoder, step);
        constexpr bool kEndsChunk = (step + 1) % kStepsPerChunk == 0, kEndsStage = step + 1 == kStepsPerStage;
        // Even if the group stays the same: behind a branch, its loads could not run under the wgmmas.
        if constexpr (kChangesGroup && kEndsChunk && !kEndsStage)
          decoder.enter(groups_.within(index, step / kStepsPerChunk + 1));
        if constexpr (kEndsStage) ++index;
        if constexpr (kEndsStage && kCrossesStages) {  // after the last stage, these go unused
          cursor_.move_to(groups_.first(index));
          goes_on &= decoder.move_to((goes_on || !Weights<C>::kCopiesRuns ? next_stage() : stage).weights);
          decoder.enter(0);
          decoder.load(Constant<0>{});
        }
        start_step<kFirstOperand>(accumulators, true, weights, stage, step);
        // The last stage is done with after step 0, but a branch there makes ptxas serialize the wgmmas.
        if (step == 1 && index > range_.begin) release(previous, is_releasing_lane());
        if constexpr (step == 5) {
          previous = advance();
          goes_on = kCrossesStages && index + 1 < stop;
          if (goes_on) wait_until_filled();
        }
      });
    } while (goes_on);
  }

  template <bool kOneGroup>
  AWQ_DEVICE void multiply_scaling_weights(Accumulators<C>& accumulators) {
    pin(accumulators);
    int previous = 0;
    for_each_run([&](int& index, int stop) AWQ_INLINE {
      with_decoder<true>(next_stage(), [&](auto decoder) AWQ_INLINE {
        multiply_run<kOneGroup>(accumulators, decoder, index, stop, previous);
        ptx::wgmma_wait<0>();
        pin(accumulators);
      });
    });
    release(previous, is_releasing_lane());
  }

  AWQ_DEVICE void multiply_scaling_last(Accumulators<C>& accumulators) {
    static_assert(Weights<C>::kCopiesRuns, "the decoder must stay at the last stage");
    pin(accumulators);
    int index = range_.begin, previous = 0;
    wait_until_filled();
    with_decoder<false>(next_stage(), [&](auto decoder) AWQ_INLINE {
      multiply_run<true>(accumulators, decoder, index, range_.end, previous);
      ptx::wgmma_wait<0>();
      pin(accumulators);
      const FragmentFloats scales = decoder.accumulator_scales(0).times(decoder.kAccumulatorFactor);
      release(previous, is_releasing_after(scales));
      accumulators.template scale<kFirstOperand>(scales);
    });
  }
};

// Where one group in a stage gains nothing, the loop for several serves both cases.
template <class C>
inline constexpr bool kGainsFromOneGroup = kCanScaleAccumulators<C> || Weights<C>::kGroupFollowsStep;

}  // namespace awq
