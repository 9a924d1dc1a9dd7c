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
AWQ_DEVICE void pin(Sums<C>& sums) {
#pragma unroll
  for (int i = 0; i < C::kTokens; ++i) ptx::pin(sums.operand[i % 2][i / 2]);
}

// Starts the two wgmmas for the stage's `step`th sixteen rows, and waits for all before them. Letting more
// run makes ptxas serialize every one.
template <class C>
AWQ_DEVICE void start_step(Sums<C>& sums, bool add, Operands weights, const Stage<C>& stage, int step) {
  constexpr int kStepsPerPanel = kPanelDepth / 16;
  const int offset = step / kStepsPerPanel * sizeof(stage.x[0]) + step % kStepsPerPanel * 32;
  const uint64_t x = ptx::swizzled_operand(stage.x, offset);
#pragma unroll
  for (int i = 0; i < 8; ++i) ptx::pin(weights.a[i / 4][i % 4]);
  ptx::wgmma_fence();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    add ? ptx::wgmma<typename C::Value, true>(sums.operand[half], weights.a[half], x)
        : ptx::wgmma<typename C::Value, false>(sums.operand[half], weights.a[half], x);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

// kOneGroup: no stage touches two quantization groups. Sharing one tile loop between both cases costs
// registers that the 32-token tile does not have.
template <class C, bool kOneGroup>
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
      Sums<C> sums;
      if constexpr (kOneGroup && kCanScaleSums<C>) {
        multiply_scaling_sums(sums);
      } else {
        multiply_scaling_weights(sums);
      }
      if (const int next = number + gridDim.x; next < matmul_.plan.tiles) start_tile(next);
      Epilogue<C>(matmul_, shared_.barriers.route, place(number), warp_, lane_).finish(sums, shared_);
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

  // Calls use(stage, index) on each stage once it is filled. Testing for a refill in the inner loop is slow.
  template <class Use>
  AWQ_DEVICE void for_each_stage(Use use) {
    int index = range_.begin;
    do {
      const int stop = cursor_.refill(matmul_.weights, groups_.first(index), range_.end);
#pragma unroll 1
      do {
        cursor_.move_to(groups_.first(index));
        shared_.barriers.filled[slot_.index].wait(slot_.parity);
        use(shared_.stage(slot_.index), index);
      } while (++index < stop);
    } while (index < range_.end);
  }

  // Returns the slot to release once nothing reads it any more.
  AWQ_DEVICE int advance() {
    const int finished = slot_.index;
    slot_.advance(matmul_.plan.stages);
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

  AWQ_DEVICE void multiply_scaling_sums(Sums<C>& sums) {
    Sums<C> unscaled;
    for_each_stage([&](const Stage<C>& stage, int) AWQ_INLINE {
      with_decoder<false>(stage, [&](auto decoder) AWQ_INLINE {
        decoder.enter(0);
        decoder.load(Constant<0>{});
        pin(unscaled);
        unroll<kStepsPerStage>([&](auto step) AWQ_INLINE {
          start_step(unscaled, step > 0, decode_and_load(decoder, step), stage, step);
        });
        const SlotFloats scales = decoder.sum_scales(0);
        ptx::wgmma_wait<0>();
        pin(unscaled);
        release(advance());
        sums.add_scaled(unscaled, scales);
      });
    });
  }

  AWQ_DEVICE void multiply_scaling_weights(Sums<C>& sums) {
    constexpr bool kChangesGroup = !kOneGroup && Weights<C>::kGroupFollowsStep;
    pin(sums);
    int previous = 0;
    for_each_stage([&](const Stage<C>& stage, int index) AWQ_INLINE {
      with_decoder<true>(stage, [&](auto decoder) AWQ_INLINE {
        decoder.enter(0);
        decoder.load(Constant<0>{});
        unroll<kStepsPerStage>([&](auto step) AWQ_INLINE {
          if (const int chunk = step / kStepsPerChunk;
              kChangesGroup && chunk > 0 && step % kStepsPerChunk == 0) {
            const int group = groups_.within(index, chunk);
            if (group != groups_.within(index, chunk - 1)) decoder.enter(group);
          }
          start_step(sums, true, decode_and_load(decoder, step), stage, step);
          // The last stage is done with after step 0, but a branch there makes ptxas serialize the wgmmas.
          if (step == 1 && index > range_.begin) release(previous);
        });
        // Operands in flight across a choice of decoders take registers that small tiles lack.
        if constexpr (!Weights<C>::kGroupFollowsStep && C::kBlocksPerSm > 1) ptx::wgmma_wait<0>(), pin(sums);
      });
      previous = advance();
    });
    ptx::wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  StageRange range_;
  GroupMap groups_;
  int warp_, lane_;
  typename Weights<C>::Cursor cursor_;
  RingSlot slot_;
};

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
    constexpr bool kGainsFromOneGroup = kCanScaleSums<C> || Weights<C>::kGroupFollowsStep;
    if (kGainsFromOneGroup && groups_per_stage(matmul.problem) == 1) {
      Consumer<C, true>(matmul, shared, warp).run();
    } else {
      Consumer<C, false>(matmul, shared, warp).run();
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
