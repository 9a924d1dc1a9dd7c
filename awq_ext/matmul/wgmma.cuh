// The wgmma main loop (sm_90a). A producer warpgroup fills the ring, and one or two more decode and multiply.
// Without a K split a block walks over several tiles, and the next tile's copies run under this one's
// epilogue.
#pragma once

#include "core/unroll.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "matmul/producer.cuh"
#include "ptx/wgmma.cuh"

namespace awq {

inline constexpr int kWarpgroupThreads = 128;

// Registers per thread. Where they are short, the producer's warpgroup gives most of its own away.
template <class C>
struct Registers {
  static constexpr int kConsumers = C::kThreads / kWarpgroupThreads;
  static constexpr int kAtLaunch =
      65536 / kWarpgroupThreads / (kConsumers + 1) / C::kBlocksPerSm / 8 * 8 + 8 * C::kHandsOver;
  static constexpr bool kShort = kAtLaunch < 256;
  static constexpr bool kProducerNeedsMore =
      kProducerInterleaves<C> || (C::Layout::kTraits.packing.crowds_producer && !C::kRouted);
  static constexpr int kProducer = C::kCanStream || C::kPaired || kProducerNeedsMore ? 40 : 32;
  static constexpr int kConsumer = (kAtLaunch * (kConsumers + 1) - kProducer) / kConsumers / 8 * 8;
};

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

// racecheck counts an arrival only for the lane that makes it.
template <class C>
inline constexpr int kReleasingLanes = Weights<C>::kCopiesRuns ? 32 : 1;

// How many quantization groups a stage may touch. Tiles that are short of registers cannot leave that to
// their tile loop, and have a loop for each case.
enum class Groups { kOne, kSeveral, kEither };

// The compiler drops the decoding of an operand that a paired warp leaves to the other.
template <class C, Groups kGroups, int kFirstOperand>
class Consumer {
 public:
  AWQ_DEVICE Consumer(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp)
      : matmul_(matmul),
        shared_(shared),
        groups_(matmul.problem),
        warp_(warp),
        lane_(lane_index()),
        cursor_(shared.cursor(warp, lane_)) {}

  AWQ_DEVICE void run() {
    const Itinerary<C> itinerary(matmul_.plan);
    start(itinerary.first());
    for (bool goes_on = true; goes_on;) {
      Accumulators<C> accumulators;
      if (kGroups == Groups::kOne || (kGroups == Groups::kEither && groups_per_stage(matmul_.problem) == 1)) {
        multiply<true>(accumulators);
      } else {
        multiply<false>(accumulators);
      }
      if constexpr (kHasColumnScales<C>) accumulators.template scale_columns<kFirstOperand>(column_scales());
      const Segment done = segment_;
      if (Segment next = done; (goes_on = itinerary.advance(next))) start(next);
      const Placement tile = place(done.tile);
      // Or the epilogue's addresses would be worked out before this loop, and spill.
      const int lane = kept(lane_, lane_) & 31;
      const Mailbox<C> mailbox(matmul_.buffers, tile.tokens, warp_, lane);
      if constexpr (C::kCanStream) {
        if (itinerary.must_send(done)) {
          mailbox.send(accumulators);
          continue;
        }
      }
      Epilogue<C>(matmul_, shared_.barriers.route, tile, warp_, lane)
          .finish(accumulators, shared_, [&]() AWQ_INLINE {
            if constexpr (C::kCanStream) {
              if (itinerary.must_receive(done))
                mailbox.receive(accumulators, itinerary.count_senders(done, lane));
            }
          });
    }
  }

 private:
  AWQ_DEVICE Placement place(int number) const {
    return place_tile<C>(matmul_.problem, matmul_.plan, shared_.barriers.route, number);
  }

  AWQ_DEVICE void start(const Segment& segment) {
    segment_ = segment;
    cursor_.start(matmul_.weights, place(segment.tile).column, groups_.first(segment.range.begin));
    if constexpr (kHasColumnScales<C>) ptx::prefetch_to_l2(column_scales());
  }

  AWQ_DEVICE const float* column_scales() const {
    return Weights<C>::column_scales_at(matrix_of<C>(matmul_, shared_.barriers.route),
                                        place(segment_.tile).column, warp_ % C::kWarpsAcross,
                                        kept(lane_, lane_) & 31);
  }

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
    int index = segment_.range.begin;
    do {
      const int stop = cursor_.refill(matmul_.weights, groups_.first(index), segment_.range.end);
#pragma unroll 1
      do {
        cursor_.move_to(groups_.first(index));
        wait_until_filled();
        multiply(index, stop);
      } while (index < stop);
    } while (index < segment_.range.end);
  }

  AWQ_DEVICE void wait_until_filled() const { shared_.barriers.filled[entry_.index].wait(entry_.parity); }
  AWQ_DEVICE const Stage<C>& next_stage() const { return shared_.stage(entry_.index); }

