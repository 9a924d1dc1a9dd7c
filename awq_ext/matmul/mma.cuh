// The mma.sync main loop (sm_75 and later). Every warp both copies and multiplies.
#pragma once

#include "matmul/decoder.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <class C>
AWQ_DEVICE void copy_activations(Stage<C>& stage, const Problem& p, const Buffers& buffers, Placement tile,
                                 int row) {
  constexpr int kVectors = kStageDepth / 8, kTokensPerPass = C::kThreads / kVectors;
  static_assert(C::kTokens % kTokensPerPass == 0);
  const int vector = threadIdx.x % kVectors, top = threadIdx.x / kVectors, k = row + 8 * vector;
  const auto* from = static_cast<const uint16_t*>(buffers.x) + (tile.token + top) * buffers.x_stride + k;
#pragma unroll
  for (int i = 0; i < C::kTokens; i += kTokensPerPass, from += kTokensPerPass * buffers.x_stride) {
    ptx::copy_async(&stage.x[vector / 8][top + i][swizzle<8>(top, vector % 8)], from,
                    top + i < tile.tokens && k < p.k);
  }
}

// Multiplies kChunks chunks that share one quantization group.
template <class C, int kChunks>
AWQ_DEVICE void mma_group(Sums<C>& sums, const Stage<C>& stage, int first_chunk, int group, int warp,
                          int lane) {
  constexpr bool kScaleSums = C::kTokens <= 16 * kChunks && C::kTokens <= 32;
  const Decoder<C, !kScaleSums> decoder(stage.weights, group, warp, lane);
  Sums<C> unscaled;
  Sums<C>& target = kScaleSums ? unscaled : sums;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int chunk = first_chunk + i;
    const auto packed = stage.weights.load_chunk(chunk, warp, lane);
    const Operands weights[kStepsPerChunk] = {decoder.decode(packed, 0), decoder.decode(packed, 1)};
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) {
      uint32_t x[4];
      ptx::load_matrices(
          x, &stage.x[chunk / 2][8 * block + lane % 8][swizzle<8>(lane, chunk % 2 * 4 + lane / 8)]);
#pragma unroll
      for (int step = 0; step < kStepsPerChunk; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          ptx::mma<typename C::Value>(&target.operand[half][4 * block], weights[step].a[half], x[2 * step],
                                      x[2 * step + 1]);
        }
      }
    }
  }
  if constexpr (kScaleSums) add_scaled(sums, unscaled, stage.weights.load_scales(group, warp, lane));
}

template <class C, bool kOneGroup>
AWQ_DEVICE void mma_stage(Sums<C>& sums, const Stage<C>& stage, int index, GroupMap groups, int warp,
                          int lane) {
  constexpr int kChunks = kOneGroup ? kChunksPerStage : 1;
#pragma unroll
  for (int chunk = 0; chunk < kChunksPerStage; chunk += kChunks) {
    mma_group<C, kChunks>(sums, stage, chunk, groups.within(index, chunk), warp, lane);
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocksPerSm) void mma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul) {
  if constexpr (!ptx::kHasMma<typename C::Value>) {
    __trap();  // never planned
  } else {
    const Problem& p = matmul.problem;
    const auto shared = SharedMemory<C>::get();
    const Placement tile = place_tile<C>(p, matmul.plan, blockIdx.x);
    const StageRange range = StageRange::of_block(p);
    const int warp = warp_index(), lane = lane_index();
    const int stages = matmul.plan.stages, group_rows = groups_per_stage(p);
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      Epilogue<C>::init_barrier(shared.barriers);
      ptx::publish_barriers();  // the main loop's __syncthreads comes before any use
    }
    Weights<C>::prefetch(matmul.weights, range.begin * kStageDepth,
                         min(kPrefetchStages, range.end - range.begin) * kStageDepth, tile.column);
#endif
    const GroupMap groups(p);
    RingSlot copy_slot, slot;
    ptx::wait_for_previous_kernel();

    Sums<C> sums;
    // Copies run stages - 1 ahead, so the first laps only copy and the last only multiply.
#pragma unroll 1
    for (int index = range.begin - (stages - 1); index < range.end; ++index) {
      if (index >= range.begin) {
        ptx::wait_for_copies<kMaxMmaStages - 2>(stages - 2);
        __syncthreads();
      }
      if (const int ahead = index + stages - 1; ahead < range.end) {
        Stage<C>& stage = shared.stages[copy_slot.index];
        stage.weights.copy(matmul.weights, ahead * kStageDepth, tile.column, groups.first(ahead), group_rows);
        copy_activations(stage, p, matmul.buffers, tile, ahead * kStageDepth);
        copy_slot.advance(stages);
      }
      ptx::commit_copies();
      if (index >= range.begin) {
        if (group_rows == 1) {
          mma_stage<C, true>(sums, shared.stages[slot.index], index, groups, warp, lane);
        } else {
          mma_stage<C, false>(sums, shared.stages[slot.index], index, groups, warp, lane);
        }
        slot.advance(stages);
      }
    }
    ptx::let_next_kernel_start();
    Epilogue<C>(matmul, tile, warp, lane).finish(sums, shared);
  }
}

template <>
struct Launcher<MainLoop::kMma> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    launch_planned<mma_kernel<C>>(matmul.plan, C::kThreads, device, stream, matmul);
  }
};

}  // namespace awq
