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
  static constexpr int kAtLaunch = 65536 / kWarpgroupThreads / (kConsumers + 1) / C::kBlocksPerSm / 8 * 8;
  static constexpr bool kShort = kAtLaunch < 256;
  static constexpr int kProducer = 32;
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

// kOneGroup: no stage touches two quantization groups. Sharing one tile loop between both cases costs
// registers that the 32-token tile does not have. The compiler drops the decoding of an operand that a paired
// warp leaves to the other.
template <class C, bool kOneGroup, int kFirstOperand>
class Consumer {
 public:
  AWQ_DEVICE Consumer(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp)
      : matmul_(matmul),
        shared_(shared),
        range_(StageRange::of_block(matmul.problem)),
        groups_(matmul.problem),
        warp_(warp),
        lane_(lane_index()),
        cursor_(shared.cursor(warp, lane_)) {}

  AWQ_DEVICE void run() {
    start_tile(blockIdx.x);
    for (int number = blockIdx.x; number < matmul_.plan.tiles; number += gridDim.x) {
      Accumulators<C> accumulators;
      if constexpr (kOneGroup && kCanScaleAccumulators<C>) {
        multiply_scaling_accumulators(accumulators);
      } else {
        multiply_scaling_weights(accumulators);
      }
      if (const int next = number + gridDim.x; next < matmul_.plan.tiles) start_tile(next);
      Epilogue<C>(matmul_, shared_.barriers.route, place(number), warp_, lane_).finish(accumulators, shared_);
    }
  }

 private:
  AWQ_DEVICE Placement place(int number) const {
    return place_tile<C>(matmul_.problem, matmul_.plan, shared_.barriers.route, number);
  }

  AWQ_DEVICE void start_tile(int number) {
    cursor_.start(matmul_.weights, place(number).column, groups_.first(range_.begin));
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

  AWQ_DEVICE void wait_until_filled() const { shared_.barriers.filled[entry_.index].wait(entry_.parity); }
  AWQ_DEVICE const Stage<C>& next_stage() const { return shared_.stage(entry_.index); }

  // Returns the ring entry to release once nothing reads it any more.
  AWQ_DEVICE int advance() {
    const int finished = entry_.index;
    entry_.advance(matmul_.plan.stages);
    return finished;
  }

  AWQ_DEVICE void release(int index) const {
    __syncwarp();
    if (lane_ == 0) shared_.barriers.drained[index].arrive();
  }

  // Starts loading the next step's codes as soon as this one's registers are free.
  template <class Decoder, int kStep>
  static AWQ_DEVICE Operands decode_and_load(Decoder& decoder, Constant<kStep> step) {
    const Operands weights = decoder.decode(step);
    if constexpr (kStep + 1 < kStepsPerStage) decoder.load(Constant<kStep + 1>{});
    return weights;
  }

  AWQ_DEVICE void multiply_scaling_accumulators(Accumulators<C>& accumulators) {
    Accumulators<C> unscaled;
    for_each_run([&](int& index, int) AWQ_INLINE {
      const Stage<C>& stage = next_stage();
      with_decoder<false>(stage, [&](auto decoder) AWQ_INLINE {
        decoder.enter(0);
        decoder.load(Constant<0>{});
        pin(unscaled);
        unroll<kStepsPerStage>([&](auto step) AWQ_INLINE {
          start_step<kFirstOperand>(unscaled, step > 0, decode_and_load(decoder, step), stage, step);
        });
        const FragmentFloats scales = decoder.accumulator_scales(0);
        ptx::wgmma_wait<0>();
        pin(unscaled);
        release(advance());
        accumulators.add_scaled(unscaled, scales);
      });
      ++index;
    });
  }

  // Waiting for a stage and loading its first codes takes longer than the last step's wgmmas. So both happen
  // within the stage before, for as long as one decoder serves. Small tiles lack the registers to do that for
  // a choice of decoders.
  template <class Decoder>
  AWQ_DEVICE void multiply_run(Accumulators<C>& accumulators, Decoder& decoder, int& index, int stop,
                               int& previous) {
    constexpr bool kChangesGroup = !kOneGroup && Weights<C>::kGroupFollowsStep;
    constexpr bool kCrossesStages = Weights<C>::kGroupFollowsStep || C::kBlocksPerSm == 1;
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
          goes_on &= decoder.move_to(next_stage().weights);
          decoder.enter(0);
          decoder.load(Constant<0>{});
        }
        start_step<kFirstOperand>(accumulators, true, weights, stage, step);
        // The last stage is done with after step 0, but a branch there makes ptxas serialize the wgmmas.
        if (step == 1 && index > range_.begin) release(previous);
        if constexpr (step == 5) {
          previous = advance();
          goes_on = kCrossesStages && index + 1 < stop;
          if (goes_on) wait_until_filled();
        }
      });
    } while (goes_on);
  }

  AWQ_DEVICE void multiply_scaling_weights(Accumulators<C>& accumulators) {
    pin(accumulators);
    int previous = 0;
    for_each_run([&](int& index, int stop) AWQ_INLINE {
      with_decoder<true>(next_stage(), [&](auto decoder) AWQ_INLINE {
        multiply_run(accumulators, decoder, index, stop, previous);
        ptx::wgmma_wait<0>();
        pin(accumulators);
      });
    });
    release(previous);
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  StageRange range_;
  GroupMap groups_;
  int warp_, lane_;
  typename Weights<C>::Cursor cursor_;
  RingPosition entry_;
};

template <class C, bool kOneGroup>
AWQ_DEVICE void consume(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp) {
  if constexpr (C::kPaired) {
    if (warp >= C::kWarpsAcross) return Consumer<C, kOneGroup, 1>(matmul, shared, warp).run();
  }
  Consumer<C, kOneGroup, 0>(matmul, shared, warp).run();
}

template <class C>
__global__ __launch_bounds__(C::kThreads + kWarpgroupThreads, C::kBlocksPerSm) void wgmma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto shared = SharedMemory<C>::get(matmul.plan);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int i = 0; i < matmul.plan.stages; ++i) {
      Producer<C>::init_barriers(shared.barriers, i);
      shared.barriers.drained[i].init(C::kWarps);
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
    if (kGainsFromOneGroup && groups_per_stage(matmul.problem) == 1) {
      consume<C, true>(matmul, shared, warp);
    } else {
      consume<C, false>(matmul, shared, warp);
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