  // Returns the ring entry to release once nothing reads it any more.
  AWQ_DEVICE int advance() {
    const int finished = entry_.index;
    entry_.advance(matmul_.plan.stages);
    return finished;
  }

  AWQ_DEVICE bool is_releasing_lane() const { return kReleasingLanes<C> == 32 || lane_ == 0; }

  AWQ_DEVICE void release(int index, bool is_releasing) const {
    __syncwarp();
    if (is_releasing) shared_.barriers.drained[index].arrive();
  }

  // An arrival can overtake a load that nothing has waited for, and the next copy then overwrites what that
  // reads. So the answer takes a detour through the scales. A fence would wait for stores too.
  AWQ_DEVICE bool is_releasing_after(const FragmentFloats& scales) const {
    constexpr uint32_t kSignallingNan = 0x7f800001;  // which no addition gives
    const float sum = scales.fragment[0] + scales.fragment[1] + (scales.fragment[2] + scales.fragment[3]);
    return is_releasing_lane() & (__float_as_uint(sum) != kSignallingNan);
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
        if (step == 1 && index > segment_.range.begin) release(previous, is_releasing_lane());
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
    int index = segment_.range.begin, previous = 0;
    wait_until_filled();
    with_decoder<false>(next_stage(), [&](auto decoder) AWQ_INLINE {
      multiply_run<true>(accumulators, decoder, index, segment_.range.end, previous);
      ptx::wgmma_wait<0>();
      pin(accumulators);
      const FragmentFloats scales = decoder.accumulator_scales(0).times(decoder.kAccumulatorFactor);
      release(previous, is_releasing_after(scales));
      accumulators.template scale<kFirstOperand>(scales);
    });
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  Segment segment_;
  GroupMap groups_;
  int warp_, lane_;
  typename Weights<C>::Cursor cursor_;
  RingPosition entry_;
};

template <class C, Groups kGroups>
AWQ_DEVICE void consume(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp) {
  if constexpr (C::kPaired) {
    if (warp >= C::kWarpsAcross) return Consumer<C, kGroups, 1>(matmul, shared, warp).run();
  }
  Consumer<C, kGroups, 0>(matmul, shared, warp).run();
}

template <class C>
__global__ __maxnreg__(Registers<C>::kAtLaunch) void wgmma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto shared = SharedMemory<C>::get(matmul.plan);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int i = 0; i < matmul.plan.stages; ++i) {
      Producer<C>::init_barriers(shared.barriers, i);
      shared.barriers.drained[i].init(C::kWarps * kReleasingLanes<C>);
    }
    Epilogue<C>::init_barrier(shared.barriers);
    ptx::publish_barriers();
  }
  if constexpr (C::kRouted) {
    if (!Producer<C>(matmul, shared).enter_route(maps, warp - C::kWarps)) return;
  } else {
    __syncthreads();
  }
  if (warp >= C::kWarps) {
    if constexpr (Registers<C>::kShort) ptx::shrink_registers<Registers<C>::kProducer>();
    Producer<C>(matmul, shared).run(maps, warp - C::kWarps);
  } else {
    if constexpr (Registers<C>::kShort) ptx::grow_registers<Registers<C>::kConsumer>();
    constexpr bool kGainsFromOneGroup = kCanScaleAccumulators<C> || Weights<C>::kGroupFollowsStep;
    if constexpr (!kGainsFromOneGroup) {
      consume<C, Groups::kSeveral>(matmul, shared, warp);
    } else if constexpr (C::kBlocksPerSm == 1 || C::kTokens == 64 ||
                         (C::kColumns == 256 && C::kTokens < (kIsCrowded<C> ? 16 : 32))) {
      consume<C, Groups::kEither>(matmul, shared, warp);
    } else if (groups_per_stage(matmul.problem) == 1) {
      consume<C, Groups::kOne>(matmul, shared, warp);
    } else {
      consume<C, Groups::kSeveral>(matmul, shared, warp);
    }
  }
#else
  __trap();  // never planned
#endif
}

template <>
struct Launcher<MainLoop::kWgmma> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    const Problem& p = matmul.problem;
    TensorMaps<C> maps{};
    if constexpr (C::kRouted) {
      maps.weights = Weights<C>::make_maps(matmul.weights.stacked(p.experts), groups_per_stage(p));
    } else {
      maps.weights = Weights<C>::make_maps(matmul.weights, groups_per_stage(p));
      // Rows of the stage past tile_tokens keep whatever they held. Tokens never mix, and those are not
      // stored.
      maps.x = make_tensor_map(matmul.buffers.x,
                               {{p.k, kPanelDepth}, {p.m, matmul.plan.tile_tokens, matmul.buffers.x_stride}},
                               true);
    }
    launch_planned<wgmma_kernel<C>>(matmul.plan, C::kThreads + kWarpgroupThreads, device, stream, matmul,
                                    maps);
  }
};

}  // namespace awq
