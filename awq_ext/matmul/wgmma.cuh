// The wgmma main loop (sm_90a). One thread feeds the ring through the tensor memory accelerator, and one or
// two warpgroups decode and multiply. Without a K split a block walks over several tiles, and the next
// tile's copies run under this one's epilogue.
#pragma once

#include "core/tensor_map.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "matmul/mma.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace awq {

inline constexpr int kWarpgroupThreads = 128;

template <class C>
struct TensorMaps {
  CUtensorMap x;
  typename Weights<C>::Maps weights;
};

template <class C>
AWQ_DEVICE void produce(const Matmul<typename C::Layout>& matmul, const TensorMaps<C>& maps, const SharedMemory<C>& shared) {
  const Problem& p = matmul.problem;
  const StageRange range = StageRange::of_block(p);
  const GroupCursor first_group(p, range.begin);
  const int bytes = sizeof(Stage<C>::x) + Weights<C>::copied_bytes(groups_per_stage(p));

  Origin origin = tile_origin<C>(p, blockIdx.x);
  ptx::prefetch_map(maps.x);
  GroupCursor cursor = first_group;
#pragma unroll 1
  for (int index = range.begin; index < min(range.end, range.begin + matmul.plan.prefetch_stages); ++index) {
    Weights<C>::prefetch(maps.weights, index * kStageDepth, origin.column, cursor.group());
    cursor.next_stage();
  }
  ptx::wait_for_previous_kernel();
  if (!(matmul.plan.knobs & 1)) ptx::let_next_kernel_start();

  RingSlot slot;
  for (unsigned tile = blockIdx.x;;) {
    cursor = first_group;
#pragma unroll 1
    for (int index = range.begin; index < range.end; ++index) {
      Stage<C>& stage = shared.stages[slot.index];
      ptx::Barrier& filled = shared.barriers.filled[slot.index];
      shared.barriers.drained[slot.index].wait(slot.parity ^ 1);  // passes at once on the first lap
      filled.arrive_expecting(bytes);
      stage.weights.copy(maps.weights, index * kStageDepth, origin.column, cursor.group(), matmul.plan.knobs & 2, filled);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_tile(stage.x[panel], maps.x, index * kStageDepth + panel * kPanelDepth, origin.token, filled);
      }
      cursor.next_stage();
      slot.advance(matmul.plan.stages);
    }
    if ((tile += gridDim.x) >= tile_count<C>(p)) break;
    origin = tile_origin<C>(p, tile);
  }
  if (matmul.plan.knobs & 1) ptx::let_next_kernel_start();
}

template <class C>
AWQ_DEVICE void pin(Sums<C>& sums) {
#pragma unroll
  for (int i = 0; i < C::kTokens; ++i) ptx::pin(sums.operand[i % 2][i / 2]);
}

// Starts one chunk's wgmmas, and returns when the chunk before it has finished.
template <class C>
AWQ_DEVICE void multiply_chunk(Sums<C>& sums, Fragments weights, const Stage<C>& stage, int chunk) {
  const uint64_t x = ptx::swizzled_operand(stage.x) + chunk / 2 * (sizeof(stage.x[0]) / 16) + chunk % 2 * 4;
#pragma unroll
  for (int i = 0; i < 16; ++i) ptx::pin(weights.a[i / 8][i / 4 % 2][i % 4]);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) ptx::wgmma<typename C::Value>(sums.operand[half], weights.a[step][half], x + 2 * step);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

template <class C>
AWQ_DEVICE void consume(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp) {
  const Problem& p = matmul.problem;
  const StageRange range = StageRange::of_block(p);
  const GroupCursor first_group(p, range.begin);
  const int lane = lane_index();
  const auto release = [&](int index) {
    if (lane == 0) shared.barriers.drained[index].arrive();
  };
  if (!(matmul.plan.knobs & 1)) { ptx::wait_for_previous_kernel(); ptx::let_next_kernel_start(); }

  RingSlot slot;
  for (unsigned tile = blockIdx.x; tile < tile_count<C>(p); tile += gridDim.x) {
    const Origin origin = tile_origin<C>(p, tile);
    GroupCursor cursor = first_group;
    Sums<C> sums;
    if constexpr (C::kTempMma) {
#pragma unroll 1
      for (int index = range.begin; index < range.end; ++index) {
        shared.barriers.filled[slot.index].wait(slot.parity);
        multiply_stage(sums, shared.stages[slot.index], groups_per_stage(p), cursor, warp, lane);
        __syncwarp();
        release(slot.index);
        slot.advance(matmul.plan.stages);
      }
    } else {
    pin(sums);
    int previous = 0, index = range.begin;
#pragma unroll 1
    do {
      const Stage<C>& stage = shared.stages[slot.index];
      shared.barriers.filled[slot.index].wait(slot.parity);
      auto packed = stage.weights.load_chunk(0, warp, lane);
      int group = 0;
      Decoder<C> decoder(stage.weights, group, warp, lane);
#pragma unroll
      for (int chunk = 0; chunk < kChunksPerStage; ++chunk) {
        const bool last = chunk == kChunksPerStage - 1;
        const auto current = packed;
        if (!last) packed = stage.weights.load_chunk(chunk + 1, warp, lane);
        multiply_chunk(sums, decoder.template decode<true>(current), stage, chunk);
        if (chunk == 0 && index > range.begin) release(previous);
        if (cursor.next_chunk() && !last) decoder = Decoder<C>(stage.weights, ++group, warp, lane);
      }
      previous = slot.index;
      slot.advance(matmul.plan.stages);
    } while (++index < range.end);
    ptx::wgmma_wait<0>();
    pin(sums);
    release(previous);
    }
    Epilogue<C>(matmul, origin, warp, lane).finish(sums, shared);
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads + kWarpgroupThreads, C::kBlocksPerSm) void wgmma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The producer's warpgroup hands most of its registers to the consumers.
  constexpr int kConsumers = C::kThreads / kWarpgroupThreads;
  constexpr int kAtLaunch = 65536 / kWarpgroupThreads / (kConsumers + 1) / C::kBlocksPerSm / 8 * 8;
  constexpr int kPerProducer = 32;
  constexpr int kPerConsumer = (kAtLaunch * (kConsumers + 1) - kPerProducer) / kConsumers / 8 * 8;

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
    ptx::shrink_registers<kPerProducer>();
    if (warp == C::kWarps && ptx::elect_one()) produce<C>(matmul, maps, shared);
  } else {
    ptx::grow_registers<kPerConsumer>();
    consume<C>(matmul, shared, warp);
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
    const TensorMaps<C> maps{
        make_tensor_map(matmul.buffers.x, {p.k, p.m}, matmul.buffers.x_stride, {kPanelDepth, C::kTokens}, true),
        Weights<C>::make_maps(matmul.weights, groups_per_stage(p))};
    launch_planned<wgmma_kernel<C>>(matmul.plan, C::kThreads + kWarpgroupThreads, device, stream, matmul, maps);
  }
};

}  // namespace awq
