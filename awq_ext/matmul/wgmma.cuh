// The wgmma main loop (sm_90a). One thread feeds the ring through the tensor memory accelerator, and one or
// two warpgroups decode and multiply. Without a K split a block walks over several tiles, and the next
// tile's copies run under this one's epilogue.
#pragma once

#include "core/tensor_map.cuh"
#include "matmul/decoder.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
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
struct TensorMaps {
  CUtensorMap x;
  typename Weights<C>::Maps weights;
};

template <class C>
AWQ_DEVICE void produce(const Matmul<typename C::Layout>& matmul, const TensorMaps<C>& maps,
                        const SharedMemory<C>& shared) {
  const Problem& p = matmul.problem;
  const StageRange range = StageRange::of_block(p);
  const GroupMap groups(p);
  const int bytes = matmul.plan.tile_tokens * kStageDepth * 2 + Weights<C>::copied_bytes(groups_per_stage(p));
  const uint64_t weight_policy = ptx::cache_policy(p.m <= C::kTokens), x_policy = ptx::cache_policy(false);

  Placement tile = place_tile<C>(p, matmul.plan, blockIdx.x);
  ptx::prefetch_map(maps.x);
#pragma unroll 1
  for (int index = range.begin; index < min(range.end, range.begin + kPrefetchStages); ++index) {
    Weights<C>::prefetch(maps.weights, index * kStageDepth, tile.column, groups.first(index));
  }
  ptx::wait_for_previous_kernel();  // the consumers touch global memory only after this thread's copies

  RingSlot slot;
  for (int number = blockIdx.x;;) {
#pragma unroll 1
    for (int index = range.begin; index < range.end; ++index) {
      Stage<C>& stage = shared.stages[slot.index];
      ptx::Barrier& filled = shared.barriers.filled[slot.index];
      shared.barriers.drained[slot.index].wait(slot.parity ^ 1);  // passes at once on the first lap
      filled.arrive_expecting(bytes);
      stage.weights.copy(maps.weights, index * kStageDepth, tile.column, groups.first(index), filled,
                         weight_policy);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_tile(stage.x[panel], maps.x, index * kStageDepth + panel * kPanelDepth, tile.token, filled,
                       x_policy);
      }
      slot.advance(matmul.plan.stages);
    }
    if ((number += gridDim.x) >= matmul.plan.tiles) break;
    tile = place_tile<C>(p, matmul.plan, number);
  }
  ptx::let_next_kernel_start();  // any sooner, and its prefetches would compete with these copies
}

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
        lane_(lane_index()) {}

  AWQ_DEVICE void run() {
    for (int number = blockIdx.x; number < matmul_.plan.tiles; number += gridDim.x) {
      Sums<C> sums;
      if constexpr (kOneGroup && C::kTokens <= 64) {
        multiply_scaling_sums(sums);
      } else {
        multiply_scaling_weights(sums);
      }
      Epilogue<C>(matmul_, place_tile<C>(matmul_.problem, matmul_.plan, number), warp_, lane_)
          .finish(sums, shared_);
    }
  }

 private:
  AWQ_DEVICE const Stage<C>& acquire() {
    shared_.barriers.filled[slot_.index].wait(slot_.parity);
    return shared_.stages[slot_.index];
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

  // After a chunk's last step, starts loading the next chunk into the same registers.
  template <class AnyDecoder>
  AWQ_DEVICE Operands decode_and_refill(const AnyDecoder& decoder, typename Weights<C>::Packed& packed,
                                        const Stage<C>& stage, int step) const {
    const Operands weights = decoder.decode(packed, step % kStepsPerChunk);
    if (const int next = step + 1; next % kStepsPerChunk == 0 && next < kStepsPerStage) {
      packed = stage.weights.load_chunk(next / kStepsPerChunk, warp_, lane_);
    }
    return weights;
  }

  AWQ_DEVICE void multiply_scaling_sums(Sums<C>& sums) {
    Sums<C> unscaled;
#pragma unroll 1
    for (int index = range_.begin; index < range_.end; ++index) {
      const Stage<C>& stage = acquire();
      const Decoder<C, false> decoder(stage.weights, 0, warp_, lane_);
      auto packed = stage.weights.load_chunk(0, warp_, lane_);
      pin(unscaled);
#pragma unroll
      for (int step = 0; step < kStepsPerStage; ++step) {
        start_step(unscaled, step > 0, decode_and_refill(decoder, packed, stage, step), stage, step);
      }
      ptx::wgmma_wait<0>();
      pin(unscaled);
      const SlotPairs scales = stage.weights.load_scales(0, warp_, lane_);
      release(advance());
      add_scaled(sums, unscaled, scales);
    }
  }

  AWQ_DEVICE void multiply_scaling_weights(Sums<C>& sums) {
    pin(sums);
    int previous = 0, index = range_.begin;
#pragma unroll 1
    do {
      const Stage<C>& stage = acquire();
      Decoder<C, true> decoder(stage.weights, 0, warp_, lane_);
      auto packed = stage.weights.load_chunk(0, warp_, lane_);
#pragma unroll
      for (int step = 0; step < kStepsPerStage; ++step) {
        if (const int chunk = step / kStepsPerChunk; !kOneGroup && chunk > 0 && step % kStepsPerChunk == 0) {
          const int group = groups_.within(index, chunk);
          if (group != groups_.within(index, chunk - 1)) decoder = {stage.weights, group, warp_, lane_};
        }
        start_step(sums, true, decode_and_refill(decoder, packed, stage, step), stage, step);
        // The last stage is done with after step 0, but a branch there makes ptxas serialize the wgmmas.
        if (step == 1 && index > range_.begin) release(previous);
      }
      previous = advance();
    } while (++index < range_.end);
    ptx::wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  StageRange range_;
  GroupMap groups_;
  int warp_, lane_;
  RingSlot slot_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads + kWarpgroupThreads, C::kBlocksPerSm) void wgmma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto shared = SharedMemory<C>::get();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int i = 0; i < matmul.plan.stages; ++i) {
      shared.barriers.filled[i].init(1);
      shared.barriers.drained[i].init(C::kWarps);
    }
    Epilogue<C>::init_barrier(shared.barriers);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (warp >= C::kWarps) {
    if constexpr (Registers<C>::kShort) ptx::shrink_registers<Registers<C>::kProducer>();
    if (warp == C::kWarps && ptx::elect_one()) produce<C>(matmul, maps, shared);
  } else {
    if constexpr (Registers<C>::kShort) ptx::grow_registers<Registers<C>::kConsumer>();
    if (groups_per_stage(matmul.problem) == 1) {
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
    // Rows of the stage past tile_tokens keep whatever they held. Tokens never mix, and those are not stored.
    const TensorMaps<C> maps{make_tensor_map(matmul.buffers.x, {p.k, p.m}, matmul.buffers.x_stride,
                                             {kPanelDepth, matmul.plan.tile_tokens}, true),
                             Weights<C>::make_maps(matmul.weights, groups_per_stage(p))};
    launch_planned<wgmma_kernel<C>>(matmul.plan, C::kThreads + kWarpgroupThreads, device, stream, matmul,
                                    maps);
  }
};

}  // namespace awq
